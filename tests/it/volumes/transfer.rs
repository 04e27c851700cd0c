//! A volume's files: moved to another node, exported and imported.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::jobs::{await_alloc, await_why, create_volume};
use crate::support::jobspec::{job, on_node, task};
use crate::support::{Cluster, until};

/// A script that stops only once the test writes the file `go`, which holds a move at that step.
const SLOW_TO_STOP: &str =
    "trap 'until [ -e @DIR@/go ]; do sleep 0.02; done; exit' INT; touch @DIR@/up; while :; do sleep 0.02; done";

/// A service runs on `home` with the volume `data`, which has files. Returns their directory.
fn start_writer(cluster: &mut Cluster) -> PathBuf {
    cluster.add_client("home", "");
    let dir = create_volume(cluster, "data", &on_node("home"));
    fs::create_dir(dir.join("base")).unwrap();
    fs::write(dir.join("base/table"), vec![7; 3 << 20]).unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o750)).unwrap();
    let writer = task("t", SLOW_TO_STOP, "kill_timeout = \"30s\"");
    cluster.run_job(&job("service", &["volume \"v\" { source = \"data\" }", &writer]));
    until("it runs", || cluster.path("up").exists());
    cluster.add_client("other", "");
    dir
}

#[track_caller]
fn assert_intact(dir: &Path) {
    assert_eq!(fs::read(dir.join("base/table")).unwrap(), vec![7; 3 << 20]);
    assert_eq!((dir.metadata().unwrap().mode() & 0o777, fs::read_dir(dir).unwrap().count()), (0o750, 1));
}

fn volume_on(cluster: &Cluster, node: &str) -> Option<Value> {
    let id = cluster.node_id(node);
    cluster.live().get("/v1/volumes").as_array()?.iter().find(|volume| volume["NodeID"] == id).cloned()
}

#[track_caller]
fn await_running_on(cluster: &Cluster, node: &str) {
    let is_there = |alloc: &Value| {
        alloc["NodeName"] == node && alloc["ClientStatus"] == "running" && alloc["DesiredStatus"] == "run"
    };
    until(&format!("it runs on {node}"), || cluster.try_allocs("j").iter().flatten().any(is_there));
}

fn await_stopping(cluster: &Cluster) {
    until("the writer is told to stop", || cluster.allocs("j").iter().all(|alloc| alloc["DesiredStatus"] == "stop"));
}

#[test]
fn a_move_outlasts_its_leader_and_both_agents_and_keeps_the_old_data_until_asked() {
    let mut cluster = Cluster::of_servers(3, "");
    let old = start_writer(&mut cluster);
    cluster.cli(&["volume", "move", "data", "-node", "other", "-detach"]).ok();
    await_stopping(&cluster);
    await_why(&cluster, "being moved to other");
    assert!(cluster.cli(&["volume", "export", "data", "data.tar"]).stderr.contains("is being moved"));
    for name in [cluster.leader(), "home".into(), "other".into()] {
        cluster.agent(&name).restart();
    }
    cluster.write("go", "");

    await_running_on(&cluster, "other");
    assert_intact(Path::new(volume_on(&cluster, "other").unwrap()["HostPath"].as_str().unwrap()));
    assert_intact(&old);
    assert!(cluster.cli(&["volume", "move", "data", "-node", "home"]).stderr.contains("is an old copy"));
    cluster.cli(&["volume", "delete", volume_on(&cluster, "home").unwrap()["ID"].as_str().unwrap()]).ok();
    assert!(!old.exists());
    cluster.cli(&["volume", "move", "data", "-node", "home", "-delete-source"]).ok();
    await_running_on(&cluster, "home");
    assert_intact(Path::new(volume_on(&cluster, "home").unwrap()["HostPath"].as_str().unwrap()));
    assert_eq!(volume_on(&cluster, "other"), None);
}

