//! A node's disk: what is collected, what is kept, and who is stopped when it fills.

use std::fs;

use rustix::mount::{MountFlags, mount, mount_bind};
use serde_json::{Value, json};

use crate::support::jobs::{alloc_dir, task_events, task_state};
use crate::support::jobspec::shell_job;
use crate::support::{Cluster, NO_ACL, RAW_EXEC_ONLY, client_block, fresh_ip, server_block, until, until_some};

const MIB: usize = 1 << 20;
const QUICK: &str = "gc_interval = \"50ms\"\n";
const SLEEP: &str = "exec sleep 8801";

/// One agent whose allocations have a disk of 200 MiB, with the default thresholds. The cluster unmounts it.
fn on_small_disk(client: &str) -> Cluster {
    let mut cluster = Cluster::new();
    let client = client_block(&[RAW_EXEC_ONLY, "disk_total_mb = 10000\ndisk_free_mb = 10000\n", client].concat());
    let client = client.replace("gc_disk_usage_threshold = 100", "");
    let agent = cluster.prepare("solo", fresh_ip(), &[NO_ACL, &server_block(1, ""), &client].concat());
    let disk = agent.dir.join("data/alloc");
    fs::create_dir_all(&disk).unwrap();
    mount("drover-test", &disk, "tmpfs", MountFlags::empty(), c"size=200m,mode=711").unwrap();
    agent.start();
    cluster.node_id("solo");
    cluster
}

/// A job that is never restarted or rescheduled, with this `ephemeral_disk`.
fn job(name: &str, kind: &str, disk: &Value, script: &str) -> Value {
    let mut job = shell_job(name, kind, 1, script);
    let group = &mut job["Job"]["TaskGroups"][0];
    group["EphemeralDisk"] = disk.clone();
    group["RestartPolicy"] = json!({"Attempts": 0, "Mode": "fail"});
    group["ReschedulePolicy"] = json!({"Attempts": 0, "Unlimited": false});
    // The small disk is a tmpfs, whose files count as the memory of the task that wrote them.
    group["Tasks"][0]["Resources"]["MemoryMB"] = 256.into();
    group["Tasks"][0]["LogConfig"] = json!({"MaxFiles": 1, "MaxFileSizeMB": 1});
    job
}

/// The id of the job's allocation, once it has this status.
#[track_caller]
fn run(cluster: &Cluster, job: &Value, status: &str) -> String {
    cluster.live().put("/v1/jobs", job);
    cluster.await_allocs(job["Job"]["ID"].as_str().unwrap(), status, 1)[0]["ID"].as_str().unwrap().to_owned()
}

fn size(mib: u32) -> Value {
    json!({"SizeMB": mib})
}

fn write(file: &str, mib: u32) -> String {
    format!("head -c {mib}M /dev/urandom > {file}")
}

fn disk(cluster: &Cluster, alloc: &str) -> Value {
    cluster.live().get(&format!("/v1/client/allocation/{alloc}/stats"))["EphemeralDisk"].take()
}

fn count_events(cluster: &Cluster, alloc: &str, text: &str) -> usize {
    task_events(cluster, alloc, "t", "DisplayMessage").iter().filter(|message| message.contains(text)).count()
}

#[test]
fn only_finished_allocations_count_and_failed_ones_are_kept_longest() {
    let cluster = Cluster::single(&[QUICK, "gc_max_allocs = 2"].concat());
    cluster.live().put("/v1/jobs", &shell_job("busy", "service", 3, SLEEP));
    cluster.await_allocs("busy", "running", 3);
    let failed = run(&cluster, &job("failed", "batch", &size(10), "echo the cause; exit 1"), "failed");
    let [older, newer] = ["a", "b"].map(|name| run(&cluster, &job(name, "batch", &size(10), "true"), "complete"));
    until("the older success is collected", || !alloc_dir(&cluster, &older).exists());
    assert!(alloc_dir(&cluster, &newer).exists());
    assert_eq!(cluster.cli(&["alloc", "logs", &failed]).ok(), "the cause\n");
}

#[test]
fn a_sticky_disk_goes_only_by_name_and_holds_up_no_other_collection() {
    let cluster = Cluster::single(&[QUICK, "gc_max_allocs = 1"].concat());
    let script = "echo rows > local/book; rmdir $NOMAD_ALLOC_DIR/data";
    let kept = [("sticky", json!({"Sticky": true})), ("migrating", json!({"Migrate": true}))];
    let kept = kept.map(|(name, disk)| run(&cluster, &job(name, "batch", &disk, script), "complete"));
    let have_data = || kept.each_ref().map(|alloc| alloc_dir(&cluster, alloc).join("t/local/book").exists());
    let collect = |path: &str| cluster.live().request("GET", &format!("/v1/client/{path}"), &[], b"").0 == 200;

    let [older, newer] = ["a", "b"].map(|name| run(&cluster, &job(name, "batch", &size(10), "true"), "complete"));
    until("the older is collected", || !alloc_dir(&cluster, &older).exists());
    assert!(alloc_dir(&cluster, &newer).exists());
    until("the newer is collected on request", || collect("gc") && !alloc_dir(&cluster, &newer).exists());
    assert_eq!(have_data(), [true, true]);
    assert!(collect(&format!("allocation/{}/gc", kept[0])));
    assert_eq!(have_data(), [false, true]);
}

