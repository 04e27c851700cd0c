//! Unit files under real systemds, each in namespaces of its own with one agent.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Signal, kill_process};

use crate::support::jobspec::sleep_unit;
use crate::support::systemd::Systemd;
use crate::support::{Cluster, DROVER, until};

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn instances_and_global_units_run_on_the_machines_that_their_metadata_names() {
    let mut cluster = Cluster::of_servers(1, "");
    let machines =
        [("es-0", "rank=pet"), ("es-1", "rank=pet"), ("es-2", "rank=cattle,role=api"), ("es-3", "rank=cattle,role=db")];
    let _machines =
        machines.map(|(name, more)| Systemd::join(&mut cluster, name, &format!("kind=search,instance={name},{more}")));
    let needs = "[Unit]\nAfter=dbus.service\nRequires=dbus.service\n";
    cluster.write(
        "echo@.service",
        &(needs.to_owned() + &sleep_unit("8201", r#"MachineMetadata="kind=search" "instance=%i""#)),
    );
    cluster.fleet("start echo@es-1 echo@es-2").ok();
    assert_eq!(
        [cluster.running_on("echo@es-1.service"), cluster.running_on("echo@es-2.service")],
        [["es-1"], ["es-2"]]
    );
    assert_eq!((cluster.fleet("start echo@random").code, cluster.processes("8201").len()), (2, 2));

    cluster
        .write("api.service", &sleep_unit("8202", "Global=true\nMachineMetadata=role=api\nMachineMetadata=rank=pet"));
    let anded = cluster.fleet("start api");
    assert!(anded.code == 2 && anded.stdout.contains("`MachineMetadata=role=api OR rank=pet`"), "{anded:?}");
    cluster.write("api.service", &sleep_unit("8202", "Global=true\nMachineMetadata=role=api OR rank=pet"));
    cluster.fleet("start --replace api").ok();
    assert_eq!(
        (cluster.running_on("api.service"), cluster.processes("8202").len()),
        (["es-0", "es-1", "es-2"].map(String::from).into(), 3)
    );
    cluster.fleet("destroy api echo@es-1 echo@es-2").ok();
    assert!(cluster.processes("8201").is_empty() && cluster.processes("8202").is_empty());
}

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn a_sidekick_and_a_timer_work_in_any_order_and_outlive_the_agent() {
    let mut cluster = Cluster::of_servers(1, "");
    let _machine = Systemd::join(&mut cluster, "oak", "disk=ssd");
    cluster.write("web.service", "[Service]\nExecStart=/bin/sh -c 'echo serving; sleep 8203; exit 7'\n");
    let bound = "[Unit]\nBindsTo=web.service\nAfter=web.service\n";
    cluster.write("side.service", &(bound.to_owned() + &sleep_unit("8204", "MachineOf=web.service")));
    cluster.write("tick.timer", "[Timer]\nOnActiveSec=10ms\nAccuracySec=1ms\n");
    cluster.write(
        "tick.service",
        "[Service]\nType=oneshot\nExecStart=/bin/touch @DIR@/ticked\n[X-Fleet]\nMachineOf=tick.timer\n",
    );
    cluster.fleet("start side web").ok();
    cluster.fleet("start --no-block tick.timer").ok();
    cluster.await_unit_state("tick.timer", "inactive/dead");
    cluster.fleet("load tick").ok();
    until("the timer fires", || cluster.path("ticked").exists());
    until("the journal has it", || cluster.fleet("journal --output=cat web").ok().contains("serving\n"));
    assert!(cluster.cli(&["alloc", "logs", "-job", "web.service"]).ok().contains("serving\n"));

    // The shell that keeps the agent running has these arguments too, but not as its first.
    let sidekick = cluster.processes("8204");
    let command_line = format!("{DROVER}\0agent\0-config=agent.hcl\0");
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
    cluster.await_unit_state("web.service", "failed/failed");
    cluster.await_unit_state("side.service", "inactive/dead");
    assert!(cluster.cli(&["why", "web.service"]).stdout.contains("exit-code (status 7)"));

    cluster.fleet("destroy web").ok();
    cluster.fleet("start web").ok();
    cluster.write("dbus.service", &sleep_unit("8205", ""));
    let foreign = cluster.fleet("start dbus");
    assert!(foreign.code == 1 && foreign.stdout.contains("of its own"), "{foreign:?}");
    cluster.fleet("destroy dbus").ok();
    cluster.fleet("restart web").ok();
}

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn a_stop_that_leaves_the_unit_running_fails_and_a_destroy_leaves_nothing() {
    let mut cluster = Cluster::of_servers(1, "");
    let _machine = Systemd::join(&mut cluster, "oak", "disk=ssd");
    cluster.write("firm.service", &format!("[Unit]\nRefuseManualStop=yes\n{}", sleep_unit("8206", "")));
    cluster.fleet("start firm").ok();
    let refused = cluster.fleet("stop firm");
    assert!(refused.code == 1 && refused.stdout.contains("refused"), "{refused:?}");
    cluster.fleet("destroy firm").ok();
    assert!(cluster.processes("8206").is_empty());

    cluster.write("base.service", &sleep_unit("8207", ""));
    cluster.write("top.service", &format!("[Unit]\nWants=base.service\n{}", sleep_unit("8208", "")));
    cluster.fleet("load base").ok();
    cluster.fleet("start top").ok();
    cluster.await_unit_state("base.service", "active/running");
    assert_eq!(cluster.fleet("stop base").code, 1);
    cluster.fleet("unload base").ok();
    assert!(cluster.processes("8207").is_empty());
}

#[test]
#[ignore = "needs root, systemd and dbus-daemon"]
fn more_units_than_the_bus_takes_calls_are_unloaded_with_few_reloads() {
    const UNITS: usize = 150;
    let mut cluster = Cluster::of_servers(1, "");
    let _machine = Systemd::join(&mut cluster, "oak", "disk=ssd");
    cluster.write("many@.service", &sleep_unit("8209", ""));
    let names: String = (0..UNITS).map(|number| format!(" many@{number}")).collect();
    cluster.fleet(&format!("start{names}")).ok();
    let running = cluster.processes("8209");
    assert_eq!(running.len(), UNITS);
    let file = format!("/proc/{}/root/run/user/0/systemd/user/many@0.service", running[0].as_raw_pid());
    assert_eq!(fs::metadata(file).unwrap().mode() & 0o777, 0o644);

    let before = cluster.read("oak/reloads").len();
    let node = cluster.node_id("oak");
    cluster.cli(&["node", "drain", "-enable", "-force", "-yes", "-detach", &node]).ok();
    let has_ended = |alloc: &serde_json::Value| alloc["ClientStatus"] == "complete";
    cluster.live().await_json("/v1/allocations", |all| all.as_array().unwrap().iter().all(has_ended));
    assert!(cluster.processes("8209").is_empty());
    let reloads = cluster.read("oak/reloads").len() - before;
    assert!((1..UNITS / 3).contains(&reloads), "{reloads} reloads");
}
