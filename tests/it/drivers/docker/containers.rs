//! Containers, on the machine's own Docker.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::Value;

use crate::support::docker::{AWAIT_GO, DockerNode, DockerProxy, docker, docker_task, has_image};
use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{self, IDLE, NO_RETRIES, job, task};
use crate::support::{Output, until};

const PRESTART: &str = "lifecycle { hook = \"prestart\" }";

fn messages(rig: &DockerNode, alloc: &str) -> String {
    task_events(&rig.cluster, alloc, "t", "DisplayMessage").join("\n")
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_container_gets_its_variables_directories_and_settings_and_is_removed() {
    let rig = DockerNode::new("");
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
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &rig.task(script, config, inner)]));
    let alloc = await_alloc(&rig.cluster, "complete");
    let lines = "shell /opt:/bin /local 1234 h-0 300 /\nCapBnd:\t0000000000000020\nnameserver 127.0.0.9\n";
    assert_eq!(rig.logs(&alloc), lines.to_owned() + &"x".repeat(40_000));
    assert_eq!(rig.cluster.cli(&["alloc", "logs", "-stderr", &alloc]).ok(), "touch: /d: Read-only file system\n");
    assert_eq!(rig.cluster.cli(&["alloc", "fs", &alloc, "t/local/file"]).ok(), "kept\n");
    assert_eq!(rig.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_service_is_reached_entered_measured_signalled_and_stopped_as_its_image_asks() {
    let rig = DockerNode::new("");
    let image = format!("{}-usr1", rig.image);
    let template = docker(&["create", "--stop-signal=SIGUSR1", &rig.image, "sh"]).ok();
    docker(&["commit", template.trim(), &image]).ok();
    docker(&["rm", template.trim()]).ok();
    let script = format!(
        "trap 'echo hup' HUP; trap 'echo bye; exit' USR1; echo hello > /local/index.html; \
         httpd -p $NOMAD_PORT_web -h /local; echo up; {IDLE}"
    );
    let task = docker_task("t", &image, &script, "ports = [\"web\"]\n tty = true", "kill_timeout = \"30s\"");
    rig.cluster.run_job(&job("service", &["network {\n port \"web\" { to = 80 }\n}", &task]));
    let alloc = await_alloc(&rig.cluster, "running");
    until("it is up", || rig.logs(&alloc) == "up\r\n");

    let port = &rig.cluster.live().get(&format!("/v1/allocation/{alloc}"))["AllocatedResources"]["Shared"]["Ports"][0];
    let mut stream = TcpStream::connect(format!("127.0.0.1:{}", port["Value"])).unwrap();
    let mut page = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.ends_with("hello\n"), "{page}");

    let mut exec = rig.cluster.command(&["alloc", "exec", &alloc, "sh", "-c", "cat; echo $NOMAD_PORT_web >&2; exit 3"]);
    rig.cluster.write("input", "typed");
    let result = Output::of(exec.stdin(std::fs::File::open(rig.cluster.path("input")).unwrap()));
    assert_eq!((result.code, &*result.stdout, &*result.stderr), (3, "typed", "80\n"));

    let mut caller =
        rig.cluster.command(&["alloc", "exec", &alloc, "sleep", "8401"]).stdout(Stdio::null()).spawn().unwrap();
    let is_sleeping = || docker(&["top", &format!("t-{alloc}")]).ok().contains("sleep 8401");
    until("the command runs", is_sleeping);
    caller.kill().unwrap();
    caller.wait().unwrap();
    until("the command has ended with its caller", || !is_sleeping());

    let stats = rig.cluster.live().get(&format!("/v1/client/allocation/{alloc}/stats"));
    assert!(stats["Tasks"]["t"]["Processes"].as_u64() >= Some(2), "{stats}");

    rig.cluster.cli(&["alloc", "signal", "-s", "HUP", &alloc]).ok();
    until("it has had the signal", || rig.logs(&alloc).contains("hup"));
    rig.cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&rig.cluster, "complete");
    assert!(rig.logs(&alloc).ends_with("bye\r\n"));
    assert_eq!(rig.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn limits_reach_docker_and_a_kill_for_memory_is_named() {
    let rig = DockerNode::new("pids_limit = 50");
    let script = format!("{AWAIT_GO}; exec tail /dev/zero");
    let task = rig.task(&script, "cpu_hard_limit = true", "resources {\n cpu = 5000\n memory = 16\n}");
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &task]));
    let alloc = await_alloc(&rig.cluster, "running");
    let inspected: Value = serde_json::from_str(&docker(&["inspect", &format!("t-{alloc}")]).ok()).unwrap();
    let cores = rig.cluster.live().get(&format!("/v1/node/{}", rig.node))["Attributes"]["cpu.reservablecores"].clone();
    let quota = 100_000 * 5000 / (20_000 / cores.as_str().unwrap().parse::<u64>().unwrap());
    let limits = ["Memory", "CpuShares", "CpuQuota", "PidsLimit"].map(|key| inspected[0]["HostConfig"][key].as_u64());
    assert_eq!(limits, [16 << 20, 5000, quota, 50].map(Some));
    rig.go(&alloc);
    await_alloc(&rig.cluster, "failed");
    assert!(messages(&rig, &alloc).contains("ran out of memory"), "{}", messages(&rig, &alloc));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_missing_command_fails_at_once_is_named_as_written_and_leaves_no_container() {
    let rig = DockerNode::new("");
    let task = rig.task("", "", "env { WORD = \"hush-hush\" }").replace("/bin/sh", "/bin/${WORD}");
    rig.cluster.run_job(&job("batch", &["reschedule {\n attempts = 0\n}", &task]));
    let alloc = await_alloc(&rig.cluster, "failed");
    assert_eq!(task_events(&rig.cluster, &alloc, "t", "Type"), ["Received", "Driver Failure"]);
    let told = messages(&rig, &alloc);
    assert!(told.contains("/bin/${WORD}") && !told.contains("hush"), "{told}");
    assert_eq!(rig.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_job_waits_for_a_node_that_allows_what_it_asks_and_says_which_setting() {
    let mut rig = DockerNode::new("");
    rig.cluster.write("shared", "from the host");
    let config = "volumes = [\"@DIR@/shared:/shared:ro\"]\n cap_add = [\"net_admin\"]";
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &rig.task("cat /shared", config, "")]));
    let why = rig.cluster.cli(&["why", "j"]);
    assert!(why.code == 2 && why.stdout.contains("job.nomad.hcl:12  host paths for docker"), "{why:?}");

    assert!(why.stdout.contains("volumes { enabled = true }") && why.stdout.contains("in allow_caps"), "{why:?}");

    let allow = "plugin \"docker\" {\n config {\n volumes { enabled = true }\n allow_caps = [\"all\"]\n }\n}\n";
    rig.cluster.write("solo/agent.hcl", &(rig.cluster.read("solo/agent.hcl") + allow));
    rig.cluster.agent("solo").restart();
    assert_eq!(rig.logs(&await_alloc(&rig.cluster, "complete")), "from the host");
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn no_line_is_lost_or_doubled_when_the_agent_or_docker_goes_away() {
    let mut rig = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let script = "n=0; until [ -e /alloc/go ]; do seq $((n+1)) $((n+50)); n=$((n+50)); echo $n >&2; sleep 0.01; done; \
                  echo $n > /alloc/count; exit 7";
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &rig.task(script, "", "")]));
    assert!(rig.cluster.cli(&["why", "j"]).stdout.contains("Docker does not answer"));
    let mut proxy = DockerProxy::at(rig.cluster.path("docker.sock"));
    let alloc = await_alloc(&rig.cluster, "running");
    let container = rig.containers();
    let file = rig.folder(&alloc).join("alloc/logs/t.stdout.0");
    let size = || file.metadata().map_or(0, |file| file.len());
    for round in 0..4 {
        if round % 2 == 0 {
            rig.cluster.agent("solo").restart();
        } else {
            drop(proxy);
            proxy = DockerProxy::at(rig.cluster.path("docker.sock"));
        }
        let before = size();
        until("the log grows again", || size() > before + 2000);
    }
    assert_eq!(rig.containers(), container);

    rig.cluster.agent("solo").kill();
    rig.go(&alloc);
    assert_eq!(docker(&["wait", &container[0]]).ok(), "7\n");
    rig.cluster.agent("solo").start();
    await_alloc(&rig.cluster, "failed");
    assert!(messages(&rig, &alloc).contains("exited with code 7"));
    let count: u32 = std::fs::read_to_string(rig.folder(&alloc).join("alloc/count")).unwrap().trim().parse().unwrap();
    let numbers = |step| (step..=count).step_by(step as usize).map(|n| format!("{n}\n")).collect::<String>();
    assert!(rig.logs(&alloc) == numbers(1), "stdout is not 1 to {count}");
    assert_eq!(rig.cluster.cli(&["alloc", "logs", "-stderr", &alloc]).ok(), numbers(50));
    assert_eq!(rig.containers(), [""; 0]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn only_the_nodes_own_dangling_containers_are_removed() {
    let rig = DockerNode::new("gc {\n dangling_containers { period = \"100ms\" }\n}");
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &rig.task(AWAIT_GO, "", "")]));
    let alloc = await_alloc(&rig.cluster, "running");
    let create = |node: &str| docker(&["create", "--label", &format!("drover.node={node}"), &rig.image, "sh"]).ok();
    let foreign = create("another");
    let wanted = rig.containers();
    create(&rig.node);
    until("the stray is gone", || rig.containers() == wanted);
    docker(&["rm", foreign.trim()]).ok();
    rig.go(&alloc);
    await_alloc(&rig.cluster, "complete");
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_mount_stays_inside_the_allocation_whatever_another_task_does_to_its_path() {
    let rig = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let proxy = DockerProxy::at(rig.cluster.path("docker.sock"));
    rig.cluster.write("which", "outside");
    let prepare =
        task("prepare", &format!("cd $NOMAD_ALLOC_DIR; echo inside > data/which; {}", jobspec::AWAIT_GO), PRESTART);
    let reader = rig.task("cat /data/which", "volumes = [\"../alloc/data:/data\"]", "");
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &prepare, &reader]));
    let alloc = await_alloc(&rig.cluster, "running");

    let delay = proxy.delay();
    rig.cluster.write("go", "");
    let pins = || {
        std::fs::read_to_string("/proc/self/mountinfo").unwrap().matches(&rig.path("solo/data/client/docker")).count()
    };
    until("all four mounts are checked", || pins() == 5);
    let data = rig.folder(&alloc).join("alloc/data");
    std::fs::rename(&data, data.with_file_name("moved")).unwrap();
    std::os::unix::fs::symlink(rig.cluster.path(""), data).unwrap();
    drop(delay);
    await_alloc(&rig.cluster, "complete");
    assert_eq!((&*rig.logs(&alloc), pins()), ("inside\n", 0));
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_burst_of_short_lines_that_fits_the_tasks_files_is_kept_whole() {
    let mut rig = DockerNode::new("");
    let logs = "logs {\n max_files = 1\n max_file_size = 1\n}";
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &rig.task(&format!("{AWAIT_GO}; seq 50000"), "", logs)]));
    let alloc = await_alloc(&rig.cluster, "running");
    rig.cluster.agent("solo").kill();
    rig.go(&alloc);
    docker(&["wait", &format!("t-{alloc}")]).ok();
    rig.cluster.agent("solo").start();
    let log = rig.logs(&await_alloc(&rig.cluster, "complete"));
    assert!(log == (1..=50_000).map(|n| format!("{n}\n")).collect::<String>(), "{} lines", log.lines().count());
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn a_containers_own_names_are_added_to_its_groups() {
    let rig = DockerNode::new("");
    let config = "hostname = \"till\"\n extra_hosts = [\"db:::2\"]\n dns_search_domains = [\"own.test\"]";
    let task = rig.task("tail -n 3 /etc/hosts; grep -v options /etc/resolv.conf", config, "");
    let dns = "dns {\n servers = [\"127.0.0.7\"]\n searches = [\"group.test\"]\n}";
    let network = format!("network {{\n mode = \"none\"\n hostname = \"shop\"\n{dns}\n}}");
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, &network, &task]));
    let files = "127.0.0.1 till\n127.0.0.1 shop\n::2 db\nnameserver 127.0.0.7\nsearch own.test\n";
    assert_eq!(rig.logs(&await_alloc(&rig.cluster, "complete")), files);
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn containers_and_processes_meet_in_their_groups_network_and_leave_nothing() {
    let mut rig = DockerNode::new("gc { image_delay = \"1ms\" }");
    let serve =
        "echo served > $NOMAD_TASK_DIR/index.html; exec /bin/busybox httpd -f -p 127.0.0.1:8403 -h $NOMAD_TASK_DIR";
    let server = task("server", serve, "lifecycle {\n hook = \"prestart\"\n sidecar = true\n}");
    let script =
        format!("until wget -qO- 127.0.0.1:8403; do sleep 0.05; done; hostname; grep -c db /etc/hosts; {AWAIT_GO}");
    let client = rig.task(&script, "extra_hosts = [\"db:127.0.0.2\"]", "");
    let network = "network {\n mode = \"none\"\n hostname = \"shop\"\n}";
    rig.cluster.run_job(&job("batch", &[NO_RETRIES, network, &server, &client]));
    let alloc = await_alloc(&rig.cluster, "running");
    until("the container has reached the process", || rig.logs(&alloc) == "served\nshop\n1\n");
    assert!(TcpStream::connect("127.0.0.1:8403").is_err());

    rig.cluster.agent("solo").restart();
    // The new agent has adopted the container once it can measure it.
    rig.cluster
        .live()
        .await_json(&format!("/v1/client/allocation/{alloc}/stats"), |stats| stats["Tasks"]["t"].is_object());
    rig.go(&alloc);
    await_alloc(&rig.cluster, "complete");
    assert_eq!(rig.containers(), [""; 0]);
    until("the anchor's image is gone", || !has_image(&format!("drover-anchor:{}", rig.node)));
}
