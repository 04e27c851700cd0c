//! Containers, on the machine's own Docker.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;

use crate::support::docker::{AWAIT_GO, DockerNode, DockerProxy, docker, docker_task, has_image};
use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{self, IDLE, NO_RETRIES, job, task};
use crate::support::{Output, until, until_some};

const PRESTART: &str = "lifecycle { hook = \"prestart\" }";

fn messages(node: &DockerNode, alloc: &str) -> String {
    task_events(&node.cluster, alloc, "t", "DisplayMessage").join("\n")
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_container_gets_its_variables_directories_and_settings_and_is_removed() {
    let node = DockerNode::new("");
    let script = "word=shell; echo \"${word} $PATH $NOMAD_TASK_DIR $(id -u) $(hostname) $(ulimit -n) $HOME\"; \
                  echo kept > /data/file && touch /alloc/a /secrets/b /scratch/c; touch /d; \
                  grep CapBnd /proc/self/status; grep nameserver /etc/resolv.conf; head -c 40000 /dev/zero | tr '\\0' x";
    let config = r#"hostname = "h-${NOMAD_ALLOC_INDEX}"
        volumes = ["local:/data"]
        readonly_rootfs = true
        cap_drop = ["all"]
        cap_add = ["kill"]
        dns_servers = ["127.0.0.9"]
        ulimit { nofile = "300:400" }
        mount {
          type = "tmpfs"
          target = "/scratch"
        }"#;
    let inner = "user = \"1234\"\n env { PATH = \"/opt:${PATH}\" }";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(script, config, inner)]));
    let alloc = await_alloc(&node.cluster, "complete");
    let lines = "shell /opt:/bin /local 1234 h-0 300 /\nCapBnd:\t0000000000000020\nnameserver 127.0.0.9\n";
    assert_eq!(node.logs(&alloc), lines.to_owned() + &"x".repeat(40_000));
    assert_eq!(node.cluster.cli(&["alloc", "logs", "-stderr", &alloc]).ok(), "touch: /d: Read-only file system\n");
    assert_eq!(node.cluster.cli(&["alloc", "fs", &alloc, "t/local/file"]).ok(), "kept\n");
    assert_eq!(node.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_service_is_reached_entered_measured_signalled_and_stopped_as_its_image_asks() {
    let node = DockerNode::new("");
    let image = format!("{}-usr1", node.image);
    let template = docker(&["create", "--stop-signal=SIGUSR1", &node.image, "sh"]).ok();
    docker(&["commit", template.trim(), &image]).ok();
    docker(&["rm", template.trim()]).ok();
    let script = format!(
        "trap 'echo hup' HUP; trap 'echo bye; exit' USR1; echo hello > /local/index.html; \
         httpd -p $NOMAD_PORT_web -h /local; echo up; {IDLE}"
    );
    let task = docker_task("t", &image, &script, "ports = [\"web\"]\n tty = true", "kill_timeout = \"30s\"");
    node.cluster.run_job(&job("service", &["network {\n port \"web\" { to = 80 }\n}", &task]));
    let alloc = await_alloc(&node.cluster, "running");
    until("it is up", || node.logs(&alloc) == "up\r\n");

    let port = &node.cluster.live().get(&format!("/v1/allocation/{alloc}"))["AllocatedResources"]["Shared"]["Ports"][0];
    let mut stream = TcpStream::connect(format!("127.0.0.1:{}", port["Value"])).unwrap();
    let mut page = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.ends_with("hello\n"), "{page}");

    let mut exec =
        node.cluster.command(&["alloc", "exec", &alloc, "sh", "-c", "cat; echo $NOMAD_PORT_web >&2; exit 3"]);
    node.cluster.write("input", "typed");
    let result = Output::of(exec.stdin(std::fs::File::open(node.cluster.path("input")).unwrap()));
    assert_eq!((result.code, &*result.stdout, &*result.stderr), (3, "typed", "80\n"));

    let mut caller =
        node.cluster.command(&["alloc", "exec", &alloc, "sleep", "8401"]).stdout(Stdio::null()).spawn().unwrap();
    let is_sleeping = || docker(&["top", &format!("t-{alloc}")]).ok().contains("sleep 8401");
    until("the command runs", is_sleeping);
    caller.kill().unwrap();
    caller.wait().unwrap();
    until("the command has ended with its caller", || !is_sleeping());

    let stats = node.cluster.live().get(&format!("/v1/client/allocation/{alloc}/stats"));
    assert!(stats["Tasks"]["t"]["Processes"].as_u64() >= Some(2), "{stats}");

    node.cluster.cli(&["alloc", "signal", "-s", "HUP", &alloc]).ok();
    until("it has had the signal", || node.logs(&alloc).contains("hup"));
    node.cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&node.cluster, "complete");
    assert!(node.logs(&alloc).ends_with("bye\r\n"));
    assert_eq!(node.containers(), [""; 0]);
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_container_owns_a_template_that_it_mounts_and_sees_it_change() {
    let node = DockerNode::new("");
    let put = |item| node.cluster.cli(&["var", "put", "-force", "nomad/jobs/j", item]).ok();
    put("v=the-longer-one");
    let template = r#"user = "1500:1500"
        kill_signal = "SIGKILL"
        template {
          destination = "local/gate.conf"
          data = "{{ with nomadVar \"nomad/jobs/j\" }}{{ .v }}{{ end }}\n"
          perms = "0400"
          change_mode = "signal"
          change_signal = "SIGHUP"
          splay = "0s"
        }"#;
    let script = "trap 'cat /etc/gate.conf' HUP; cat /etc/gate.conf; while :; do sleep 0.1; done";
    let task = node.task(script, "volumes = [\"./local/gate.conf:/etc/gate.conf\"]", template);
    node.cluster.run_job(&job("service", &[&task]));
    let alloc = await_alloc(&node.cluster, "running");
    until("it has read the file", || node.logs(&alloc) == "the-longer-one\n");
    put("v=short");
    until("it has read the new text", || node.logs(&alloc) == "the-longer-one\nshort\n");
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn limits_reach_docker_and_a_kill_for_memory_is_named() {
    let node = DockerNode::new("pids_limit = 50");
    let script = format!("{AWAIT_GO}; exec tail /dev/zero");
    let task = node.task(&script, "cpu_hard_limit = true", "resources {\n cpu = 5000\n memory = 16\n}");
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &task]));
    let alloc = await_alloc(&node.cluster, "running");
    let inspected: Value = serde_json::from_str(&docker(&["inspect", &format!("t-{alloc}")]).ok()).unwrap();
    let cores =
        node.cluster.live().get(&format!("/v1/node/{}", node.node_id))["Attributes"]["cpu.reservablecores"].clone();
    let quota = 100_000 * 5000 / (20_000 / cores.as_str().unwrap().parse::<u64>().unwrap());
    let limits = ["Memory", "CpuShares", "CpuQuota", "PidsLimit"].map(|key| inspected[0]["HostConfig"][key].as_u64());
    assert_eq!(limits, [16 << 20, 5000, quota, 50].map(Some));
    node.go(&alloc);
    await_alloc(&node.cluster, "failed");
    assert!(messages(&node, &alloc).contains("ran out of memory"), "{}", messages(&node, &alloc));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_missing_command_fails_at_once_is_named_as_written_and_leaves_no_container() {
    let node = DockerNode::new("");
    let task = node.task("", "", "env { WORD = \"hush-hush\" }").replace("/bin/sh", "/bin/${WORD}");
    node.cluster.run_job(&job("batch", &["reschedule {\n attempts = 0\n}", &task]));
    let alloc = await_alloc(&node.cluster, "failed");
    assert_eq!(task_events(&node.cluster, &alloc, "t", "Type"), ["Received", "Driver Failure"]);
    let text = messages(&node, &alloc);
    assert!(text.contains("/bin/${WORD}") && !text.contains("hush"), "{text}");
    assert_eq!(node.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_job_waits_for_a_node_that_allows_what_it_asks_and_says_which_setting() {
    let mut node = DockerNode::new("");
    node.cluster.write("shared", "from the host");
    let config = "volumes = [\"@DIR@/shared:/shared:ro\"]\n cap_add = [\"net_admin\"]";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task("cat /shared", config, "")]));
    let why = node.cluster.cli(&["why", "j"]);
    assert!(why.code == 2 && why.stdout.contains("job.nomad.hcl:12  host paths for docker"), "{why:?}");

    assert!(why.stdout.contains("volumes { enabled = true }") && why.stdout.contains("in allow_caps"), "{why:?}");

    let allow = "plugin \"docker\" {\n config {\n volumes { enabled = true }\n allow_caps = [\"all\"]\n }\n}\n";
    node.cluster.write("solo/agent.hcl", &(node.cluster.read("solo/agent.hcl") + allow));
    node.cluster.agent("solo").restart();
    assert_eq!(node.logs(&await_alloc(&node.cluster, "complete")), "from the host");
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn no_line_is_lost_or_doubled_when_the_agent_or_docker_goes_away() {
    let mut node = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let script = "n=0; until [ -e /alloc/go ]; do seq $((n+1)) $((n+50)); n=$((n+50)); echo $n >&2; sleep 0.01; done; \
                  echo $n > /alloc/count; exit 7";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(script, "", "")]));
    assert!(node.cluster.cli(&["why", "j"]).stdout.contains("Docker does not answer"));
    let mut proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    let alloc = await_alloc(&node.cluster, "running");
    let container = node.containers();
    let file = node.dir(&alloc).join("alloc/logs/t.stdout.0");
    let size = || file.metadata().map_or(0, |file| file.len());
    for round in 0..4 {
        if round % 2 == 0 {
            node.cluster.agent("solo").restart();
        } else {
            drop(proxy);
            proxy = DockerProxy::at(node.cluster.path("docker.sock"));
        }
        let before = size();
        until("the log grows again", || size() > before + 2000);
    }
    assert_eq!(node.containers(), container);

    node.cluster.agent("solo").kill();
    node.go(&alloc);
    assert_eq!(docker(&["wait", &container[0]]).ok(), "7\n");
    node.cluster.agent("solo").start();
    await_alloc(&node.cluster, "failed");
    assert!(messages(&node, &alloc).contains("exited with code 7"));
    let count: u32 = std::fs::read_to_string(node.dir(&alloc).join("alloc/count")).unwrap().trim().parse().unwrap();
    let numbers = |step| (step..=count).step_by(step as usize).map(|n| format!("{n}\n")).collect::<String>();
    assert!(node.logs(&alloc) == numbers(1), "stdout is not 1 to {count}");
    assert_eq!(node.cluster.cli(&["alloc", "logs", "-stderr", &alloc]).ok(), numbers(50));
    assert_eq!(node.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn only_the_nodes_own_dangling_containers_are_removed() {
    let node = DockerNode::new("gc {\n dangling_containers { period = \"100ms\" }\n}");
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(AWAIT_GO, "", "")]));
    let alloc = await_alloc(&node.cluster, "running");
    let create = |owner: &str| docker(&["create", "--label", &format!("drover.node={owner}"), &node.image, "sh"]).ok();
    let foreign = create("another");
    let wanted = node.containers();
    create(&node.node_id);
    until("the dangling container is gone", || node.containers() == wanted);
    docker(&["rm", foreign.trim()]).ok();
    node.go(&alloc);
    await_alloc(&node.cluster, "complete");
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_mount_stays_inside_the_allocation_whatever_another_task_does_to_its_path() {
    let node = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    node.cluster.write("which", "outside");
    let prepare =
        task("prepare", &format!("cd $NOMAD_ALLOC_DIR; echo inside > data/which; {}", jobspec::AWAIT_GO), PRESTART);
    let reader = node.task("cat /data/which", "volumes = [\"../alloc/data:/data\"]", "");
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &prepare, &reader]));
    let alloc = await_alloc(&node.cluster, "running");

    let delay = proxy.delay();
    node.cluster.write("go", "");
    let pins = || {
        std::fs::read_to_string("/proc/self/mountinfo").unwrap().matches(&node.path("solo/data/client/docker")).count()
    };
    until("all four mounts are checked", || pins() == 5);
    let data = node.dir(&alloc).join("alloc/data");
    std::fs::rename(&data, data.with_file_name("moved")).unwrap();
    std::os::unix::fs::symlink(node.cluster.path(""), data).unwrap();
    drop(delay);
    await_alloc(&node.cluster, "complete");
    assert_eq!((&*node.logs(&alloc), pins()), ("inside\n", 0));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_burst_of_short_lines_that_fits_the_tasks_files_is_kept_whole() {
    let mut node = DockerNode::new("");
    let logs = "logs {\n max_files = 1\n max_file_size = 1\n}";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(&format!("{AWAIT_GO}; seq 50000"), "", logs)]));
    let alloc = await_alloc(&node.cluster, "running");
    node.cluster.agent("solo").kill();
    node.go(&alloc);
    docker(&["wait", &format!("t-{alloc}")]).ok();
    node.cluster.agent("solo").start();
    let log = node.logs(&await_alloc(&node.cluster, "complete"));
    assert!(log == (1..=50_000).map(|n| format!("{n}\n")).collect::<String>(), "{} lines", log.lines().count());
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_containers_own_names_are_added_to_its_groups() {
    let node = DockerNode::new("");
    let config = "hostname = \"till\"\n extra_hosts = [\"db:::2\"]\n dns_search_domains = [\"own.test\"]";
    let task = node.task("tail -n 3 /etc/hosts; grep -v options /etc/resolv.conf", config, "");
    let dns = "dns {\n servers = [\"127.0.0.7\"]\n searches = [\"group.test\"]\n}";
    let network = format!("network {{\n mode = \"none\"\n hostname = \"shop\"\n{dns}\n}}");
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &network, &task]));
    let files = "127.0.0.1 till\n127.0.0.1 shop\n::2 db\nnameserver 127.0.0.7\nsearch own.test\n";
    assert_eq!(node.logs(&await_alloc(&node.cluster, "complete")), files);
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn containers_and_processes_meet_in_their_groups_network_and_leave_nothing() {
    let mut node = DockerNode::new("gc { image_delay = \"1ms\" }");
    let serve =
        "echo served > $NOMAD_TASK_DIR/index.html; exec /bin/busybox httpd -f -p 127.0.0.1:8403 -h $NOMAD_TASK_DIR";
    let server = task("server", serve, "lifecycle {\n hook = \"prestart\"\n sidecar = true\n}");
    let script =
        format!("until wget -qO- 127.0.0.1:8403; do sleep 0.05; done; hostname; grep -c db /etc/hosts; {AWAIT_GO}");
    let client = node.task(&script, "extra_hosts = [\"db:127.0.0.2\"]", "");
    let network = "network {\n mode = \"none\"\n hostname = \"shop\"\n}";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, network, &server, &client]));
    let alloc = await_alloc(&node.cluster, "running");
    until("the container has reached the process", || node.logs(&alloc) == "served\nshop\n1\n");
    assert!(TcpStream::connect("127.0.0.1:8403").is_err());

    node.cluster.agent("solo").restart();
    // The new agent has adopted the container once it can measure it.
    node.cluster
        .live()
        .await_json(&format!("/v1/client/allocation/{alloc}/stats"), |stats| stats["Tasks"]["t"].is_object());
    node.go(&alloc);
    await_alloc(&node.cluster, "complete");
    assert_eq!(node.containers(), [""; 0]);
    until("the anchor's image is gone", || !has_image(&format!("drover-anchor:{}", node.node_id)));
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_container_is_weighed_against_the_sum_of_the_supervisors_tasks() {
    let node = DockerNode::new("");
    let isolated = |name: &str, mhz: u32, script: &str| {
        jobspec::exec_task(name, script, "", &format!("resources {{ cpu = {mhz} }}"))
    };
    let container = node.task("exec sleep 8351", "", "kill_signal = \"SIGKILL\"\nresources { cpu = 8000 }");
    let ending = isolated("b", 3000, "until [ -e /alloc/go ]; do sleep 0.02; done");
    node.cluster.run_job(&job("batch", &[&container, &isolated("a", 2000, "exec sleep 8352"), &ending]));
    let alloc = await_alloc(&node.cluster, "running");
    let cpu_cgroup = |pid: &str| {
        let all = std::fs::read_to_string(format!("/proc/{}/cgroup", pid.trim())).unwrap();
        let of = |wanted: &str| {
            let has = |line: &&str| line.split(':').nth(1).unwrap().split(',').any(|name| name == wanted);
            Some(PathBuf::from(format!("/sys/fs/cgroup/{wanted}{}", all.lines().find(has)?.rsplit(':').next()?)))
        };
        of("cpu").or_else(|| of("")).unwrap()
    };
    let task = until_some("it runs", || node.cluster.processes("8352").pop());
    let supervisor = cpu_cgroup(&task.as_raw_pid().to_string()).parent().unwrap().to_owned();
    let pid = until_some("the container runs", || {
        Some(docker(&["inspect", "--format={{.State.Pid}}", &node.containers().pop()?]).ok()).filter(|pid| pid != "0\n")
    });
    assert_eq!(cpu_cgroup(&pid).parent(), supervisor.parent());

    let weighs = |shares: &str, weight: &str| {
        let has = |file, value| std::fs::read_to_string(supervisor.join(file)).is_ok_and(|text| text.trim() == value);
        has("cpu.shares", shares) || has("cpu.weight", weight)
    };
    until("both tasks count", || weighs("5000", "192"));
    node.go(&alloc);
    until("one task counts", || weighs("2000", "77"));
    let described = format!("/v1/node/{}", node.node_id);
    node.cluster
        .live()
        .await_json(&described, |node| node["Attributes"]["driver.docker.runtimes"].to_string().contains("runc"));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_mount_of_the_task_dir_variable_is_the_tasks_own_directory() {
    let node = DockerNode::new("");
    let mount = "volumes = [\"${NOMAD_TASK_DIR}/conf:/conf\"]";
    let task = node.task("cat /conf/word", mount, &jobspec::template("own", "local/conf/word", ""));
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &task]));
    let alloc = await_alloc(&node.cluster, "complete");
    assert_eq!(node.logs(&alloc), "own");
}
