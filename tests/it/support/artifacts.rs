//! A file server to fetch artifacts from, and tasks that fetch them.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread::{self, JoinHandle};

use super::jobs::{await_alloc, task_events};
use super::jobspec::{NO_RETRIES, job, task};
use super::secrets::{PLANTED, assert_no_leak};
use super::{Cluster, Output, until};

/// Serves the cluster's directory `www`. A path under `/private` needs the planted secret in `X-Key`, and `/moved` redirects.
pub(crate) struct FileServer {
    pub(crate) address: SocketAddr,
    thread: Option<JoinHandle<()>>,
}

impl FileServer {
    /// Fills the directory with `script`.
    pub(crate) fn start(cluster: &Cluster, script: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let root = cluster.path("www");
        std::fs::create_dir(&root).unwrap();
        let address = listener.local_addr().unwrap();
        Output::of(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(&root)
                .env("HOME", &root)
                .env("SITE", address.to_string()),
        )
        .ok();
        let serve = move || {
            for mut stream in listener.incoming().flatten() {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return };
                let (status, body) = match std::fs::read(root.join(&path.trim_start_matches("/private")[1..])) {
                    _ if path == "/moved" => ("302 Found\r\nLocation: /note", Vec::new()),
                    _ if path.starts_with("/private") && !head.contains(&format!("X-Key: {PLANTED}")) => {
                        ("403 No", Vec::new())
                    }
                    Ok(body) => ("200 OK", body),
                    Err(_) => ("404 Not Found", Vec::new()),
                };
                let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
                stream.write_all(&[head.as_bytes(), &body].concat()).ok();
            }
        };
        Self { address, thread: Some(thread::spawn(serve)) }
    }

    pub(crate) fn artifact(&self, path: &str, inner: &str) -> String {
        artifact(&format!("http://{}/{path}", self.address), inner)
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        drop(TcpStream::connect(self.address));
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}

pub(crate) fn artifact(source: &str, inner: &str) -> String {
    format!("artifact {{\n source = {source:?}\n{inner}\n}}\n")
}

/// Runs a batch task with these blocks, asserts that it succeeds, and returns what it printed.
#[track_caller]
pub(crate) fn task_output(cluster: &Cluster, script: &str, blocks: &[String]) -> String {
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", script, &blocks.concat())]));
    until("it ends", || cluster.live().get("/v1/job/j")["Status"] == "dead");
    let alloc = cluster.allocs("j")[0]["ID"].as_str().unwrap().to_owned();
    assert_eq!(
        cluster.allocs("j")[0]["ClientStatus"],
        "complete",
        "{:?}",
        task_events(cluster, &alloc, "t", "DisplayMessage")
    );
    cluster.cli(&["alloc", "logs", &alloc]).ok()
}

/// Runs a batch task with these blocks until it fails, purges the job, and returns the message of its last event.
#[track_caller]
pub(crate) fn task_failure(cluster: &Cluster, blocks: &[String]) -> String {
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "true", &blocks.concat())]));
    let message = task_events(cluster, &await_alloc(cluster, "failed"), "t", "DisplayMessage").pop().unwrap();
    assert_no_leak(cluster);
    cluster.cli(&["job", "stop", "-purge", "j"]).ok();
    cluster.cli(&["system", "gc"]).ok();
    message
}
