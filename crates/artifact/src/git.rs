//! Clones a repository with the node's `git`, which is given none of the agent's settings, keys or environment.

use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use drover_model::artifact::Source;
use drover_model::job::Texts;
use rustix::fs::{MemfdFlags, Mode};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::ArtifactError;
use crate::http::{Downloader, authority, basic_authorization, user_info};
use crate::tree::Budget;

const SUBMODULES_MAX: usize = 200;
const OUTPUT_BYTES_MAX: u64 = 1 << 20;
const STDERR_CHARS_MAX: usize = 300;
/// The least pause between two measurements of a clone. After a slow one, the pause is as long as that took.
const SIZE_POLL: Duration = Duration::from_millis(250);

/// git has no limit of its own on size, so the clone is measured as it grows. Dropping the clone kills git.
pub(crate) async fn fetch(downloader: &Downloader<'_>) -> Result<(), ArtifactError> {
    let check_size = async || {
        let (tree, limits) = (downloader.staging.tree(), downloader.request.limits);
        let cancel = CancellationToken::new();
        let _cancel_on_drop = cancel.clone().drop_guard();
        drover_fs::blocking(move || spend_bytes(&tree, &mut Budget::new(&limits, cancel))).await
    };
    let until_too_large = async {
        loop {
            let began = Instant::now();
            if let Err(error) = check_size().await {
                return error;
            }
            sleep(SIZE_POLL.max(began.elapsed())).await;
        }
    };
    tokio::select! {
        cloned = clone(downloader) => cloned?,
        error = until_too_large => return Err(error.into()),
    }
    Ok(check_size().await?)
}

/// Counts the size of all files below `top`. git renames and removes files meanwhile, so those that are gone are skipped.
fn spend_bytes(top: &Path, budget: &mut Budget) -> io::Result<()> {
    let mut dirs = vec![top.to_owned()];
    while let Some(dir) = dirs.pop() {
        for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => dirs.push(entry.path()),
                Ok(metadata) => budget.spend(0, metadata.len())?,
                Err(_) => {}
            }
        }
    }
    Ok(())
}

async fn clone(downloader: &Downloader<'_>) -> Result<(), ArtifactError> {
    let Source { url, raw_path, options, .. } = &downloader.request.source;
    let option = |name: &str| options.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
    let mut git = Git::new(downloader, option("sshkey"))?;
    git.check_and_pin(url).await?;
    // Over HTTP the user goes in a header, so that no password is in git's arguments or in `.git/config`.
    let user = user_info(url).filter(|_| url.scheme() == "ssh").map(|user| format!("{user}@")).unwrap_or_default();
    let remote = format!("{}://{user}{}{raw_path}", url.scheme(), authority(url).to_ascii_lowercase());
    let depth = option("depth").map(str::parse::<u32>).transpose().map_err(|_| ArtifactError::BadDepth)?;
    let depth = depth.filter(|&depth| depth > 0).map(|depth| format!("--depth={depth}"));
    let tree = downloader.staging.tree();
    match (option("ref"), depth.as_deref()) {
        (Some(name), _) if name.starts_with('-') => return Err(ArtifactError::BadRef),
        (None, depth) => {
            git.run(&tree, &[&["clone", "--quiet"], depth.as_slice(), &["--", &remote, "."]].concat()).await?;
        }
        (Some(name), None) => {
            git.run(&tree, &["clone", "--quiet", "--no-checkout", "--", &remote, "."]).await?;
            git.run(&tree, &["checkout", "--quiet", name, "--"]).await?;
        }
        (Some(name), Some(depth)) => {
            git.run(&tree, &["init", "--quiet"]).await?;
            git.run(&tree, &["remote", "add", "origin", &remote]).await?;
            git.run(&tree, &["fetch", "--quiet", depth, "origin", name]).await?;
            git.run(&tree, &["checkout", "--quiet", "FETCH_HEAD", "--"]).await?;
        }
    }
    git.fetch_submodules(&tree).await
}

struct Git<'a> {
    downloader: &'a Downloader<'a>,
    /// Passed in the environment, which the node's other users cannot read as they can arguments.
    config: Vec<(String, String)>,
    _key: KeyFile,
}

impl<'a> Git<'a> {
    fn new(downloader: &'a Downloader<'a>, ssh_key: Option<&str>) -> Result<Self, ArtifactError> {
        let request = downloader.request;
        let encoded: String = ssh_key.unwrap_or_default().split_whitespace().collect();
        let key = base64::prelude::BASE64_STANDARD.decode(encoded).map_err(|_| ArtifactError::BadSshKey)?;
        let key = KeyFile::new(&key)?;
        let ssh = format!("ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -i {}", key.path());
        let mut config = vec![
            ("core.sshCommand".into(), ssh),
            // git would follow a redirect to an address that has not been checked.
            ("http.followRedirects".into(), "false".into()),
            ("core.hooksPath".into(), "/dev/null".into()),
        ];
        if request.insecure {
            config.push(("http.sslVerify".into(), "false".into()));
        }
        let url = &request.source.url;
        if url.scheme().starts_with("http") {
            let password =
                basic_authorization(&request.netrc.with_login(url)).map(|value| ("Authorization".to_owned(), value));
            let headers: Texts = password.into_iter().chain(request.headers.clone()).collect();
            let key = format!("http.{}://{}/.extraHeader", url.scheme(), authority(url));
            config.extend(headers.iter().map(|(name, value)| (key.clone(), format!("{name}: {}", value.trim()))));
        }
        Ok(Self { downloader, config, _key: key })
    }

