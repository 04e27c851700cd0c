//! The `exec` and `java` drivers: what a task can see, do and use.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::support::jobs::{alloc_exec, await_alloc, task_events};
use crate::support::jobspec::{NO_RETRIES, exec_task, job, task};
use crate::support::{Cluster, Output, until};

/// Runs batch work to its end, and returns what its task `t` has printed.
#[track_caller]
fn output(cluster: &Cluster, blocks: &[&str]) -> String {
    cluster.run_job(&job("batch", &[&[NO_RETRIES], blocks].concat()));
    cluster.cli(&["alloc", "logs", &await_alloc(cluster, "complete"), "t"]).ok()
}

/// The cgroups of the allocation's tasks, in all hierarchies.
fn cgroups(alloc: &str) -> Vec<PathBuf> {
    let found = Command::new("find").args(["/sys/fs/cgroup", "-maxdepth", "8", "-name", &format!("{alloc}*")]).output();
    String::from_utf8(found.unwrap().stdout).unwrap().lines().map(PathBuf::from).collect()
}

#[test]
fn a_mistake_in_the_settings_of_a_task_its_network_or_its_volumes_is_caught_with_its_line() {
    let cluster = Cluster::new();
    let mount = |volume: &str, at: &str| format!("volume_mount {{\n volume = {volume:?}\n destination = {at:?}\n}}");
    let volume = "volume \"data\" { source = \"d\" }\n";
    let plain = exec_task("t", "true", "", "");
    let cases = [
        (exec_task("t", "true", "image = \"a\"", ""), "image"),
        (exec_task("t", "true", "cap_add = [\"net_row\"]", ""), "net_raw"),
        (exec_task("t", "true", "pid_mode = \"hots\"", ""), "host"),
        ("task \"t\" {\n driver = \"java\"\n config { args = [] }\n}".into(), "`jar_path` or a `class`"),
        (volume.to_owned() + &exec_task("t", "true", "", &mount("dta", "/d")), "no volume \"dta\""),
        (volume.to_owned() + &exec_task("t", "true", "", &mount("data", "../../d")), "without `..`"),
        (volume.to_owned() + &task("t", "true", &mount("data", "/d")), "can mount nothing"),
        (format!("network {{ hostname = \"h\" }}\n{plain}"), "needs a mode other than host"),
        (format!("network {{\n dns {{ servers = [\"dns.test\"] }}\n}}\n{plain}"), "is an IP address"),
    ];
    for (blocks, expected) in cases {
        cluster.write("j.hcl", &job("batch", &[&blocks]));
        let reported = cluster.cli(&["job", "validate", "j.hcl"]);
        assert!(
            reported.code == 1 && reported.text().contains(expected) && reported.text().contains("j.hcl:"),
            "{reported:#?}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_task_sees_only_itself_and_a_system_that_it_cannot_change() {
    let mut cluster = Cluster::single("");
    let agent = cluster.agent("solo");
    agent.kill();
    agent.env.push(("OF_THE_AGENT".into(), "x".into()));
    agent.start();
    cluster.node_id("solo");
    let script = "echo $$ $(id -un) /proc/[0-9]* ${OF_THE_AGENT-unset} $NOMAD_TASK_DIR; ls / /alloc/data | xargs
        grep -E 'Cap(Eff|Bnd)|NoNew' /proc/self/status | xargs; stat -fc %T /secrets; readlink /proc/self/ns/ipc
        try() { sh -c \"$1\" >/dev/null 2>&1 && echo yes || echo no; }
        for it in 'cat /etc/passwd' 'touch /local/a /tmp/a /secrets/a' 'echo >/dev/null' 'ls @DIR@' 'cat /etc/shadow' \
            'touch /usr/a' 'touch /etc/a' 'mknod /local/z c 1 5 && head -c1 /local/z' 'mount -t tmpfs a /tmp'
        do try \"$it\"; done | xargs";
    let other = exec_task("other", "touch /local/own /alloc/data/shared", "", "lifecycle { hook = \"prestart\" }");
    let printed = output(&cluster, &[&other, &exec_task("t", script, "", "")]);
    let [identity, files, capabilities, secrets, ipc, tries] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    assert_eq!(
        identity.split(' ').filter(|word| !word.starts_with("/proc/")).collect::<Vec<_>>(),
        ["1", "nobody", "unset", "/local"]
    );
    assert_eq!(identity.matches("/proc/").count(), 1, "{identity}");
    assert!(files.ends_with("/alloc/data: shared") && !files.contains("other") && !files.contains("home"), "{files}");
    assert_eq!(capabilities, "CapEff: 00000000a804053b CapBnd: 00000000a804053b NoNewPrivs: 1");
    assert_eq!(secrets, "tmpfs");
    assert_ne!(fs::read_link("/proc/self/ns/ipc").unwrap().to_str(), Some(ipc));
    assert_eq!(tries, "yes yes yes no no no no no no");
}

#[test]
#[ignore = "needs root"]
fn the_agents_data_stays_out_of_sight_even_inside_a_system_directory() {
    let mut cluster = Cluster::single("");
    cluster.write("visible", "");
    let dirs = ["/bin", "/lib", "/lib64", "/usr"].map(|dir| format!("{dir:?} = {dir:?}\n")).concat();
    let settings = format!("client {{\n chroot_env {{\n{dirs}\"@DIR@\" = \"/all\"\n}}\n}}\n");
    cluster.write(
        "solo/agent.hcl",
        &cluster.read("solo/agent.hcl").replacen("client {\n", settings.strip_suffix("}\n").unwrap(), 1),
    );
    cluster.agent("solo").restart();
    cluster.node_id("solo");
    assert_eq!(output(&cluster, &[&exec_task("t", "ls /all/visible; ls -A /all/solo/data", "", "")]), "/all/visible\n");
}

#[test]
#[ignore = "needs root"]
fn capabilities_are_dropped_as_asked_and_added_only_where_the_node_allows() {
    let cluster = Cluster::single("");
    let narrow = "cap_drop = [\"all\"]\ncap_add = [\"kill\"]";
    assert_eq!(
        output(&cluster, &[&exec_task("t", "grep CapBnd /proc/self/status", narrow, "")]),
        "CapBnd:\t0000000000000020\n"
    );
    for (config, reason) in
        [("cap_add = [\"sys_admin\"]", "\"sys_admin\" in allow_caps"), ("pid_mode = \"host\"", "allow_privileged")]
    {
        cluster.run_job(&job("batch", &[&exec_task("t", "true", config, "")]));
        let why = cluster.cli(&["why", "j"]).stdout;
        assert!(why.contains(reason), "{why}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_task_that_would_run_as_root_or_has_no_program_fails_at_once() {
    let cluster = Cluster::single("");
    let never_again = "reschedule {\n attempts = 0\n unlimited = false\n}";
    let missing = exec_task("t", "", "", "").replace("/bin/sh", "no-such-program");
    for (block, reason) in [(exec_task("t", "true", "", "user = \"0\""), "user.denylist"), (missing, "no-such-program")]
    {
        cluster.run_job(&job("batch", &[never_again, &block]));
        let reported = task_events(&cluster, &await_alloc(&cluster, "failed"), "t", "DisplayMessage");
        assert!(reported.len() == 2 && reported[1].contains(reason), "{reported:?}");
        cluster.cli(&["job", "stop", "-purge", "-detach", "j"]).ok();
        cluster.cli(&["system", "gc"]).ok();
        until("it is forgotten", || cluster.allocs("j").is_empty());
    }
}

#[test]
#[ignore = "needs root"]
fn a_task_over_its_memory_is_killed_and_that_is_said() {
    let cluster = Cluster::single("");
    let hog = exec_task("t", "exec dd if=/dev/zero of=/dev/null bs=64M count=1", "", "resources { memory = 32 }");
    cluster.run_job(&job("batch", &[NO_RETRIES, &hog]));
    let reported = task_events(&cluster, &await_alloc(&cluster, "failed"), "t", "DisplayMessage");
    assert!(reported.iter().any(|message| message.contains("memory")), "{reported:?}");
}

#[test]
#[ignore = "needs root"]
fn a_task_outlives_agent_and_supervisor_is_entered_by_exec_and_leaves_nothing_behind() {
    let mut cluster = Cluster::single("");
    let script = "echo kept > /secrets/word; (setsid sleep 8312 &); exec sleep 8311";
    cluster.run_job(&job("service", &[&exec_task("t", script, "work_dir = \"/local\"", "resources { cpu = 2048 }")]));
    let alloc = await_alloc(&cluster, "running");
    until("it is under way", || cluster.processes("8311").len() == 1);
    let read = |file: &str| cgroups(&alloc).iter().find_map(|cgroup| fs::read_to_string(cgroup.join(file)).ok());
    assert!(read("cpu.shares").as_deref() == Some("2048\n") || read("cpu.weight").as_deref() == Some("79\n"));

    let first = cluster.processes("8311");
    cluster.agent("solo").kill();
    kill_process(cluster.processes("keeper")[0], Signal::KILL).unwrap();
    cluster.agent("solo").start();
    until("the node answers", || cluster.cli(&["alloc", "exec", &alloc, "true"]).code == 0);
    assert_eq!(cluster.processes("8311"), first);
    let script = "id -un; pwd; cat /secrets/word /proc/1/comm; cmp /proc/1/cgroup /proc/self/cgroup";
    assert_eq!(alloc_exec(&cluster, &alloc, "t", script), "nobody\n/local\nkept\nsleep\n");
    assert_eq!(cluster.cli(&["alloc", "exec", &alloc, "sh", "-c", "exit 7"]).code, 7);
    let mut caller = cluster.command(&["alloc", "exec", &alloc, "sh", "-c", "sleep 8313; true"]).spawn().unwrap();
    until("the visitor's child runs", || !cluster.processes("8313").is_empty());
    caller.kill().unwrap();
    caller.wait().unwrap();
    until("it goes with its caller", || cluster.processes("8313").is_empty());

    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&cluster, "complete");
    assert_eq!(cluster.processes("8312"), []);
    assert_eq!([cgroups(&alloc), cluster.mounts()].concat(), Vec::<PathBuf>::new());
}

#[test]
#[ignore = "needs root"]
fn a_signal_that_a_task_does_not_handle_ends_it_although_it_is_process_one() {
    let cluster = Cluster::single("");
    cluster.run_job(&job("service", &[&exec_task("t", "exec sleep 8314", "", "")]));
    let alloc = await_alloc(&cluster, "running");
    until("it is under way", || cluster.processes("8314").len() == 1);
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&cluster, "complete");
    let reported = task_events(&cluster, &alloc, "t", "DisplayMessage");
    assert!(reported.contains(&"The task was ended by signal 2".into()), "{reported:?}");
}

#[test]
#[ignore = "needs root"]
fn links_that_a_task_leaves_in_its_directory_lead_its_next_start_nowhere_else() {
    let cluster = Cluster::single("host_volume \"v\" { path = \"/usr/share\" }");
    fs::create_dir(cluster.path("outside")).unwrap();
    let volume = "volume \"v\" {\n source = \"v\"\n read_only = true\n}";
    let mount = "volume_mount {\n volume = \"v\"\n destination = \"/way/in\"\n}";
    let twice = "restart {\n attempts = 1\n delay = \"1ms\"\n}\nreschedule {\n attempts = 0\n unlimited = false\n}";
    cluster.run_job(&job(
        "batch",
        &[twice, volume, &exec_task("t", "mv /way /old && ln -s @DIR@/outside /way; exit 1", "", mount)],
    ));
    let reported = task_events(&cluster, &await_alloc(&cluster, "failed"), "t", "DisplayMessage");
    assert!(reported.iter().any(|message| message.contains("cannot mount /way/in")), "{reported:?}");
    assert_eq!(fs::read_dir(cluster.path("outside")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root"]
fn where_isolation_cannot_be_set_up_the_driver_is_absent_and_why_says_so() {
    let mut cluster = Cluster::single("");
    let agent = cluster.agent("solo");
    agent.kill();
    agent.launcher = ["setpriv", "--bounding-set=-sys_admin"].map(String::from).into();
    until("its keeper has gone", || cluster.processes("keeper").is_empty());
    cluster.agent("solo").start();
    cluster.live().await_json("/v1/nodes", |nodes| nodes[0]["Drivers"]["exec"]["Healthy"] == false);
    cluster.run_job(&job("batch", &[&exec_task("t", "true", "", "")]));
    let why = cluster.cli(&["why", "j"]).stdout;
    assert!(why.contains("tasks cannot be isolated here") && cluster.allocs("j").is_empty(), "{why}");
}

#[test]
#[ignore = "needs root and a JDK"]
fn a_java_class_runs_isolated() {
    let source = "class Hi { public static void main(String[] a) { System.out.println(a[0] + System.getProperty(\"p\") + ProcessHandle.current().pid()); } }";
    let build = Cluster::new();
    build.write("Hi.java", source);
    Output::of(Command::new("javac").arg(build.path("Hi.java"))).ok();
    let cluster = Cluster::single(&format!("host_volume \"classes\" {{ path = {:?} }}", build.path("")));
    let config = "class = \"Hi\"\n class_path = \"/classes\"\n jvm_options = [\"-Dp=b\"]\n args = [\"a\"]";
    let mount = "volume_mount {\n volume = \"c\"\n destination = \"/classes\"\n}";
    let task = format!("task \"t\" {{\n driver = \"java\"\n config {{\n{config}\n}}\n{mount}\n}}");
    assert_eq!(output(&cluster, &["volume \"c\" { source = \"classes\" }", &task]), "ab1\n");
}
