//! Clusters of real agents for tests. Each agent has a loopback address of its own, so tests can run side by side on
//! the usual ports, and an agent comes back where it was.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const DROVER: &str = env!("CARGO_BIN_EXE_drover");
pub(crate) const CLUSTER_KEY: &str = "dGhlIGNsdXN0ZXIga2V5IG9mIGRyb3ZlcidzIHRlc3Rz";
/// Settings that turn tokens off.
pub(crate) const OPEN: &str = "acl { enabled = false }\n";
/// For a client block: the node leaves the machine's Docker and systemd alone.
pub(crate) const RAW_EXEC_ONLY: &str = "options { \"driver.allowlist\" = \"raw_exec\" }\n";
const PATIENCE: Duration = Duration::from_secs(60);

/// The first answer that `probe` gives, or a panic that names what was awaited.
#[track_caller]
pub(crate) fn until_some<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(began.elapsed() < PATIENCE, "not within {PATIENCE:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}

/// A loopback address that no other agent of any test has.
pub(crate) fn fresh_ip() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let (pid, next) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    format!("127.{}.{}.{}", 1 + pid % 254, (pid / 254 + next / 254) % 256, 1 + next % 254)
}

/// Settings for one of `expect` servers, with `extra` inside the block.
pub(crate) fn server_block(expect: usize, extra: &str) -> String {
    format!("server {{\n enabled = true\n bootstrap_expect = {expect}\n encrypt = \"{CLUSTER_KEY}\"\n {extra}\n}}\n")
}

/// Settings for a client that runs `raw_exec` tasks, with `extra` inside the block.
pub(crate) fn client_block(extra: &str) -> String {
    let machine = "network_interface = \"lo\"\n cpu_total_compute = 20000\n memory_total_mb = 16384";
    let keep = "gc_disk_usage_threshold = 100\n gc_inode_usage_threshold = 100";
    format!(
        "client {{\n enabled = true\n {machine}\n {keep}\n {extra}\n}}\nplugin \"raw_exec\" {{ config {{ enabled = true }} }}\n"
    )
}

/// A job in the API's form whose group `g` has `count` copies of a task `t` that runs `script`.
pub(crate) fn shell_job(name: &str, kind: &str, count: u32, script: &str) -> Value {
    let config = json!({"command": "/bin/sh", "args": ["-c", script]});
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": config, "Resources": {"CPU": 20, "MemoryMB": 16}});
    json!({"Job": {"ID": name, "Type": kind, "TaskGroups": [{"Name": "g", "Count": count, "Tasks": [task]}]}})
}

/// What a command printed, and how it ended.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Its output, once it has succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout
    }

    /// Both streams.
    pub(crate) fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

pub(crate) struct Agent {
    pub(crate) name: String,
    pub(crate) ip: String,
    /// Holds `agent.hcl`, `agent.log` and `data`.
    pub(crate) dir: PathBuf,
    pub(crate) env: Vec<(String, String)>,
    /// The network namespace that it runs in.
    pub(crate) netns: Option<String>,
    /// A command that is to run it.
    pub(crate) launcher: Vec<String>,
    /// The program that its next start runs.
    pub(crate) binary: PathBuf,
    process: Option<Child>,
}

impl Agent {
    pub(crate) fn url(&self) -> String {
        format!("http://{}:4646", self.ip)
    }

