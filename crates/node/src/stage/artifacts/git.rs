//! Clones a repository with the node's `git`, which is given none of the agent's settings, keys or environment.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Stdio;

use base64::Engine;
use drover_model::job::Texts;
use drover_model::job::source::{Source, Url};
use rustix::fs::{MemfdFlags, Mode};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use super::{Failure, Order, Yard, http};
use crate::network_access::NetworkAccess;

const REPOSITORIES_MAX: usize = 200;
const OUTPUT_BYTES_MAX: u64 = 1 << 20;
const COMPLAINT_CHARS_MAX: usize = 300;

struct Git<'a> {
    yard: &'a Yard,
    access: &'a NetworkAccess,
    /// They go by the environment, which is not shown to the node's other users as arguments are.
    settings: Vec<(String, String)>,
    _key: KeyFile,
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

    /// `ssh` closes the descriptors that it inherits, so it is given the agent's.
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Dropping it ends all that git has started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.and_then(|pid| kill_process_group(pid, Signal::KILL).ok());
    }
}

pub(super) async fn fetch(order: &Order, yard: &Yard) -> Result<(), Failure> {
    let (Source { url, options, .. }, tree) = (&order.source, yard.tree());
    let option = |name: &str| options.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
    let mut git = Git::new(order, yard, option("sshkey"))?;
    git.admit(url).await?;
    let user = url.user.as_ref().filter(|_| url.scheme == "ssh").map(|user| format!("{user}@")).unwrap_or_default();
    let address = format!("{}://{user}{}{}", url.scheme, url.host, url.path);
    let depth =
        option("depth").map(str::parse::<u32>).transpose().map_err(|_| Failure::lasting("`depth` must be a number"))?;
    let depth = depth.filter(|&depth| depth > 0).map(|depth| format!("--depth={depth}"));
    match (option("ref"), depth.as_deref()) {
        (Some(name), _) if name.starts_with('-') => return Err(Failure::lasting("`ref` cannot start with a dash")),
        (None, depth) => {
            drop(git.run(&tree, &[&["clone", "--quiet"], depth.as_slice(), &["--", &address, "."]].concat()).await?)
        }
        (Some(name), None) => {
            git.run(&tree, &["clone", "--quiet", "--no-checkout", "--", &address, "."]).await?;
            git.run(&tree, &["checkout", "--quiet", name, "--"]).await?;
        }
        (Some(name), Some(depth)) => {
            git.run(&tree, &["init", "--quiet"]).await?;
            git.run(&tree, &["remote", "add", "origin", &address]).await?;
            git.run(&tree, &["fetch", "--quiet", depth, "origin", name]).await?;
            git.run(&tree, &["checkout", "--quiet", "FETCH_HEAD", "--"]).await?;
        }
    }
    git.add_submodules(&tree).await
}

impl<'a> Git<'a> {
    fn new(order: &'a Order, yard: &'a Yard, key: Option<&str>) -> Result<Self, Failure> {
        let key =
            base64::prelude::BASE64_STANDARD.decode(key.unwrap_or_default().split_whitespace().collect::<String>());
        let key = KeyFile::new(&key.map_err(|_| Failure::lasting("`sshkey` must be in base64"))?)?;
        let ssh = &*format!("ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -i {}", key.path());
        let fixed = [("core.sshCommand", ssh), ("http.followRedirects", "false"), ("core.hooksPath", "/dev/null")];
        let trust = order.insecure.then_some(("http.sslVerify", "false"));
        let mut settings: Vec<_> =
            fixed.into_iter().chain(trust).map(|(name, value)| (name.into(), value.into())).collect();
        let url = &order.source.url;
        let password = url.user.iter().map(|user| ("Authorization".to_owned(), http::basic_authorization(user)));
        let headers: Texts = password.chain(order.headers.clone()).filter(|_| url.scheme.starts_with("http")).collect();
        let of_site = format!("http.{}://{}/.extraHeader", url.scheme, url.host);
        settings.extend(headers.iter().map(|(name, value)| (of_site.clone(), format!("{name}: {}", value.trim()))));
        Ok(Self { yard, access: &order.access, settings, _key: key })
    }

