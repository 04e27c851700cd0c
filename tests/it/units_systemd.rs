//! Unit files under real systemds, each in namespaces of its own with one agent.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::harness::{Agent, Cluster, DROVER, until};
use crate::units::sleeper;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/own_systemd.sh");
const ENTER: &str =
    "echo 0 > \"$0/cgroup.procs\" && exec unshare --mount --pid --cgroup --mount-proc --kill-child \"$@\"";

/// Dropping it ends the systemd, its units and the agent.
pub(crate) struct Machine {
    process: Child,
    cgroup: PathBuf,
}

impl Machine {
    fn join(cluster: &mut Cluster, name: &str, metadata: &str) -> Self {
        let token = cluster.live().put("/v1/acl/identity/client-introduction-token", &json!({}))["JWT"].clone();
        let agent = cluster.prepare_client(name, &format!("meta = {metadata:?}"));
        agent.env.push(("DROVER_CLIENT_INTRO_TOKEN".into(), token.as_str().unwrap().into()));
        let machine = Self::start(agent, &[DROVER, "agent", "-config=agent.hcl"]);
        cluster.node_id(name);
        machine
    }

    /// Runs `program` beside a new systemd, in the agent's folder and with its environment.
    pub(crate) fn start(agent: &Agent, program: &[&str]) -> Self {
        let cgroup = own_cgroup().join(format!("drover-test-{}", agent.ip));
        fs::create_dir(&cgroup).unwrap();
        let log = fs::File::create(agent.dir.join("agent.log")).unwrap();
        let usual = agent.on_its_machine();
        let mut command = Command::new("sh");
        command.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs(agent.env.iter().cloned()).current_dir(&agent.dir);
        command.args(["-c", ENTER]).arg(&cgroup).arg(SCRIPT).args(program);
        Self { process: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(), cgroup }
    }
}

