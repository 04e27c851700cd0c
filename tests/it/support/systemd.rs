//! A systemd in namespaces of its own, with one agent beside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::json;

use super::{Agent, Cluster, DROVER, until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/support/own_systemd.sh");

const ENTER: &str =
    "echo 0 > \"$0/cgroup.procs\" && exec unshare --mount --pid --cgroup --mount-proc --kill-child \"$@\"";

/// A running systemd. Dropping this kills it, its units and the agent.
pub(crate) struct Systemd {
    process: Child,
    cgroup: PathBuf,
}

impl Systemd {
    /// Adds a client with this fleet metadata, which runs beside a new systemd.
    pub(crate) fn join(cluster: &mut Cluster, name: &str, metadata: &str) -> Self {
        let token = cluster.live().put("/v1/acl/identity/client-introduction-token", &json!({}))["JWT"].clone();
        let agent = cluster.prepare_client(name, &format!("meta = {metadata:?}"));
        agent.set_intro_token(token.as_str().unwrap());
        let systemd = Self::start(agent, &[DROVER, "agent", "-config=agent.hcl"]);
        cluster.node_id(name);
        systemd
    }

    /// Runs `program` beside a new systemd, in the agent's directory and with its environment.
    pub(crate) fn start(agent: &Agent, program: &[&str]) -> Self {
        let cgroup = own_cgroup().join(format!("drover-test-{}", agent.ip));
        fs::create_dir(&cgroup).unwrap();
        let log = fs::File::create(agent.dir.join("agent.log")).unwrap();
        let usual = agent.local_command();
        let mut command = Command::new("sh");
        command.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs(agent.env.iter().cloned()).current_dir(&agent.dir);
        command.args(["-c", ENTER]).arg(&cgroup).arg(SCRIPT).args(program);
        Self { process: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(), cgroup }
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        until("its cgroups are removed", || remove_cgroup(&self.cgroup));
    }
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let root = mounts.lines().find(|line| line.contains(" cgroup2 ")).and_then(|line| line.split(' ').nth(1)).unwrap();
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    Path::new(root).join(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap())
}

fn remove_cgroup(path: &Path) -> bool {
    let mut inner = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    inner.all(|path| remove_cgroup(&path)) && fs::remove_dir(path).is_ok()
}
