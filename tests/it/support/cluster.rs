//! Clusters of real agents for tests. Each agent has a loopback address of its own, so tests can run side by side on
//! the usual ports, and an agent comes back where it was.

use std::fs::{self};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Agent, DROVER, NO_ACL, Output, client_block, drover, fresh_ip, server_block, until_some};

/// Agents that share a temporary directory. Dropping the cluster kills them and all that they started.
pub(crate) struct Cluster {
    pub(crate) agents: Vec<Agent>,
    /// The program of the agents that are added from now on. The command line is always this tree's.
    pub(crate) binary: PathBuf,
    dir: TempDir,
}

impl Cluster {
    /// A cluster with no agents, which also serves as a working directory for commands that need none.
    pub(crate) fn new() -> Self {
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        Self {
            agents: Vec::new(),
            binary: DROVER.into(),
            dir: tempfile::Builder::new().permissions(permissions).tempdir().unwrap(),
        }
    }

    /// One agent, `solo`, that is both server and client, with `client` inside its client block.
    pub(crate) fn single(client: &str) -> Self {
        let mut cluster = Self::new();
        cluster.add("solo", &[NO_ACL, &server_block(1, ""), &client_block(client)].concat());
        cluster.node_id("solo");
        cluster
    }

    /// `count` servers, `server0` and on, with `server` inside their server blocks, once all of them vote.
    pub(crate) fn of_servers(count: usize, server: &str) -> Self {
        let mut cluster = Self::new();
        cluster.add_servers(count, server);
        cluster
    }

    pub(crate) fn add_servers(&mut self, count: usize, server: &str) {
        let ips: Vec<_> = (0..count).map(|_| fresh_ip()).collect();
        let block = server_block(count, &format!("server_join {{ retry_join = {ips:?} }}\n{server}"));
        for (number, ip) in ips.into_iter().enumerate() {
            self.prepare(&format!("server{number}"), ip, &[NO_ACL, &block].concat()).start();
        }
        self.leader();
    }

    /// Adds a client with `client` inside its block, and returns its node's id once it is ready.
    pub(crate) fn add_client(&mut self, name: &str, client: &str) -> String {
        let token = self.live().put("/v1/acl/identity/client-introduction-token", &json!({}))["JWT"].clone();
        let agent = self.prepare_client(name, client);
        agent.set_intro_token(token.as_str().unwrap());
        agent.start();
        self.node_id(name)
    }

    /// A client of this cluster's servers, not started, and with no introduction token.
    pub(crate) fn prepare_client(&mut self, name: &str, client: &str) -> &mut Agent {
        let servers = self.agents.iter().filter(|agent| agent.name.starts_with("server") || agent.name == "solo");
        let servers: Vec<_> = servers.map(|agent| &agent.ip).collect();
        let settings = [NO_ACL, &client_block(&format!("servers = {servers:?}\n{client}"))].concat();
        self.prepare(name, fresh_ip(), &settings)
    }

    /// Starts an agent with these settings, besides its name, directory and address.
    pub(crate) fn add(&mut self, name: &str, settings: &str) -> &mut Agent {
        let agent = self.prepare(name, fresh_ip(), settings);
        agent.start();
        agent
    }

    pub(crate) fn prepare(&mut self, name: &str, ip: String, settings: &str) -> &mut Agent {
        let dir = self.path(name);
        fs::create_dir(&dir).unwrap();
        let identity = format!("name = {name:?}\ndata_dir = {:?}\nbind_addr = {ip:?}\n", dir.join("data"));
        fs::write(dir.join("agent.hcl"), identity + settings).unwrap();
        self.agents.push(Agent::new(name, ip, dir, self.binary.clone()));
        self.agents.last_mut().unwrap()
    }

    pub(crate) fn agent(&mut self, name: &str) -> &mut Agent {
        self.agents.iter_mut().find(|agent| agent.name == name).unwrap()
    }

    /// The first agent that runs. Any agent takes any request.
    pub(crate) fn live(&self) -> &Agent {
        self.agents.iter().find(|agent| agent.is_running()).unwrap()
    }

    /// The name of the leader, once a running agent says that it is.
    #[track_caller]
    pub(crate) fn leader(&self) -> String {
        let leads = |agent: &&Agent| {
            agent.is_running() && agent.try_get("/v1/status/leader") == Some(format!("{}:4647", agent.ip).into())
        };
        until_some("a leader", || self.agents.iter().find(leads)).name.clone()
    }

    #[track_caller]
    pub(crate) fn node_id(&self, name: &str) -> String {
        until_some(&format!("node {name} is ready"), || {
            let nodes = self.live().try_get("/v1/nodes")?;
            let node = nodes.as_array()?.iter().find(|node| node["Name"] == name && node["Status"] == "ready")?;
            Some(node["ID"].as_str()?.to_owned())
        })
    }