impl Drop for Machine {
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

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn instances_and_global_units_run_on_the_machines_that_their_metadata_names() {
    let mut cluster = Cluster::of_servers(1, "");
    let machines =
        [("es-0", "rank=pet"), ("es-1", "rank=pet"), ("es-2", "rank=cattle,role=api"), ("es-3", "rank=cattle,role=db")];
    let _machines =
        machines.map(|(name, more)| Machine::join(&mut cluster, name, &format!("kind=search,instance={name},{more}")));
    let needs = "[Unit]\nAfter=dbus.service\nRequires=dbus.service\n";
    cluster.write(
        "echo@.service",
        &(needs.to_owned() + &sleeper("8201", r#"MachineMetadata="kind=search" "instance=%i""#)),
    );
    cluster.fleet("start echo@es-1 echo@es-2").ok();
    assert_eq!([cluster.homes("echo@es-1.service"), cluster.homes("echo@es-2.service")], [["es-1"], ["es-2"]]);
    assert_eq!((cluster.fleet("start echo@random").code, cluster.processes("8201").len()), (2, 2));

    cluster.write("api.service", &sleeper("8202", "Global=true\nMachineMetadata=role=api\nMachineMetadata=rank=pet"));
    let anded = cluster.fleet("start api");
    assert!(anded.code == 2 && anded.stdout.contains("`MachineMetadata=role=api OR rank=pet`"), "{anded:?}");
    cluster.write("api.service", &sleeper("8202", "Global=true\nMachineMetadata=role=api OR rank=pet"));
    cluster.fleet("start --replace api").ok();
    assert_eq!(
        (cluster.homes("api.service"), cluster.processes("8202").len()),
        (["es-0", "es-1", "es-2"].map(String::from).into(), 3)
    );
    cluster.fleet("destroy api echo@es-1 echo@es-2").ok();
    assert!(cluster.processes("8201").is_empty() && cluster.processes("8202").is_empty());
}

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn a_sidekick_and_a_timer_work_in_any_order_and_outlive_the_agent() {
    let mut cluster = Cluster::of_servers(1, "");
    let _machine = Machine::join(&mut cluster, "oak", "disk=ssd");
    cluster.write("web.service", "[Service]\nExecStart=/bin/sh -c 'echo serving; sleep 8203; exit 7'\n");
    let bound = "[Unit]\nBindsTo=web.service\nAfter=web.service\n";
    cluster.write("side.service", &(bound.to_owned() + &sleeper("8204", "MachineOf=web.service")));
    cluster.write("tick.timer", "[Timer]\nOnActiveSec=10ms\nAccuracySec=1ms\n");
    cluster.write(
        "tick.service",
        "[Service]\nType=oneshot\nExecStart=/bin/touch @DIR@/ticked\n[X-Fleet]\nMachineOf=tick.timer\n",
    );
    cluster.fleet("start side web").ok();
    cluster.fleet("start --no-block tick.timer").ok();
    until("the timer lacks its service", || cluster.unit_state("tick.timer") == "inactive/dead");
    cluster.fleet("load tick").ok();
    until("the timer fires", || cluster.path("ticked").exists());
    until("the journal has it", || cluster.fleet("journal --output=cat web").ok().contains("serving\n"));
    assert!(cluster.cli(&["alloc", "logs", "-job", "web.service"]).ok().contains("serving\n"));

    // The shell that keeps the agent running has these arguments too, but not as its first.
    let (sidekick, command_line) = (cluster.processes("8204"), format!("{DROVER}\0agent\0-config=agent.hcl\0"));
    for pid in cluster.processes("agent") {
        let of = |file| format!("/proc/{}/{file}", pid.as_raw_pid());
        if fs::read_to_string(of("cmdline")).unwrap() == command_line
            && fs::read_link(of("cwd")).unwrap().ends_with("oak")
        {
            kill_process(pid, Signal::KILL).unwrap();
        }
    }
    until("the next agent adopts them", || cluster.agent("oak").log().contains("adopted"));
    assert_eq!((sidekick.len(), cluster.processes("8204")), (1, sidekick));
    kill_process(cluster.processes("8203")[0], Signal::KILL).unwrap();
    until("the sidekick falls with it", || {
        [cluster.unit_state("web.service"), cluster.unit_state("side.service")] == ["failed/failed", "inactive/dead"]
    });
    assert!(cluster.cli(&["why", "web.service"]).stdout.contains("exit-code (status 7)"));

    cluster.fleet("destroy web").ok();
    cluster.fleet("start web").ok();
    cluster.write("dbus.service", &sleeper("8205", ""));
    let foreign = cluster.fleet("start dbus");
    assert!(foreign.code == 1 && foreign.stdout.contains("of its own"), "{foreign:?}");
    cluster.fleet("destroy dbus").ok();
    cluster.fleet("restart web").ok();
}

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn a_stop_that_leaves_the_unit_running_fails_and_a_destroy_leaves_nothing() {
    let mut cluster = Cluster::of_servers(1, "");
    let _machine = Machine::join(&mut cluster, "oak", "disk=ssd");
    cluster.write("firm.service", &format!("[Unit]\nRefuseManualStop=yes\n{}", sleeper("8206", "")));
    cluster.fleet("start firm").ok();
    let refused = cluster.fleet("stop firm");
    assert!(refused.code == 1 && refused.stdout.contains("refused"), "{refused:?}");
    cluster.fleet("destroy firm").ok();
    assert!(cluster.processes("8206").is_empty());

    cluster.write("base.service", &sleeper("8207", ""));
    cluster.write("top.service", &format!("[Unit]\nWants=base.service\n{}", sleeper("8208", "")));
    cluster.fleet("load base").ok();
    cluster.fleet("start top").ok();
    until("it is pulled in", || cluster.unit_state("base.service") == "active/running");
    assert_eq!(cluster.fleet("stop base").code, 1);
    cluster.fleet("unload base").ok();
    assert!(cluster.processes("8207").is_empty());
}
