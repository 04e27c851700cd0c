//! Host volumes, and disks that follow an allocation.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::jobs::{await_alloc, await_why, create_volume};
use crate::support::jobspec::{NO_RETRIES, exec_task, job, on_node, renamed, task};
use crate::support::{Cluster, Output, drover, until, until_some};

const IDLE: &str = "exec sleep 8321";

/// Submits a new version of the job, and returns the allocation that replaces `old`.
fn replace(cluster: &Cluster, old: &str, blocks: &[&str]) -> String {
    cluster.run_job(&job("service", blocks));
    until_some("another runs", || Some(await_alloc(cluster, "running")).filter(|new| new != old))
}

#[test]
fn work_waits_for_its_volume_which_outlives_its_agent_and_is_deleted_only_when_unused() {
    let mut cluster = Cluster::single("");
    cluster.run_job(&job("service", &["volume \"v\" { source = \"data\" }", &task("t", IDLE, "")]));
    await_why(&cluster, "writable host volume \"data\"");
    let dir = create_volume(&cluster, "data", "parameters = { mode = \"0750\" }");
    assert_eq!(dir.metadata().unwrap().mode() & 0o777, 0o750);
    let alloc = await_alloc(&cluster, "running");
    assert!(cluster.cli(&["volume", "status", "data"]).ok().contains(&alloc[..8]));
    assert!(cluster.cli(&["volume", "create", "volume.hcl"]).ok().contains("is there already"));
    assert_eq!(cluster.live().get("/v1/volumes").as_array().unwrap().len(), 1);
    assert!(cluster.cli(&["volume", "delete", "data"]).stderr.contains("in use"));

    cluster.agent("solo").restart();
    until("the job is stopped", || cluster.cli(&["job", "stop", "-detach", "j"]).code == 0);
    await_alloc(&cluster, "complete");
    cluster.cli(&["volume", "delete", "-type=host", "data"]).ok();
    assert!(!dir.exists());
    assert_eq!(cluster.live().get("/v1/volumes"), json!([]));
}

#[test]
fn each_allocation_goes_to_its_own_volume_and_one_writer_keeps_out_the_next() {
    let mut cluster = Cluster::single("");
    let solo = cluster.node_id("solo");
    let other = cluster.add_client("other", "");
    create_volume(&cluster, "part[0]", &on_node("other"));
    create_volume(&cluster, "part[2]", &format!("node_id = {solo:?}"));
    cluster.run_job(&job(
        "service",
        &["count = 3", "volume \"v\" {\n source = \"part\"\n per_alloc = true\n}", &task("t", IDLE, "")],
    ));
    let mut placed: Vec<_> =
        cluster.await_allocs("j", "running", 2).iter().map(|alloc| json!([alloc["Name"], alloc["NodeID"]])).collect();
    placed.sort_by_key(ToString::to_string);
    assert_eq!(placed, [json!(["j.g[0]", other]), json!(["j.g[2]", solo])]);
    await_why(&cluster, "host volume \"part[1]\"");

    let mode = "access_mode = \"single-node-single-writer\"";
    create_volume(&cluster, "sole", &format!("capability {{ {mode} }}"));
    let writer = job("service", &[&format!("volume \"v\" {{\n source = \"sole\"\n {mode}\n}}"), &task("t", IDLE, "")]);
    cluster.run_job(&renamed(&writer, "first"));
    cluster.await_allocs("first", "running", 1);
    cluster.run_job(&renamed(&writer, "second"));
    assert!(cluster.cli(&["why", "second"]).stdout.contains("no other writer of volume \"sole\""));
    cluster.cli(&["job", "stop", "-detach", "first"]).ok();
    cluster.await_allocs("second", "running", 1);
}