#[test]
fn use_above_the_size_is_shown_and_reported_once_and_stops_nothing() {
    let mut cluster = Cluster::single("");
    let script = format!("ln -s /usr local/link; {}; {SLEEP}", write("local/big", 12));
    let alloc = run(&cluster, &job("j", "service", &size(10), &script), "running");
    let count_warnings =
        |cluster: &Cluster, alloc: &str| count_events(cluster, alloc, "over its `ephemeral_disk.size` of 10 MiB");
    until("it is warned", || count_warnings(&cluster, &alloc) == 1);
    until("all is measured", || {
        disk(&cluster, &alloc)["UsedBytes"].as_u64().is_some_and(|used| used as usize / MIB == 12)
    });
    until("it is shown", || {
        cluster.cli(&["alloc", "status", &alloc]).ok().contains("13 MiB, over its ephemeral_disk size of 10 MiB")
    });

    cluster.agent("solo").restart();
    cluster.leader();
    let later = run(&cluster, &job("later", "service", &size(10), &script), "running");
    until("the new agent has measured", || count_warnings(&cluster, &later) == 1);
    assert_eq!(count_warnings(&cluster, &alloc), 1);
    assert_eq!(task_state(&cluster, &alloc, "t")["State"], "running");
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_disk_that_others_have_filled_costs_no_logs_of_a_failure_and_no_data() {
    let cluster = on_small_disk(QUICK);
    fs::write(cluster.path("solo/data/alloc/other"), vec![0; 165 * MIB]).unwrap();
    let small = run(&cluster, &job("small", "batch", &size(10), "echo the cause; touch local/a; exit 1"), "failed");
    let script = format!("echo another; {}; exit 1", write("local/big", 5));
    let large = run(&cluster, &job("large", "batch", &size(10), &script), "failed");
    let script = format!("echo rows > local/book; {}", write("tmp/big", 5));
    let sticky = run(&cluster, &job("sticky", "batch", &json!({"Sticky": true}), &script), "complete");
    let done = run(&cluster, &job("done", "batch", &size(10), "true"), "complete");

    let exists = |alloc, path| alloc_dir(&cluster, alloc).join(path).exists();
    until("what frees space is removed", || !exists(&done, "") && !exists(&large, "t") && !exists(&sticky, "t/tmp"));
    assert!(exists(&small, "t/local/a") && exists(&sticky, "t/local/book"));
    assert_eq!([&small, &large].map(|alloc| cluster.cli(&["alloc", "logs", alloc]).ok()), ["the cause\n", "another\n"]);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_nearly_full_disk_loses_what_is_finished_and_then_the_allocation_furthest_over() {
    let cluster = on_small_disk("");
    let holder = |name, disk_mib, mib| {
        let script = format!("{}; touch local/written; {SLEEP}", write("local/big", mib));
        let alloc = run(&cluster, &job(name, "service", &size(disk_mib), &script), "running");
        until("it has written", || alloc_dir(&cluster, &alloc).join("t/local/written").exists());
        alloc
    };
    let within = holder("within", 100, 90);
    let slightly_over = holder("slightly-over", 10, 12);
    let finished = run(&cluster, &job("finished", "batch", &size(100), &write("local/big", 50)), "complete");
    // A mount is no part of the allocation, even one of the same disk.
    let volume = alloc_dir(&cluster, &slightly_over).join("t/local/volume");
    fs::create_dir(&volume).unwrap();
    mount_bind(alloc_dir(&cluster, &within).join("t/local"), &volume).unwrap();

    let go = cluster.path("go").display().to_string();
    let script = format!(
        "trap '' INT; echo hog; [ -e {go} ] && {SLEEP}; {}; until [ -e {go} ]; do sleep 0.02; done; {}; {SLEEP}",
        write("local/first", 35),
        write("local/second", 50)
    );
    let mut hog = job("hog", "service", &size(10), &script);
    let group = &mut hog["Job"]["TaskGroups"][0];
    group["ReschedulePolicy"] = json!({"Unlimited": true, "Delay": 5_000_000_000_u64, "DelayFunction": "constant"});
    group["Tasks"][0]["ShutdownDelay"] = 600_000_000_000_u64.into();
    group["Update"] = json!({"MaxParallel": 0});
    let hog = run(&cluster, &hog, "running");
    until("what is finished goes first", || !alloc_dir(&cluster, &finished).join("t").exists());
    assert_eq!(task_state(&cluster, &hog, "t")["State"], "running");

    cluster.write("go", "");
    cluster.await_allocs("hog", "failed", 1);
    let reason = "disk is nearly full, and this allocation is the furthest over its `ephemeral_disk.size`";
    assert_eq!(count_events(&cluster, &hog, reason), 1);
    let why = cluster.cli(&["why", &hog]).text();
    assert!(why.contains("nearly full"), "{why}");
    until("its space is freed", || !alloc_dir(&cluster, &hog).join("t").exists());
    assert_eq!(cluster.cli(&["alloc", "logs", &hog]).ok(), "hog\n");
    cluster.await_allocs("hog", "running", 1);
    assert_eq!(
        [&within, &slightly_over].map(|alloc| task_state(&cluster, alloc, "t")["State"].clone()),
        ["running"; 2]
    );
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_full_disk_stops_no_allocation_that_is_within_its_size() {
    let cluster = on_small_disk("");
    let within = run(
        &cluster,
        &job("within", "service", &size(190), &format!("{}; {SLEEP}", write("local/big", 181))),
        "running",
    );
    until_some("it has written", || {
        disk(&cluster, &within)["UsedBytes"].as_u64().filter(|&used| used as usize >= 181 * MIB)
    });
    run(&cluster, &job("over", "service", &size(10), &format!("{}; {SLEEP}", write("local/big", 11))), "failed");
    assert_eq!(task_state(&cluster, &within, "t")["State"], "running");
    assert_eq!(disk(&cluster, &within)["Exceeded"], false);
}