    /// Checks where a URL leads, and over HTTP keeps git to those addresses.
    async fn admit(&mut self, url: &Url) -> Result<(), Failure> {
        let (host, addresses) = http::resolve(url, self.access).await?;
        if let Some(first) = addresses.first().filter(|_| host.parse::<std::net::IpAddr>().is_err()) {
            let bare =
                |address: &std::net::SocketAddr| address.to_string().rsplit_once(':').unwrap_or_default().0.to_owned();
            let all = addresses.iter().map(bare).collect::<Vec<_>>().join(",");
            self.settings.push(("http.curloptResolve".into(), format!("{host}:{}:{all}", first.port())));
        }
        Ok(())
    }

    /// One level at a time, so that each URL is checked before git goes to it.
    async fn add_submodules(&mut self, top: &Path) -> Result<(), Failure> {
        let (mut pending, mut count) = (vec![top.to_owned()], 0);
        while let Some(repository) = pending.pop() {
            if !repository.join(".gitmodules").exists() {
                continue;
            }
            self.run(&repository, &["submodule", "--quiet", "init"]).await?;
            let settings = self.run(&repository, &["config", "--local", "--null", "--list"]).await?;
            let settings = settings.split('\0').filter_map(|setting| setting.split_once('\n'));
            for (_, address) in settings.filter(|(name, _)| name.starts_with("submodule.") && name.ends_with(".url")) {
                count += 1;
                let source =
                    Source::parse(&format!("git::{address}"), &Texts::new()).ok().filter(|_| count <= REPOSITORIES_MAX);
                let bad =
                    || Failure::Lasting(format!("a submodule has no usable URL, or there are over {REPOSITORIES_MAX}"));
                self.admit(&source.ok_or_else(bad)?.url).await?;
            }
            self.run(&repository, &["submodule", "--quiet", "update"]).await?;
            let paths =
                self.run(&repository, &["submodule", "--quiet", "foreach", r#"printf '%s\0' "$sm_path""#]).await?;
            pending.extend(paths.split_terminator('\0').map(|path| repository.join(path)));
        }
        Ok(())
    }

    async fn run(&self, folder: &Path, arguments: &[&str]) -> Result<String, Failure> {
        let mut command = Command::new("git");
        command
            .args(arguments)
            .current_dir(folder)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ALLOW_PROTOCOL", "http:https:ssh:git"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
        ]);
        command.env("HOME", &self.yard.path).env("GIT_CONFIG_COUNT", self.settings.len().to_string());
        for (nth, (name, value)) in self.settings.iter().enumerate() {
            command.env(format!("GIT_CONFIG_KEY_{nth}"), name).env(format!("GIT_CONFIG_VALUE_{nth}"), value);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        self.access.confine(&mut command)?;
        let mut child =
            command.spawn().map_err(|error| Failure::Lasting(format!("this node cannot run git: {error}")))?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (output, complaint) = tokio::join!(gather(child.stdout.take()), gather(child.stderr.take()));
        let status = child.wait().await?;
        group.0 = None;
        if status.success() {
            Ok(output)
        } else {
            Err(Failure::Passing(format!("git says: {}", without_urls(&complaint))))
        }
    }
}

async fn gather(pipe: Option<impl tokio::io::AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes).await.ok();
    }
    String::from_utf8_lossy(&bytes).into()
}

/// A URL has its `${...}` filled in by now.
fn without_urls(complaint: &str) -> String {
    let words =
        complaint.split_whitespace().map(|word| if word.contains("://") || word.contains('@') { "..." } else { word });
    words.collect::<Vec<_>>().join(" ").chars().take(COMPLAINT_CHARS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs ssh-keygen"]
    fn ssh_reads_a_key_that_is_on_no_disk() {
        let folder = tempfile::tempdir().unwrap();
        let keygen = |arguments: &[&str]| {
            std::process::Command::new("ssh-keygen").args(arguments).current_dir(&folder).output().unwrap().stdout
        };
        let read = |name| std::fs::read(folder.path().join(name)).unwrap();
        keygen(&["-t", "ed25519", "-N", "", "-f", "key"]);
        let key = KeyFile::new(&read("key")).unwrap();
        assert_eq!(keygen(&["-y", "-f", &key.path()]), read("key.pub"));
    }
}
