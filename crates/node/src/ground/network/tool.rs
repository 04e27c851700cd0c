//! Runs the programs that set networks up.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const TIME_MAX: Duration = Duration::from_secs(60);
/// How much of a program's complaint an event repeats.
const COMPLAINT_CHARS_MAX: usize = 400;
/// A service's `PATH` often lacks these.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/sbin", "/sbin", "/usr/bin", "/bin"];

pub(super) fn find(name: &str) -> Result<PathBuf, String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(SYSTEM_FOLDERS.map(PathBuf::from));
    folders
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .ok_or_else(|| format!("`{name}` is not installed"))
}

/// Runs lines of `ip`'s, in a namespace or in the agent's own. What they print is JSON.
pub(super) async fn ip(namespace: Option<&Path>, lines: &str) -> Result<String, String> {
    let mut command = Command::new(find("ip")?);
    if let Some(path) = namespace {
        let file = File::open(path).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        // SAFETY: it makes one system call.
        unsafe { command.pre_exec(move || crate::network_access::join(&file)) };
    }
    run(command.args(["-json", "-batch", "-"]), &format!("{lines}\n")).await
}

/// What it prints, if it succeeds.
pub(super) async fn run(command: &mut Command, input: &str) -> Result<String, String> {
    let name = command.as_std().get_program().display().to_string();
    // It must not go on making what the next agent is already taking down.
    // SAFETY: it makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let ran = async {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut stdin = child.stdin.take();
        // One that stops reading says why.
        let feed = async move { stdin.as_mut()?.write_all(input.as_bytes()).await.ok() };
        tokio::join!(feed, child.wait_with_output()).1
    };
    let output = tokio::time::timeout(TIME_MAX, ran).await.map_err(|_| format!("{name} took over {TIME_MAX:?}"))?;
    let output = output.map_err(|error| format!("cannot run {name}: {error}"))?;
    let [printed, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if output.status.success() {
        return Ok(printed.into());
    }
    let words: Vec<_> = complaint.split_whitespace().chain(printed.split_whitespace()).collect();
    Err(format!("{name} failed: {}", words.join(" ").chars().take(COMPLAINT_CHARS_MAX).collect::<String>()))
}
