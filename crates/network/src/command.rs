//! Runs the programs that set networks up: `iptables` and CNI plugins.

use std::io;
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;

use crate::NetworkError;

const TIME_MAX: Duration = Duration::from_secs(60);
/// How much of a failed program's output an error repeats.
const OUTPUT_CHARS_MAX: usize = 400;
/// A service's `PATH` often lacks these.
const SYSTEM_DIRS: [&str; 4] = ["/usr/sbin", "/sbin", "/usr/bin", "/bin"];

pub(crate) fn find(program: &'static str) -> Result<PathBuf, NetworkError> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain(SYSTEM_DIRS.map(PathBuf::from));
    dirs.map(|dir| dir.join(program)).find(|path| path.is_file()).ok_or(NetworkError::NotInstalled(program))
}

/// Feeds `input` to a program, and returns what it prints if it succeeds.
pub(crate) async fn run(command: Command, input: &str) -> Result<String, NetworkError> {
    Ok(String::from_utf8_lossy(&output(command, input).await?.stdout).into())
}

/// Like [`run`], and returns both streams.
pub(crate) async fn output(mut command: Command, input: &str) -> Result<Output, NetworkError> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let running = async {
        let (mut child, _parent) = spawn(command).await?;
        let mut stdin = child.stdin.take();
        // A failed write is no error: a program that stops reading gives its own reason.
        let feed = async move { stdin.as_mut()?.write_all(input.as_bytes()).await.ok() };
        tokio::join!(feed, child.wait_with_output()).1
    };
    let output = match tokio::time::timeout(TIME_MAX, running).await {
        Ok(Ok(output)) => output,
        Ok(Err(cause)) => return Err(NetworkError::Run { program, cause }),
        Err(_) => return Err(NetworkError::TimedOut { program, limit: TIME_MAX }),
    };
    if output.status.success() {
        return Ok(output);
    }
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    let words: Vec<_> = stderr.split_whitespace().chain(stdout.split_whitespace()).collect();
    Err(NetworkError::Failed { program, output: words.join(" ").chars().take(OUTPUT_CHARS_MAX).collect() })
}

/// Keeps the thread that spawned a child alive.
struct ParentThread {
    _exits_on_drop: oneshot::Sender<()>,
}

/// Starts a program that dies with the agent, so that it cannot go on building what the next agent is taking down.
///
/// The kernel sends that signal when the spawning *thread* exits, and tokio retires its threads when they are idle. So
/// each program gets a thread of its own.
async fn spawn(mut command: Command) -> io::Result<(Child, ParentThread)> {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let runtime = tokio::runtime::Handle::current();
    let (report, spawned) = oneshot::channel();
    let (keep_alive, released) = oneshot::channel();
    std::thread::Builder::new().name("network-command".into()).spawn(move || {
        let _runtime = runtime.enter();
        report.send(command.spawn()).ok();
        released.blocking_recv().ok();
    })?;
    Ok((spawned.await.map_err(io::Error::other)??, ParentThread { _exits_on_drop: keep_alive }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[tokio::test]
    async fn a_program_is_fed_its_input_and_a_failure_quotes_its_output() {
        assert_eq!(run(sh("cat"), "rules").await.unwrap(), "rules");
        let failure = run(sh("echo out; echo 'no  such\nlink' >&2; exit 1"), "").await.unwrap_err();
        assert_eq!(failure.to_string(), "sh failed: no such link out");
    }

    #[tokio::test]
    async fn a_program_outlives_the_thread_that_asked_for_it() {
        let mut command = sh("read line");
        command.stdin(Stdio::piped());
        let runtime = tokio::runtime::Handle::current();
        let caller = std::thread::spawn(move || (runtime.block_on(spawn(command)), rustix::thread::gettid()));
        let (spawned, caller) = caller.join().unwrap();
        let (mut child, _parent) = spawned.unwrap();
        // `join` returns a moment before the kernel signals the thread's children.
        while std::path::Path::new(&format!("/proc/self/task/{}", caller.as_raw_nonzero())).exists() {
            tokio::task::yield_now().await;
        }
        child.stdin.take().unwrap().write_all(b"\n").await.unwrap();
        assert!(child.wait().await.unwrap().success());
    }
}
