//! One agent process, and its HTTP API.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use drover_protocol::secret::digest;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::command::isolated_command;
use super::http::http_config;
use super::wait::{TIMEOUT, until_some};

pub(crate) struct Agent {
    pub(crate) name: String,
    pub(crate) ip: String,
    /// Holds `agent.hcl`, `agent.log` and `data`.
    pub(crate) dir: PathBuf,
    pub(crate) env: Vec<(String, String)>,
    /// The network namespace that the agent runs in.
    pub(crate) netns: Option<String>,
    /// A command to run the agent under, such as `setpriv`.
    pub(crate) launcher: Vec<String>,
    /// The program of the agent's next start.
    pub(crate) binary: PathBuf,
    process: Option<Child>,
}

impl Agent {
    pub(super) fn new(name: &str, ip: String, dir: PathBuf, binary: PathBuf) -> Self {
        Self { name: name.into(), ip, dir, env: Vec::new(), netns: None, launcher: Vec::new(), binary, process: None }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}:4646", self.ip)
    }

    /// Gives its next start the token with which a client joins.
    pub(crate) fn set_intro_token(&mut self, token: &str) {
        self.env.push(("DROVER_CLIENT_INTRO_TOKEN".into(), token.into()));
    }

    pub(crate) fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.dir.join("agent.log")).unwrap();
        let mut command = self.local_command();
        command.args(["agent", "-config=agent.hcl"]).envs(self.env.iter().cloned());
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// The binary, in this agent's directory and network namespace.
    pub(crate) fn local_command(&self) -> Command {
        let entering = self.netns.iter().flat_map(|netns| ["nsenter".into(), format!("--net=/run/netns/{netns}")]);
        let words: Vec<_> = entering.chain(self.launcher.clone()).chain([self.binary.display().to_string()]).collect();
        let mut command = isolated_command(&words[0], &self.dir);
        command.args(&words[1..]);
        command
    }

    /// Deletes the rules for untrusted jobs that a killed agent has left on this machine.
    pub(super) fn remove_firewall_rules(&self) {
        let Ok(state_dir) = self.dir.join("data/client").canonicalize() else { return };
        let mut networks = fs::read_dir(state_dir.join("networks")).into_iter().flatten().flatten();
        if !networks.any(|network| network.path().join("untrusted").exists()) {
            return;
        }
        let owner = format!("drover-untrusted-{}", digest(state_dir.as_os_str().as_encoded_bytes()).short());
        let deletions = format!("sed -n -e '/^[*]/p' -e '/^COMMIT/p' -e '/{owner}/s/^-A/-D/p'");
        for program in ["iptables", "ip6tables"] {
            let script = format!("{program}-save | {deletions} | {program}-restore --noflush --wait");
            let _ = Command::new("sh").args(["-c", &script]).output();
        }
    }

    /// `kill -9`, of the agent alone.
    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// `kill -9` and a new start. The agent may not be listening yet when this returns.
    pub(crate) fn restart(&mut self) {
        self.kill();
        self.start();
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    /// Waits for the agent to end by itself, and returns its exit code.
    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> i32 {
        let status = until_some("the agent exits", || self.process.as_mut().unwrap().try_wait().unwrap());
        self.process = None;
        status.code().unwrap_or(-1)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.dir.join("agent.log")).unwrap_or_default()
    }

    /// The status and body of the answer; status 0 if there was none.
    pub(crate) fn request(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> (u16, String) {
        let config = http_config().http_status_as_error(false).timeout_global(Some(TIMEOUT));
        let request = ureq::http::Request::builder().method(method).uri(self.url() + path);
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        match config.build().new_agent().run(request.body(body).unwrap()) {
            Ok(mut answer) => (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap_or_default()),
            Err(error) => (0, error.to_string()),
        }
    }

    /// The JSON at `path`. Panics unless the answer is 200, so that a refusal or a dead agent never passes for "empty".
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        let (status, answer) = self.request("GET", path, &[], b"");
        assert_eq!(status, 200, "GET {path}: {answer}");
        serde_json::from_str(&answer).unwrap()
    }

    /// The JSON at `path`, if the answer is 200. For polling an agent that may be starting or have no leader.
    pub(crate) fn try_get(&self, path: &str) -> Option<Value> {
        let (status, answer) = self.request("GET", path, &[], b"");
        (status == 200).then(|| serde_json::from_str(&answer).unwrap())
    }

    /// Polls `path` until its JSON meets `condition`, and returns that JSON.
    #[track_caller]
    pub(crate) fn await_json(&self, path: &str, condition: impl Fn(&Value) -> bool) -> Value {
        until_some(&format!("the expected answer to GET {path}"), || self.try_get(path).filter(&condition))
    }

    #[track_caller]
    pub(crate) fn put(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.request("PUT", path, &[], body.to_string().as_bytes());
        assert_eq!(status, 200, "PUT {path}: {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }
}