#[test]
fn an_allocation_stays_with_its_sticky_volume() {
    let mut cluster = Cluster::single("");
    cluster.add_client("other", "");
    for node in ["solo", "other"] {
        create_volume(&cluster, "data", &on_node(node));
    }
    let blocks = ["volume \"v\" {\n source = \"data\"\n sticky = true\n}", &task("t", IDLE, "")];
    cluster.run_job(&job("service", &blocks));
    let first = &cluster.await_allocs("j", "running", 1)[0];
    let node = first["NodeID"].as_str().unwrap();
    cluster.cli(&["node", "eligibility", "-disable", node]).ok();
    cluster.cli(&["alloc", "stop", "-detach", first["ID"].as_str().unwrap()]).ok();
    await_why(&cluster, "its own volume \"data\"");
    cluster.cli(&["node", "eligibility", "-enable", node]).ok();
    until("it runs again", || cluster.allocs("j").len() == 2);
    assert!(cluster.allocs("j").iter().all(|alloc| alloc["NodeID"] == node));
}

#[test]
#[ignore = "needs root"]
fn a_volume_is_mounted_writable_only_if_node_group_and_task_all_say_so() {
    let shelf = Cluster::new();
    shelf.write("note", "kept\n");
    let path = shelf.path("");
    let cluster = Cluster::single(&format!("host_volume \"shelf\" {{\n path = {path:?}\n read_only = true\n}}"));
    let made = create_volume(&cluster, "made", "");
    let mount = |volume: &str, at: &str, read_only: bool| {
        format!("volume_mount {{\n volume = {volume:?}\n destination = {at:?}\n read_only = {read_only}\n}}\n")
    };
    let mounts =
        [mount("made", "data", false), mount("made", "/again", true), mount("shelf", "/etc/app/shelf", false)].concat();
    let script = "cp /etc/app/shelf/note /data; cat /again/note; for it in /again /etc/app/shelf; do touch $it/a || echo no; done";
    let volumes = |read_only| {
        format!(
            "volume \"made\" {{ source = \"made\" }}\nvolume \"shelf\" {{\n source = \"shelf\"\n read_only = {read_only}\n}}"
        )
    };
    cluster.run_job(&job("batch", &[NO_RETRIES, &volumes(false), &exec_task("t", script, "", &mounts)]));
    await_why(&cluster, "that volume read-only");
    cluster.run_job(&job("batch", &[NO_RETRIES, &volumes(true), &exec_task("t", script, "", &mounts)]));
    assert_eq!(cluster.cli(&["alloc", "logs", &await_alloc(&cluster, "complete")]).ok(), "kept\nno\nno\n");
    assert_eq!(fs::read_to_string(made.join("note")).unwrap(), "kept\n");
}

/// A task that adds `word` to a file in each of the directories that last, and prints them.
fn appending_task(word: &str) -> String {
    let files = "local/history $NOMAD_ALLOC_DIR/data/history";
    task("t", &format!("echo {word} | tee -a {files} >/dev/null; cat {files} | xargs; {IDLE}"), "")
}

#[track_caller]
fn history(cluster: &Cluster, alloc: &str) -> String {
    until_some("it has written", || {
        Some(cluster.cli(&["alloc", "logs", alloc]).stdout).filter(|text| text.ends_with('\n'))
    })
}

#[test]
fn a_disk_passes_to_the_next_allocation_on_its_node_and_to_another_only_if_it_is_to_migrate() {
    let mut cluster = Cluster::single("");
    cluster.add_client("other", "");
    let sticky = "ephemeral_disk { sticky = true }";
    let migrate = "ephemeral_disk { migrate = true }";
    let quick = "update { max_parallel = 0 }";
    let mut alloc = String::new();
    let steps =
        [(sticky, "solo", "a", "a a\n"), (sticky, "solo", "b", "a b a b\n"), (migrate, "other", "c", "a b c a b c\n")];
    for (disk, node, word, expected) in steps {
        alloc = replace(&cluster, &alloc, &[disk, quick, &on_node(node), &appending_task(word)]);
        assert_eq!(history(&cluster, &alloc), expected);
    }
    cluster.run_job(&job("service", &[sticky, quick, &on_node("solo"), &appending_task("d")]));
    await_why(&cluster, "The sticky disk of j.g[0] is on other");
    assert_eq!(await_alloc(&cluster, "running"), alloc);
    let claim = cluster.cli(&["volume", "claim", "list", "-job=j", "-t", "{{ (index . 0).ID }}"]).ok();
    cluster.cli(&["volume", "claim", "delete", claim.trim()]).ok();
    let fresh = until_some("another runs", || Some(await_alloc(&cluster, "running")).filter(|new| *new != alloc));
    assert_eq!(history(&cluster, &fresh), "d d\n");
}