    /// Checks the addresses of a URL's host. Over HTTP it also pins git to them, since a second lookup may give others.
    async fn check_and_pin(&mut self, url: &Url) -> Result<(), ArtifactError> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
        let port = url.port_or_known_default().unwrap_or_default();
        let addresses = self.downloader.client.resolve(&host, port).await?;
        if host.parse::<IpAddr>().is_err() && !addresses.is_empty() {
            let as_curl_wants = |address: &SocketAddr| match address.ip() {
                IpAddr::V4(ip) => ip.to_string(),
                IpAddr::V6(ip) => format!("[{ip}]"),
            };
            let list = addresses.iter().map(as_curl_wants).collect::<Vec<_>>().join(",");
            self.config.push(("http.curloptResolve".into(), format!("{host}:{port}:{list}")));
        }
        Ok(())
    }

    /// Goes one level at a time, so that each URL is checked before git connects to it.
    async fn fetch_submodules(&mut self, top: &Path) -> Result<(), ArtifactError> {
        let mut pending = vec![top.to_owned()];
        let mut count = 0;
        while let Some(repository) = pending.pop() {
            if !repository.join(".gitmodules").exists() {
                continue;
            }
            self.run(&repository, &["submodule", "--quiet", "init"]).await?;
            let config = self.run(&repository, &["config", "--local", "--null", "--list"]).await?;
            let entries = config.split('\0').filter_map(|entry| entry.split_once('\n'));
            for (_, url) in entries.filter(|(name, _)| name.starts_with("submodule.") && name.ends_with(".url")) {
                count += 1;
                let source =
                    Source::parse(&format!("git::{url}"), &Texts::new()).ok().filter(|_| count <= SUBMODULES_MAX);
                self.check_and_pin(&source.ok_or(ArtifactError::BadSubmodule(SUBMODULES_MAX))?.url).await?;
            }
            self.run(&repository, &["submodule", "--quiet", "update"]).await?;
            let print_path = r#"printf '%s\0' "$sm_path""#;
            let paths = self.run(&repository, &["submodule", "--quiet", "foreach", print_path]).await?;
            pending.extend(paths.split_terminator('\0').map(|path| repository.join(path)));
        }
        Ok(())
    }

    /// Returns what git prints.
    async fn run(&self, dir: &Path, arguments: &[&str]) -> Result<String, ArtifactError> {
        let mut command = Command::new("git");
        command
            .args(arguments)
            .current_dir(dir)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", self.downloader.staging.path())
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_ALLOW_PROTOCOL", "http:https:ssh:git")
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_CONFIG_COUNT", self.config.len().to_string());
        for (index, (name, value)) in self.config.iter().enumerate() {
            command.env(format!("GIT_CONFIG_KEY_{index}"), name).env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        self.downloader.request.access.confine(&mut command)?;
        let mut child = command.spawn().map_err(ArtifactError::NoGit)?;
        let mut group = KillGroupOnDrop(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (stdout, stderr) = tokio::join!(read_output(child.stdout.take()), read_output(child.stderr.take()));
        let status = child.wait().await?;
        // Once git is reaped, its id may go to another process.
        group.0 = None;
        if status.success() { Ok(stdout) } else { Err(ArtifactError::Git(without_urls(&stderr))) }
    }
}

/// An SSH key as a file that is on no disk, and that only the agent's user can open.
struct KeyFile(File);

impl KeyFile {
    fn new(key: &[u8]) -> io::Result<Self> {
        let mut file = File::from(rustix::fs::memfd_create("sshkey", MemfdFlags::CLOEXEC)?);
        rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        file.write_all(&[key.trim_ascii(), b"\n"].concat())?;
        Ok(Self(file))
    }

    /// A path through the agent's own descriptor, since `ssh` closes those that it inherits.
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Kills git and all that it has started.
struct KillGroupOnDrop(Option<Pid>);

impl Drop for KillGroupOnDrop {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

async fn read_output(pipe: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes).await.ok();
    }
    String::from_utf8_lossy(&bytes).into()
}

/// git quotes URLs, which by now have their secrets filled in.
fn without_urls(stderr: &str) -> String {
    let words =
        stderr.split_whitespace().map(|word| if word.contains("://") || word.contains('@') { "..." } else { word });
    words.collect::<Vec<_>>().join(" ").chars().take(STDERR_CHARS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs ssh-keygen"]
    fn ssh_reads_a_key_that_is_on_no_disk() {
        let dir = tempfile::tempdir().unwrap();
        let keygen = |arguments: &[&str]| {
            std::process::Command::new("ssh-keygen").args(arguments).current_dir(&dir).output().unwrap().stdout
        };
        let read = |name| std::fs::read(dir.path().join(name)).unwrap();
        keygen(&["-t", "ed25519", "-N", "", "-f", "key"]);
        let key = KeyFile::new(&read("key")).unwrap();
        assert_eq!(keygen(&["-y", "-f", &key.path()]), read("key.pub"));
    }
}