    pub(crate) fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.dir.join("agent.log")).unwrap();
        let mut command = self.on_its_machine();
        command.args(["agent", "-config=agent.hcl"]).envs(self.env.iter().cloned());
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// The binary, in this agent's folder and network namespace.
    pub(crate) fn on_its_machine(&self) -> Command {
        let entering = self.netns.iter().flat_map(|netns| ["nsenter".into(), format!("--net=/run/netns/{netns}")]);
        let words: Vec<_> = entering.chain(self.launcher.clone()).chain([self.binary.display().to_string()]).collect();
        let mut command = bare(&words[0], &self.dir);
        command.args(&words[1..]);
        command
    }

    /// `kill -9`, of the agent alone.
    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    /// Waits for the agent to end by itself, and gives its exit code.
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
        let config =
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        let request = ureq::http::Request::builder().method(method).uri(self.url() + path);
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        match config.build().new_agent().run(request.body(body).unwrap()) {
            Ok(mut answer) => (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap_or_default()),
            Err(error) => (0, error.to_string()),
        }
    }

    /// The JSON at `path`; null unless the answer is 200, which suits waiting for it.
    pub(crate) fn get(&self, path: &str) -> Value {
        match self.request("GET", path, &[], b"") {
            (200, body) => serde_json::from_str(&body).unwrap(),
            _ => Value::Null,
        }
    }

    #[track_caller]
    pub(crate) fn put(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.request("PUT", path, &[], body.to_string().as_bytes());
        assert_eq!(status, 200, "PUT {path}: {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }
}

/// The binary, with none of the environment of whoever runs the tests.
pub(crate) fn drover(home: &Path) -> Command {
    bare(DROVER, home)
}

fn bare(program: &str, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(home)
        .stdin(Stdio::null())
        .env_clear()
        .env("HOME", home)
        // Nothing listens there. An agent must not find a Consul that happens to run on this machine.
        .env("CONSUL_HTTP_ADDR", format!("unix://{}/consul.sock", home.display()))
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// Dropping it ends its agents and all that they started.
pub(crate) struct Cluster {
    pub(crate) agents: Vec<Agent>,
    /// The program of the agents that are added from now on. The command line is always this tree's.
    pub(crate) binary: PathBuf,
    dir: TempDir,
}

impl Cluster {
    /// No agents yet.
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
        cluster.add("solo", &[OPEN, &server_block(1, ""), &client_block(client)].concat());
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
            self.prepare(&format!("server{number}"), ip, &[OPEN, &block].concat()).start();
        }
        self.leader();
    }

    /// Adds a client with `client` inside its block, and gives its node's id once it is ready.
    pub(crate) fn add_client(&mut self, name: &str, client: &str) -> String {
        let token = self.live().put("/v1/acl/identity/client-introduction-token", &json!({}))["JWT"].clone();
        let agent = self.prepare_client(name, client);
        agent.env.push(("DROVER_CLIENT_INTRO_TOKEN".into(), token.as_str().unwrap().into()));
        agent.start();
        self.node_id(name)
    }

    /// A client of this cluster's servers, not started, and with no introduction token.
    pub(crate) fn prepare_client(&mut self, name: &str, client: &str) -> &mut Agent {
        let servers = self.agents.iter().filter(|agent| agent.name.starts_with("server") || agent.name == "solo");
        let servers: Vec<_> = servers.map(|agent| &agent.ip).collect();
        let settings = [OPEN, &client_block(&format!("servers = {servers:?}\n{client}"))].concat();
        self.prepare(name, fresh_ip(), &settings)
    }

    /// Starts an agent with these settings, besides its name, folder and address.
    pub(crate) fn add(&mut self, name: &str, settings: &str) -> &mut Agent {
        let agent = self.prepare(name, fresh_ip(), settings);
        agent.start();
        agent
    }

    pub(crate) fn prepare(&mut self, name: &str, ip: String, settings: &str) -> &mut Agent {
        let dir = self.path(name);
        fs::create_dir(&dir).unwrap();
        let own = format!("name = {name:?}\ndata_dir = {:?}\nbind_addr = {ip:?}\n", dir.join("data"));
        fs::write(dir.join("agent.hcl"), own + settings).unwrap();
        self.agents.push(Agent {
            name: name.into(),
            ip,
            dir,
            env: Vec::new(),
            netns: None,
            launcher: Vec::new(),
            binary: self.binary.clone(),
            process: None,
        });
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
        let leads =
            |agent: &&Agent| agent.is_running() && agent.get("/v1/status/leader") == format!("{}:4647", agent.ip);
        until_some("a leader", || self.agents.iter().find(leads)).name.clone()
    }

    #[track_caller]
    pub(crate) fn node_id(&self, name: &str) -> String {
        until_some(&format!("node {name} is ready"), || {
            let nodes = self.live().get("/v1/nodes");
            let node = nodes.as_array()?.iter().find(|node| node["Name"] == name && node["Status"] == "ready")?;
            Some(node["ID"].as_str()?.to_owned())
        })
    }

    /// The command line, in the cluster's folder and pointed at it.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = drover(self.dir.path());
        command
            .args(args)
            .envs(self.agents.iter().find(|agent| agent.is_running()).map(|agent| ("DROVER_ADDR", agent.url())));
        command
    }

    pub(crate) fn cli(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Saves a file in the cluster's folder, for which `@DIR@` in it stands.
    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text.replace("@DIR@", self.dir.path().to_str().unwrap())).unwrap();
    }

    /// Empty until the file is there.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Submits a job file, and does not wait for it.
    #[track_caller]
    pub(crate) fn run_job(&self, text: &str) {
        self.write("job.nomad.hcl", text);
        self.cli(&["job", "run", "-detach", "job.nomad.hcl"]).ok();
    }

    pub(crate) fn allocs(&self, job: &str) -> Vec<Value> {
        self.live().get(&format!("/v1/job/{job}/allocations")).as_array().cloned().unwrap_or_default()
    }

    /// The job's allocations with this `ClientStatus`, once there are exactly `count`.
    #[track_caller]
    pub(crate) fn await_allocs(&self, job: &str, status: &str, count: usize) -> Vec<Value> {
        until_some(&format!("{count} {status} allocation(s) of {job}"), || {
            let found: Vec<_> = self.allocs(job).into_iter().filter(|alloc| alloc["ClientStatus"] == status).collect();
            (found.len() == count).then_some(found)
        })
    }

    /// This cluster's live processes that have `marker` as one whole argument, in order of pid.
    pub(crate) fn processes(&self, marker: &str) -> Vec<Pid> {
        let has_marker = |pid: &Pid| proc_file(*pid, "cmdline").split('\0').any(|argument| argument == marker);
        self.all_processes().into_iter().filter(has_marker).collect()
    }

    /// What is mounted in the cluster's folder.
    pub(crate) fn mounts(&self) -> Vec<PathBuf> {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let places = mounts.lines().filter_map(|line| line.split(' ').nth(1)).map(PathBuf::from);
        places.filter(|place| place.starts_with(self.dir.path())).collect()
    }

    /// Agents, supervisors and tasks all have the cluster's folder in their environment or arguments.
    fn all_processes(&self) -> Vec<Pid> {
        let dir = self.dir.path().to_str().unwrap();
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
        // An isolated task has it only as its root.
        let is_rooted = |pid| proc_file(pid, "mountinfo").lines().next().is_some_and(|root| root.contains(dir));
        let has_it = |pid| ["environ", "cmdline"].iter().any(|file| proc_file(pid, file).contains(dir));
        pids.filter(|&pid| has_it(pid) || is_rooted(pid)).collect()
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
                // It may have ended meanwhile.
                let _ = kill_process(pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        for mount in self.mounts() {
            let _ = rustix::mount::unmount(mount, rustix::mount::UnmountFlags::DETACH);
        }
    }
}