    /// The command line, in the cluster's directory and pointed at it.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = drover(self.dir.path());
        command
            .args(args)
            .envs(self.agents.iter().find(|agent| agent.is_running()).map(|agent| ("DROVER_ADDR", agent.url())));
        command
    }

    pub(crate) fn cli(&self, args: &[&str]) -> Output {
        Output::of(&mut self.command(args))
    }

    /// Runs a command whose arguments are the words of `line`.
    pub(crate) fn cli_line(&self, line: &str) -> Output {
        self.cli(&Vec::from_iter(line.split(' ')))
    }

    pub(crate) fn cli_as(&self, token: &str, args: &[&str]) -> Output {
        Output::of(self.command(args).env("DROVER_TOKEN", token))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Saves a file in the cluster's directory, for which `@DIR@` in it stands.
    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text.replace("@DIR@", self.dir.path().to_str().unwrap())).unwrap();
    }

    /// The text of a file in the cluster's directory; empty if there is no such file yet.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Submits a job file, and does not wait for it.
    #[track_caller]
    pub(crate) fn run_job(&self, text: &str) {
        self.write("job.nomad.hcl", text);
        self.cli(&["job", "run", "-detach", "job.nomad.hcl"]).ok();
    }

    #[track_caller]
    pub(crate) fn allocs(&self, job: &str) -> Vec<Value> {
        self.live().get(&format!("/v1/job/{job}/allocations")).as_array().unwrap().clone()
    }

    /// As [`Self::allocs`], for polling while the agent may not answer.
    pub(crate) fn try_allocs(&self, job: &str) -> Option<Vec<Value>> {
        self.live().try_get(&format!("/v1/job/{job}/allocations"))?.as_array().cloned()
    }

    /// The job's allocations with this `ClientStatus`, once there are exactly `count`.
    #[track_caller]
    pub(crate) fn await_allocs(&self, job: &str, status: &str, count: usize) -> Vec<Value> {
        until_some(&format!("{count} {status} allocation(s) of {job}"), || {
            let found: Vec<_> =
                self.try_allocs(job)?.into_iter().filter(|alloc| alloc["ClientStatus"] == status).collect();
            (found.len() == count).then_some(found)
        })
    }

    /// This cluster's live processes that have `marker` as one whole argument, in order of pid.
    pub(crate) fn processes(&self, marker: &str) -> Vec<Pid> {
        let has_marker = |pid: &Pid| proc_file(*pid, "cmdline").split('\0').any(|argument| argument == marker);
        self.all_processes().into_iter().filter(has_marker).collect()
    }

    /// What is mounted in the cluster's directory.
    pub(crate) fn mounts(&self) -> Vec<PathBuf> {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mount_points = mounts.lines().filter_map(|line| line.split(' ').nth(1)).map(PathBuf::from);
        mount_points.filter(|point| point.starts_with(self.dir.path())).collect()
    }

    /// Agents, supervisors and tasks all have the cluster's directory in their environment or arguments.
    fn all_processes(&self) -> Vec<Pid> {
        let dir = self.dir.path().to_str().unwrap();
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
        // An isolated task has the directory only as its root mount.
        let is_rooted = |pid| proc_file(pid, "mountinfo").lines().next().is_some_and(|root| root.contains(dir));
        let mentions_dir = |pid| ["environ", "cmdline"].iter().any(|file| proc_file(pid, file).contains(dir));
        pids.filter(|&pid| mentions_dir(pid) || is_rooted(pid)).collect()
    }
}

fn proc_file(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", pid.as_raw_pid())).unwrap_or_default()).into_owned()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for agent in &mut self.agents {
            agent.kill();
            if std::thread::panicking() {
                eprintln!("--- the log of {}\n{}", agent.name, agent.log());
            }
        }
        // Supervisors get a moment to see their tasks go, so that they remove their cgroups and leave by themselves.
        let began = Instant::now();
        while let left @ [_, ..] = &self.all_processes()[..] {
            let spared = if began.elapsed() < Duration::from_secs(2) { self.processes("keeper") } else { Vec::new() };
            for &pid in left.iter().filter(|pid| !spared.contains(pid)) {
                // The process may have exited meanwhile.
                let _ = kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        for mount in self.mounts() {
            let _ = rustix::mount::unmount(mount, rustix::mount::UnmountFlags::DETACH);
        }
        for agent in &self.agents {
            agent.remove_firewall_rules();
        }
    }
}

/// One agent, `solo`, with these settings too.
pub(crate) fn single_with(settings: &str) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[NO_ACL, &server_block(1, ""), &client_block(""), settings].concat());
    cluster.node_id("solo");
    cluster
}

/// One agent with the namespace `shop`. `client` goes in its client block, and `settings` beside that.
pub(crate) fn single_with_shop(client: &str, settings: &str, env: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::new();
    let agent =
        cluster.prepare("solo", fresh_ip(), &[NO_ACL, &server_block(1, ""), &client_block(client), settings].concat());
    agent.env.extend(env.iter().map(|&(name, value)| (name.into(), value.into())));
    agent.start();
    cluster.node_id("solo");
    cluster.cli(&["namespace", "apply", "shop"]).ok();
    cluster
}
