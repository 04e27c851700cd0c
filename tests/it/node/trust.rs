//! What a node withholds from jobs: its private files, its keys, its network, and other namespaces' names.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use serde_json::{Value, json};
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use crate::support::consul::Consul;
use crate::support::http::WebServer;
use crate::support::jobs::{await_why_in, run_batch_in};
use crate::support::jobspec::{check, exec_task, http_check, job, job_in, nomad_service, service, task};
use crate::support::secrets::PLANTED;
use crate::support::{Cluster, client_block, fresh_ip, server_block, single_with_shop, until};

fn artifact(source: &str) -> String {
    format!("artifact {{ source = {source:?} }}")
}

#[test]
#[ignore = "needs root"]
fn an_isolated_task_reads_of_the_system_only_what_its_user_could() {
    let files = Cluster::new();
    fs::create_dir(files.path("mounted")).unwrap();
    rustix::mount::mount("none", files.path("mounted"), "tmpfs", rustix::mount::MountFlags::empty(), c"mode=755")
        .unwrap();
    fs::create_dir(files.path("closed")).unwrap();
    let modes =
        [("open", 0o644), ("key", 0o600), ("mounted/open", 0o644), ("mounted/key", 0o600), ("closed/key", 0o644)];
    for (name, mode) in modes {
        files.write(name, &format!("{name}\n"));
        fs::set_permissions(files.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    fs::set_permissions(files.path("closed"), fs::Permissions::from_mode(0o700)).unwrap();
    let usual = ["/bin", "/lib", "/lib64", "/usr"].map(|dir| format!("{dir:?} = {dir:?}\n")).concat();
    let own = format!("{:?} = \"/all\"\n{:?} = \"/lone\"\n", files.path(""), files.path("key"));
    let cluster = single_with_shop(&format!("chroot_env {{\n{usual}{own}}}"), "", &[]);
    let script = "cd /all; cat open key mounted/open mounted/key closed/key /lone /proc/vmallocinfo /proc/slabinfo
        find /sys/kernel /sys/class/ -maxdepth 3 -type f -perm 400 -exec cat {} +
        setpriv --reuid=0 echo root";
    let (printed, events) = run_batch_in(&cluster, "shop", &[&exec_task("t", script, "", "")]);
    assert_eq!(printed, "open\nmounted/open\n", "{events}");
}

#[test]
#[ignore = "needs root"]
fn an_isolated_task_finds_its_own_limit_and_no_other_tasks_cgroup() {
    let cluster = single_with_shop("", "", &[]);
    cluster.run_job(&job("service", &[&exec_task("neighbour", "exec sleep 8351", "", "")]));
    cluster.await_allocs("j", "running", 1);
    let script =
        "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes; cut -d: -f3 /proc/self/cgroup | sort -u
        find . -name '*neighbour*'; grep -c neighbour /proc/self/mountinfo";
    let (printed, events) = run_batch_in(&cluster, "shop", &[&exec_task("t", script, "", "resources { memory = 48 }")]);
    assert_eq!(printed, format!("{}\n/\n0\n", 48 << 20), "{events}");
}

#[test]
#[ignore = "needs root"]
fn raw_exec_keeps_to_its_memory_unless_it_asks_for_no_limit() {
    let cluster = single_with_shop("", "", &[]);
    let hog = |resources| task("t", "dd if=/dev/zero of=/dev/null bs=64M count=1 && echo held", resources);
    let (printed, events) = run_batch_in(&cluster, "default", &[&hog("resources { memory = 32 }")]);
    assert!(printed.is_empty() && events.contains("memory"), "{printed} {events}");
    assert_eq!(
        run_batch_in(&cluster, "default", &[&hog("resources {\n memory = 32\n memory_max = -1\n}")]).0,
        "held\n"
    );
}

/// Which of the two happens depends on whether whoever runs the test may make a memory cgroup.
#[test]
fn raw_exec_is_either_held_to_its_memory_or_has_an_event_that_says_it_is_not() {
    let cluster = single_with_shop("", "", &[]);
    let hog = task("t", "dd if=/dev/zero of=/dev/null bs=64M count=1 && echo held", "resources { memory = 32 }");
    let (printed, events) = run_batch_in(&cluster, "default", &[&hog]);
    assert_eq!(events.contains("It runs without its memory limit: "), printed == "held\n", "{printed} {events}");
}

#[test]
fn a_task_with_a_vault_block_is_kept_off_a_node_without_vault() {
    let cluster = Cluster::single("");
    cluster.write("j.hcl", &job("batch", &[&task("t", "true", "vault {}")]));
    let words = ["j.hcl:10  Vault, for its `vault` block", "`vault { enabled = true }`"];
    cluster.cli(&["job", "run", "j.hcl"]).assert_exit(2, &words);
    cluster.cli(&["why", "j"]).assert_exit(2, &words);
    assert!(cluster.allocs("j").is_empty());
}

#[test]
fn raw_exec_inherits_no_cloud_credential_and_outside_trusted_namespaces_only_the_basics() {
    let env = [("AWS_SECURITY_TOKEN", "mark"), ("ARM_CLIENT_SECRET", "mark"), ("SITE", "mark"), ("LC_PAPER", "mark")];
    let cluster = single_with_shop("", "", &env);
    let lister = task("t", "env | grep =mark$ | sort", "");
    assert_eq!(run_batch_in(&cluster, "default", &[&lister]).0, "LC_PAPER=mark\nSITE=mark\n");
    assert_eq!(run_batch_in(&cluster, "shop", &[&lister]).0, "LC_PAPER=mark\n");
}

#[test]
fn the_agents_aws_keys_go_only_to_a_named_endpoint_and_only_for_a_trusted_namespace() {
    let named = WebServer::new(403);
    let other = WebServer::new(403);
    let env = [("AWS_ACCESS_KEY_ID", "AKIAFAKE"), ("AWS_SECRET_ACCESS_KEY", "fake"), ("AWS_SESSION_TOKEN", PLANTED)];
    let cluster =
        single_with_shop(&format!("artifact {{ s3_endpoints = [\"http://127.0.0.1:{}\"] }}", named.port), "", &env);
    let fetch = |namespace, web: &WebServer| {
        let block = artifact(&format!("s3::http://127.0.0.1:{}/bucket/key", web.port));
        let (_, events) = run_batch_in(&cluster, namespace, &[&task("t", "true", &block)]);
        (web.requests().pop().unwrap(), events)
    };
    for (namespace, web, reason) in [("shop", &named, "`trusted_namespaces`"), ("default", &other, "`s3_endpoints`")] {
        let (request, events) = fetch(namespace, web);
        assert!(!request.contains("AKIAFAKE") && !request.contains(PLANTED) && events.contains(reason), "{events}");
    }
    assert!(fetch("default", &named).0.contains(PLANTED));
}

#[test]
#[ignore = "needs root and git"]
fn artifacts_and_checks_of_an_untrusted_namespace_go_out_from_the_groups_own_network() {
    let web = WebServer::new(200);
    let cluster = single_with_shop("trusted_namespaces = [\"def*\"]", "", &[]);
    let closed = "network { mode = \"none\" }";
    let file = artifact(&format!("http://127.0.0.1:{}/f", web.port));
    let repository = artifact(&format!("git::http://127.0.0.1:{}/r", web.port));
    for (block, reason) in [(&file, "`trusted_namespaces`"), (&repository, "git says")] {
        let (_, events) = run_batch_in(&cluster, "shop", &[closed, &task("t", "true", block)]);
        assert!(events.contains(reason), "{events}");
    }
    let service = nomad_service("api", web.port, &http_check(""));
    cluster.run_job(&job_in("shop", "service", &[closed, &service, &task("t", "exec sleep 8352", "")]));
    await_why_in(&cluster, "shop", "from the group's own network");
    assert_eq!(web.requests(), [""; 0]);
    assert_eq!(run_batch_in(&cluster, "default", &[closed, &task("t", "cat local/f", &file)]).0, "answer 1");
}

/// Consul would follow a redirect from the node's own network.
#[test]
#[ignore = "needs root, iptables and consul"]
fn consul_runs_no_http_check_for_an_untrusted_group_with_a_network_of_its_own() {
    // This plugin connects nothing, so the machine's own network stays as it is.
    let cni = Cluster::new();
    cni.write(
        "idle.conf",
        r#"{"name": "idle", "cniVersion": "1.0.0", "type": "idle", "drover.allowed_namespaces": ["shop"]}"#,
    );
    cni.write("idle", "#!/bin/sh\necho {}\n");
    fs::set_permissions(cni.path("idle"), fs::Permissions::from_mode(0o755)).unwrap();
    let consul = Consul::start(fresh_ip(), "");
    let cluster =
        single_with_shop(&format!("cni_path = {0:?}\ncni_config_dir = {0:?}", cni.path("")), &consul.block(), &[]);
    let network = "network {\n mode = \"cni/idle\"\n port \"web\" {}\n}";
    for namespace in ["default", "shop"] {
        let service = service(namespace, "web", &(http_check("") + &check("tcp", "")));
        cluster.write("j.hcl", &job_in(namespace, "service", &[network, &service, &task("t", "exec sleep 8354", "")]));
        cluster.cli(&["job", "run", "-detach", "j.hcl"]).ok();
    }
    let describe = |check: &Value| format!("{} {}", check["ServiceName"], check["Type"]).replace('"', "");
    let mut kinds: Vec<_> = consul.await_all("checks", 4).iter().map(describe).collect();
    kinds.sort();
    assert_eq!(kinds, ["default http", "default tcp", "shop tcp", "shop ttl"]);
}

#[test]
fn with_tokens_on_dns_answers_only_about_the_namespaces_that_the_settings_list() {
    const ROOT: &str = "00000000-0000-4000-8000-00000000000a";
    for (listed, expected) in [("", [1, 0]), ("namespaces = [\"shop\"]", [0, 1])] {
        let mut cluster = Cluster::new();
        let dns = format!("dns {{\n enabled = true\n {listed}\n}}\n");
        cluster.add("solo", &[server_block(1, ""), client_block(""), dns].concat());
        let agent = cluster.live();
        let first = json!({"BootstrapSecret": ROOT}).to_string();
        until("a first token", || agent.request("PUT", "/v1/acl/bootstrap", &[], first.as_bytes()).0 == 200);
        let cli = |args: &[&str]| cluster.cli_as(ROOT, args);
        cli(&["namespace", "apply", "shop"]).ok();
        let records = ["default", "shop"].map(|namespace| {
            cluster.write(
                "j.hcl",
                &job_in(namespace, "service", &[&nomad_service("api", 81, ""), &task("t", "exec sleep 8353", "")]),
            );
            cli(&["job", "run", "-detach", "j.hcl"]).ok();
            until("it is listed", || cli(&["service", "info", "-namespace", namespace, "api"]).stdout.contains(":81"));
            count_records(&agent.ip, &format!("api.service.{namespace}.drover"))
        });
        assert_eq!(records, expected, "{listed}");
    }
}

fn count_records(server: &str, name: &str) -> usize {
    let mut query = Packet::new_query(1);
    query.questions.push(Question::new(Name::new(name).unwrap(), TYPE::A.into(), CLASS::IN.into(), false));
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.send_to(&query.build_bytes_vec().unwrap(), (server, 4653)).unwrap();
    let mut answer = [0; 512];
    let length = socket.recv(&mut answer).unwrap();
    Packet::parse(&answer[..length]).unwrap().answers.len()
}