#[test]
fn a_move_that_is_called_off_or_cannot_work_leaves_all_as_it_was() {
    let mut cluster = Cluster::of_servers(1, "");
    let old = start_writer(&mut cluster);
    cluster.cli(&["volume", "move", "data", "-node", "other", "-detach"]).ok();
    await_stopping(&cluster);
    cluster.cli(&["volume", "move", "data", "-cancel"]).ok();
    cluster.write("go", "");
    await_running_on(&cluster, "home");
    until("the target is removed", || volume_on(&cluster, "other").is_none());

    let writer = await_alloc(&cluster, "running");
    let taken = create_volume(&cluster, "data", &on_node("other"));
    fs::write(taken.join("theirs"), "kept").unwrap();
    let refused = cluster.cli(&["volume", "move", "data", "-node", "other"]);
    assert!(refused.code == 1 && refused.stderr.contains("is not empty"), "{refused:#?}");
    until("the other volume is free again", || volume_on(&cluster, "other").unwrap()["State"] == "ready");
    assert_eq!(
        (await_alloc(&cluster, "running"), fs::read_to_string(taken.join("theirs")).unwrap()),
        (writer, "kept".into())
    );
    assert_intact(&old);
}

#[test]
fn a_drain_says_at_once_what_it_cannot_move_and_moves_it_when_asked() {
    let mut cluster = Cluster::of_servers(1, "");
    start_writer(&mut cluster);
    cluster.write("go", "");
    let warned = cluster.cli(&["node", "drain", "-enable", "-detach", "home"]).text();
    assert!(warned.contains("The data of j.g[0] is in volume \"data\" on home"), "{warned}");
    cluster.cli(&["node", "drain", "-enable", "-move-volumes", "home"]).ok();
    cluster.agent("home").kill();
    await_running_on(&cluster, "other");
    assert_intact(Path::new(volume_on(&cluster, "other").unwrap()["HostPath"].as_str().unwrap()));
}

#[test]
fn a_drain_that_cannot_move_a_volume_is_no_success() {
    let mut cluster = Cluster::of_servers(1, "");
    start_writer(&mut cluster);
    cluster.write("go", "");
    cluster.cli(&["node", "eligibility", "-disable", "other"]).ok();
    let drained = cluster.cli(&["node", "drain", "-enable", "-move-volumes", "-deadline=1s", "home"]);
    assert!(drained.code == 2 && drained.stderr.contains("1 volume has not reached another node"), "{drained:#?}");
}

#[test]
fn a_backup_from_before_a_move_does_not_send_work_back_to_the_old_copy() {
    let mut cluster = Cluster::of_servers(1, "");
    start_writer(&mut cluster);
    cluster.write("go", "");
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    cluster.cli(&["volume", "move", "data", "-node", "other"]).ok();
    await_running_on(&cluster, "other");
    let record = cluster.path("home/data/client/moved-volumes.json");
    until("the old node has recorded the move", || record.exists());
    cluster.cli(&["operator", "snapshot", "restore", "-yes", "backup"]).ok();
    await_running_on(&cluster, "other");
    assert_eq!(
        cluster
            .allocs("j")
            .iter()
            .filter(|alloc| alloc["NodeName"] == "home" && alloc["ClientStatus"] == "running")
            .count(),
        0
    );
}

#[test]
fn an_export_imports_whole_or_not_at_all() {
    let mut cluster = Cluster::of_servers(1, "");
    start_writer(&mut cluster);
    cluster.write("go", "");
    assert!(cluster.cli(&["volume", "export", "data", "data.tar"]).stderr.contains("in use by allocation"));
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&cluster, "complete");
    cluster.cli(&["volume", "export", "data", "data.tar"]).ok();

    let copy = create_volume(&cluster, "copy", &on_node("other"));
    let archive = fs::read(cluster.path("data.tar")).unwrap();
    for (bytes, cause) in
        [(&archive[..archive.len() - 1024], "cut short"), (&vec![0x1f; 8 << 20][..], "not a tar archive")]
    {
        fs::write(cluster.path("bad.tar"), bytes).unwrap();
        let refused = cluster.cli(&["volume", "import", "copy", "bad.tar"]);
        assert!(refused.code == 1 && refused.stderr.contains(cause), "{refused:#?}");
        assert_eq!(fs::read_dir(&copy).unwrap().count(), 0);
    }
    // A client's agent relays the upload to the leader.
    let address = cluster.agent("other").url();
    cluster.cli(&["volume", "import", "-address", &address, "copy", "data.tar"]).ok();
    assert_intact(&copy);
    assert!(cluster.cli(&["volume", "import", "copy", "data.tar"]).stderr.contains("is not empty"));
}