#[test]
fn a_sticky_disk_outlasts_the_restore_of_an_older_backup_and_a_new_name_for_its_task() {
    let cluster = Cluster::single("");
    let sticky = "ephemeral_disk { sticky = true }";
    let quick = "update { max_parallel = 0 }";
    let first = replace(&cluster, "", &[sticky, quick, &appending_task("a")]);
    assert_eq!(history(&cluster, &first), "a a\n");
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    let second = replace(&cluster, &first, &[sticky, quick, &appending_task("b").replace("task \"t\"", "task \"u\"")]);
    assert_eq!(history(&cluster, &second), "a b a b\n");
    cluster.cli(&["operator", "snapshot", "restore", "-yes", "backup"]).ok();
    let third = until_some("another runs", || {
        Some(await_alloc(&cluster, "running")).filter(|new| ![&first, &second].contains(&new))
    });
    assert_eq!(history(&cluster, &third), "a b a a b a\n");
}

#[test]
fn renamed_groups_keep_their_own_disks_or_the_edit_is_refused() {
    let cluster = Cluster::single("");
    let submit = |groups: &[(&str, &str)]| {
        let group = |&(name, word): &(&str, &str)| {
            let task = appending_task(word)
                .replace("task \"t\"", if word == "cache" { "task \"redis\"" } else { "task \"t\"" });
            let update = "update { min_healthy_time = \"1ms\" }";
            format!("group \"{name}\" {{\nephemeral_disk {{ sticky = true }}\n{update}\n{task}\n}}\n")
        };
        cluster.write("j.hcl", &format!("job \"j\" {{\n{}}}", groups.iter().map(group).collect::<String>()));
        cluster.cli(&["job", "run", "j.hcl"])
    };
    let history_of = |group: &str| {
        let is_running = |alloc: &serde_json::Value| alloc["TaskGroup"] == group && alloc["ClientStatus"] == "running";
        let alloc = until_some("it runs", || cluster.allocs("j").into_iter().find(is_running));
        history(&cluster, alloc["ID"].as_str().unwrap())
    };
    submit(&[("orders", "o"), ("users", "u")]).ok();
    assert_eq!([history_of("orders"), history_of("users")], ["o o\n", "u u\n"]);
    let unclear = submit(&[("a", "x"), ("b", "y")]);
    assert!(unclear.code == 1 && unclear.stderr.contains("which group takes over"), "{unclear:#?}");
    submit(&[("a", "u"), ("b", "o")]).ok();
    assert_eq!([history_of("a"), history_of("b")], ["u u u u\n", "o o o o\n"]);
    submit(&[("a", "u"), ("c", "cache")]).ok();
    assert_eq!(history_of("c"), "cache cache\n");
    await_why(&cluster, "j.b[0] does not run. Its sticky disk stays on solo");
    submit(&[("a", "u"), ("b", "o")]).ok();
    assert_eq!(history_of("b"), "o o o o o o\n");
}

#[test]
fn a_drain_is_no_success_while_a_migrating_disk_is_only_on_its_node() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("home", "");
    cluster.run_job(&job("service", &["ephemeral_disk { migrate = true }", &appending_task("a")]));
    let first = await_alloc(&cluster, "running");
    assert_eq!(history(&cluster, &first), "a a\n");
    let forced = cluster.cli(&["node", "drain", "-enable", "-force", "home"]);
    assert!(forced.code == 2 && forced.stderr.contains("1 migrating disk has not reached another node"), "{forced:#?}");
    cluster.add_client("other", "");
    cluster.cli(&["node", "drain", "-enable", "home"]).ok();
    cluster.agent("home").kill();
    assert_eq!(history(&cluster, &await_alloc(&cluster, "running")), "a a a a\n");
}

#[test]
fn a_canary_beside_a_volumes_one_writer_or_with_a_sticky_disk_is_refused() {
    let cluster = Cluster::new();
    let verdict = |blocks: &[&str]| {
        cluster.write("j.hcl", &job("service", &[blocks, &["update { canary = 1 }", &task("t", IDLE, "")]].concat()));
        Output::of(drover(&cluster.path("")).args(["job", "validate", "j.hcl"])).text()
    };
    let volume = |more: &str| format!("volume \"v\" {{\n source = \"data\"\n {more}\n}}");
    assert!(verdict(&[&volume("")]).contains("`canary` would run a second writer of volume \"v\""));
    assert!(verdict(&["count = 2", &volume("per_alloc = true")]).contains("a second writer"));
    assert!(verdict(&["ephemeral_disk { sticky = true }"]).contains("it would start empty"));
    for allowed in ["read_only = true", "access_mode = \"single-node-multi-writer\""] {
        assert!(!verdict(&[&volume(allowed)]).contains("canary"));
    }
}

#[test]
fn a_directory_is_registered_once_keeps_its_namespace_from_deletion_and_outlives_its_volume() {
    let cluster = Cluster::single("");
    fs::create_dir(cluster.path("rows")).unwrap();
    cluster.write("rows/table", "kept");
    cluster.cli(&["namespace", "apply", "shop"]).ok();
    let register = |name: &str, path: &str| {
        let node = cluster.node_id("solo");
        let place = format!("node_id = {node:?}\nhost_path = {:?}", cluster.path(path));
        cluster.write("v.hcl", &format!("type = \"host\"\nname = {name:?}\nnamespace = \"shop\"\n{place}"));
        cluster.cli(&["volume", "register", "v.hcl"])
    };
    register("rows", "rows").ok();
    assert!(register("rows", "rows").ok().contains("is there already"));
    assert!(register("again", "rows").stderr.contains("overlaps"));
    assert!(register("all", "").stderr.contains("overlaps"));
    assert!(cluster.cli(&["namespace", "delete", "shop"]).stderr.contains("has the volume \"rows\""));
    cluster.cli(&["volume", "delete", "-namespace=shop", "rows"]).ok();
    assert_eq!(cluster.read("rows/table"), "kept");
    cluster.cli(&["namespace", "delete", "shop"]).ok();
}

#[test]
fn work_with_data_keeps_running_on_a_node_that_stops_matching() {
    let mut cluster = Cluster::single("");
    cluster.add_client("other", "");
    let solo = cluster.node_id("solo");
    let rule = "constraint {\n attribute = \"${meta.retired}\"\n operator = \"is_not_set\"\n}";
    let prefers = "affinity {\n attribute = \"${node.unique.name}\"\n value = \"solo\"\n}";
    cluster.run_job(&job("service", &["ephemeral_disk { migrate = true }", rule, prefers, &task("t", IDLE, "")]));
    let alloc = await_alloc(&cluster, "running");
    cluster.cli(&["node", "meta", "apply", "-node-id", &solo, "retired=yes"]).ok();
    await_why(&cluster, "meta.retired = \"yes\"");
    let allocs: Vec<_> = cluster.allocs("j").iter().map(|alloc| json!([alloc["ID"], alloc["DesiredStatus"]])).collect();
    assert_eq!(allocs, [json!([alloc, "run"])]);
}
