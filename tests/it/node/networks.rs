//! Groups with networks of their own. The agents run in a namespace that stands for their machine.

use std::fs;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use crate::support::docker::DockerNode;
use crate::support::jobspec::{exec_task, job, job_in, nomad_service, renamed, task};
use crate::support::{Cluster, NO_ACL, Output, client_block, fresh_ip, server_block, until, until_some};

const MACHINE: &str = "192.0.2.1";
const NEIGHBOUR: &str = "192.0.2.2";

/// A machine that forwards nothing unless told to, as under Docker, and a neighbour on its network.
struct Machine {
    cluster: Cluster,
    /// The network namespaces of the machine and of its neighbour.
    names: [String; 2],
}

impl Machine {
    fn new() -> Self {
        let id = fresh_ip();
        let machine =
            Self { cluster: Cluster::new(), names: ["own", "next"].map(|role| format!("drover-test-{id}-{role}")) };
        let [own, next] = &machine.names;
        Output::of(Command::new("sh").args(["-ec", &format!("ip netns add {own}; ip netns add {next}")])).ok();
        let up = |address| format!("ip address add {address}/24 dev lan; ip link set lan up; ip link set lo up");
        machine
            .sh(
                0,
                &format!(
                    "ip link add lan type veth peer name lan netns {next}; {}; iptables -P FORWARD DROP",
                    up(MACHINE)
                ),
            )
            .ok();
        machine.sh(1, &up(NEIGHBOUR)).ok();
        machine
    }

    /// Starts a cluster of one, whose ports are at `interface`.
    fn start(&mut self, name: &str, interface: &str, client: &str) {
        let client = client_block(client).replace("\"lo\"", &format!("{interface:?}"));
        let agent = self.cluster.prepare(name, fresh_ip(), &[NO_ACL, &server_block(1, ""), &client].concat());
        agent.netns = Some(self.names[0].clone());
        agent.start();
    }

    /// Runs a script on the machine (0) or its neighbour (1).
    fn sh(&self, on: usize, script: &str) -> Output {
        Output::of(Command::new("nsenter").args([&format!("--net=/run/netns/{}", self.names[on]), "sh", "-ec", script]))
    }

    fn cli(&self, agent: usize, args: &[&str]) -> Output {
        let agent = &self.cluster.agents[agent];
        Output::of(agent.local_command().env("DROVER_ADDR", agent.url()).args(args))
    }

    /// The id of the allocation of `j`, once it has this status.
    #[track_caller]
    fn await_status(&self, agent: usize, status: &str) -> String {
        until_some(&format!("j is {status}"), || {
            let allocs: Value = serde_json::from_str(&self.cli(agent, &["job", "allocs", "-json", "j"]).stdout).ok()?;
            Some(allocs.as_array()?.iter().find(|alloc| alloc["ClientStatus"] == status)?["ID"].as_str()?.to_owned())
        })
    }

    #[track_caller]
    fn run(&self, agent: usize, blocks: &[&str]) -> String {
        self.cluster.write("j.hcl", &job("service", blocks));
        until("the job is taken", || self.cli(agent, &["job", "run", "-detach", "../j.hcl"]).code == 0);
        self.await_status(agent, "running")
    }

    #[track_caller]
    fn stop(&self, agent: usize) {
        until("the job is stopped", || self.cli(agent, &["job", "stop", "-detach", "j"]).code == 0);
        self.await_status(agent, "complete");
    }

    fn inside(&self, alloc: &str, task: &str, script: &str) -> String {
        self.cli(0, &["alloc", "exec", "-task", task, alloc, "sh", "-c", script]).stdout
    }

    /// A UDP socket on the neighbour, which sends to this port of the machine.
    fn udp_sender(&self, port: u16) -> UdpSocket {
        let namespace = fs::File::open(format!("/run/netns/{}", self.names[1])).unwrap();
        let bind = move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            UdpSocket::bind((NEIGHBOUR, 0)).unwrap()
        };
        let socket = std::thread::spawn(bind).join().unwrap();
        socket.connect((MACHINE, port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        socket
    }

    /// The machine's links and firewall rules, and what is mounted for its agents.
    fn leftovers(&self) -> String {
        let listed =
            self.sh(0, "ip -brief link | cut -d' ' -f1; (iptables-save; ip6tables-save) | grep '^-A' || true").ok();
        format!("{listed}{:?}", self.cluster.mounts())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        for name in &self.names {
            let _ = Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

/// Answers every connection to port 80 with `word`.
fn serve(word: &str) -> String {
    format!("exec busybox nc -ll -p 80 -e echo {word}")
}

fn ask(address: &str, port: u16) -> String {
    format!("busybox nc -w 2 {address} {port} </dev/null")
}

fn network(mode: &str, port: u16, more: &str) -> String {
    format!("network {{\n mode = {mode:?}\n port \"web\" {{\n static = {port}\n to = 80\n}}\n{more}\n}}")
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn a_bridged_group_shares_a_loopback_is_reached_at_its_ports_and_reaches_out() {
    let mut machine = Machine::new();
    machine.start("solo", "lan", "");
    let names =
        "hostname = \"web-${NOMAD_ALLOC_INDEX}\"\ndns {\n servers = [\"192.0.2.53\"]\n searches = [\"shop.test\"]\n}";
    let blocks = [
        network("bridge", 8080, names),
        exec_task("web", &serve("served"), "cap_drop = [\"all\"]", ""),
        task("plain", "exec sleep 8331", ""),
    ];
    let alloc = machine.run(0, &blocks.each_ref().map(String::as_str));
    until("a neighbour is served", || machine.sh(1, &ask(MACHINE, 8080)).stdout == "served\n");
    assert_eq!(
        machine.sh(0, &format!("{}; {}", ask(MACHINE, 8080), ask("127.0.0.1", 8080))).stdout,
        "served\nserved\n"
    );
    until("its other task is served", || machine.inside(&alloc, "plain", &ask("127.0.0.1", 80)) == "served\n");
    assert_eq!(machine.inside(&alloc, "web", &ask(MACHINE, 8080)), "served\n");
    let names = "hostname; grep -v options /etc/resolv.conf; grep -c \"$NOMAD_ALLOC_IP_web web-0\" /etc/hosts";
    assert_eq!(machine.inside(&alloc, "web", names), "web-0\nnameserver 192.0.2.53\nsearch shop.test\n1\n");

    // The neighbour has no route to the bridge, so even its refusal can come back only through the machine's address.
    assert!(machine.inside(&alloc, "web", &format!("{} 2>&1", ask(NEIGHBOUR, 9))).contains("refused"));
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn a_group_reaches_only_the_published_ports_of_another_namespace_and_finds_only_its_own_in_dns() {
    let mut machine = Machine::new();
    let before = machine.leftovers();
    let client = client_block("").replace("\"lo\"", "\"lan\"");
    let dns = "addresses { http = \"127.0.0.1\" }\ndns {\n enabled = true\n namespaces = [\"none\"]\n}\n";
    let agent = machine.cluster.prepare("solo", MACHINE.into(), &[NO_ACL, &server_block(1, ""), &client, dns].concat());
    agent.netns = Some(machine.names[0].clone());
    agent.ip = "127.0.0.1".into();
    agent.start();
    let jobs = [("default", "j", 8081), ("shop", "j", 8082), ("shop", "k", 8083), ("bank", "j", 8084)];
    let groups = jobs.map(|(namespace, name, port)| {
        until("the namespace is made", || machine.cli(0, &["namespace", "apply", namespace]).code == 0);
        let blocks =
            [network("bridge", port, ""), nomad_service("api", "web", ""), exec_task("t", &serve("yes"), "", "")];
        let text = job_in(namespace, "service", &blocks.each_ref().map(String::as_str));
        machine.cluster.write("j.hcl", &renamed(&text, name));
        machine.cli(0, &["job", "run", "-detach", "../j.hcl"]).ok();
        until("it is served", || machine.sh(1, &ask(MACHINE, port)).stdout == "yes\n");
        let run = move |machine: &Machine, script: &str| {
            machine.cli(0, &["alloc", "exec", "-namespace", namespace, "-job", name, "sh", "-c", script]).stdout
        };
        let address = until_some("its address", || {
            Some(run(&machine, "printf %s $NOMAD_ALLOC_IP_web")).filter(|address| !address.is_empty())
        });
        (namespace, port, address, run)
    });
    for (own, _, _, run) in &groups {
        for (other, port, address, _) in &groups {
            assert_eq!(run(&machine, &ask(MACHINE, *port)), "yes\n", "{own} to {other}");
            assert_eq!(run(&machine, &ask(address, 80)), if own == other { "yes\n" } else { "" }, "{own} to {other}");
            let lookup = format!("busybox nslookup -type=a -port=4653 api.service.{other}.drover {MACHINE}");
            until(&format!("{own} looks up {other}"), || run(&machine, &lookup).contains("Name:") == (own == other));
        }
    }
    for (namespace, name, _) in jobs {
        machine.cli(0, &["job", "stop", "-detach", "-namespace", namespace, name]).ok();
    }
    until("nothing is left", || machine.leftovers() == before);
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn an_untrusted_task_in_the_host_network_reaches_no_unpublished_port_and_no_link_local_address() {
    const LINK_LOCAL: &str = "169.254.7.2";
    let mut machine = Machine::new();
    machine.sh(0, "ip address add 169.254.7.1/24 dev lan").ok();
    machine.sh(1, &format!("ip address add {LINK_LOCAL}/24 dev lan")).ok();
    let before = machine.leftovers();
    machine.start("solo", "lan", "");
    let bridged = machine.run(0, &[&network("bridge", 8080, ""), &exec_task("t", &serve("yes"), "", "")]);
    until("it is served", || machine.sh(0, &ask(MACHINE, 8080)).stdout == "yes\n");
    let address = machine.inside(&bridged, "t", "printf %s $NOMAD_ALLOC_IP_web");

    machine.cli(0, &["namespace", "apply", "shop"]).ok();
    let jobs = [("default", "trusted"), ("shop", "first"), ("shop", "second")];
    let run = |machine: &Machine, (namespace, name): (&str, &str), script: &str| {
        machine.cli(0, &["alloc", "exec", "-namespace", namespace, "-job", name, "sh", "-c", script]).text()
    };
    for (namespace, name) in jobs {
        let text = job_in(namespace, "service", &[&exec_task("t", "exec sleep 8339", "", "")]);
        machine.cluster.write("j.hcl", &renamed(&text, name));
        machine.cli(0, &["job", "run", "-detach", "../j.hcl"]).ok();
        until("it reaches the published port", || run(&machine, (namespace, name), &ask(MACHINE, 8080)) == "yes\n");
    }
    // Nothing listens at the neighbour's port, so a refusal shows that the packet left the machine.
    let reach = |machine: &Machine, job| {
        [run(machine, job, &ask(&address, 80)) == "yes\n", run(machine, job, &ask(LINK_LOCAL, 9)).contains("refused")]
    };
    assert_eq!(reach(&machine, jobs[0]), [true; 2]);
    assert_eq!(reach(&machine, jobs[1]), [false; 2]);

    machine.sh(0, "iptables -F OUTPUT; iptables -t mangle -F OUTPUT").ok();
    until("the rules are back", || reach(&machine, jobs[1]) == [false; 2]);

    machine.cluster.agent("solo").restart();
    until("first is stopped", || machine.cli(0, &["job", "stop", "-namespace", "shop", "first"]).code == 0);
    until("second answers", || run(&machine, jobs[2], &ask(MACHINE, 8080)) == "yes\n");
    assert_eq!(reach(&machine, jobs[2]), [false; 2]);

    for (namespace, name) in [jobs[0], jobs[2]] {
        machine.cli(0, &["job", "stop", "-detach", "-namespace", namespace, name]).ok();
    }
    machine.stop(0);
    until("nothing is left", || machine.leftovers() == before);
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn the_port_of_an_untrusted_group_is_open_on_every_address_but_loopback() {
    const SECOND: &str = "192.0.2.3";
    let mut machine = Machine::new();
    machine.start("solo", "lan", "");
    until("the namespace is made", || machine.cli(0, &["namespace", "apply", "shop"]).code == 0);
    let blocks = [network("bridge", 8080, ""), exec_task("t", &serve("yes"), "", "")];
    machine.cluster.write("j.hcl", &job_in("shop", "service", &blocks.each_ref().map(String::as_str)));
    machine.cli(0, &["job", "run", "-detach", "../j.hcl"]).ok();
    until("it is served", || machine.sh(0, &ask(MACHINE, 8080)).stdout == "yes\n");
    machine.sh(0, &format!("ip address add {SECOND}/24 dev lan")).ok();
    assert_eq!([0, 1].map(|from| machine.sh(from, &ask(SECOND, 8080)).stdout), ["yes\n"; 2]);
    for loopback in ["127.0.0.1", "127.0.0.2", "0.0.0.0"] {
        assert!(machine.sh(0, &ask(loopback, 8080)).text().contains("refused"), "{loopback}");
    }
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn two_agents_share_a_bridge_and_nothing_is_left_after_a_kill_a_restart_and_a_stop() {
    let mut machine = Machine::new();
    let before = machine.leftovers();
    for (agent, (name, port)) in [("one", 8081), ("two", 8082)].into_iter().enumerate() {
        machine.start(name, "lo", "");
        machine.run(agent, &[&network("bridge", port, ""), &exec_task("t", &serve(name), "", "")]);
    }
    let answers = |machine: &Machine, port, name| machine.sh(0, &ask("127.0.0.1", port)).stdout.trim() == name;
    machine.cluster.agent("one").kill();
    until("both are served", || answers(&machine, 8081, "one") && answers(&machine, 8082, "two"));
    assert_ne!(machine.sh(1, &ask(MACHINE, 8081)).code, 0);

    machine.cluster.agent("one").start();
    machine.stop(0);
    assert!(!answers(&machine, 8081, "one") && answers(&machine, 8082, "two"));
    machine.stop(1);
    assert_eq!(machine.leftovers(), before);
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn a_network_that_no_record_of_an_allocation_names_is_removed() {
    let mut machine = Machine::new();
    let before = machine.leftovers();
    machine.start("solo", "lo", "");
    let alloc = machine.run(0, &[&network("bridge", 8080, ""), &exec_task("t", &serve("x"), "", "")]);
    let networks = machine.cluster.path("solo/data/client/networks");
    machine.cluster.agent("solo").kill();
    let stray = networks.join("00000000-0000-0000-0000-000000000001");
    fs::create_dir(&stray).unwrap();
    fs::copy(networks.join(alloc).join("record.json"), stray.join("record.json")).unwrap();
    machine.cluster.agent("solo").start();
    until("the stray is gone", || !stray.exists());
    until("the group is still served", || machine.sh(0, &ask("127.0.0.1", 8080)).stdout == "x\n");
    machine.stop(0);
    assert_eq!(machine.leftovers(), before);
}

#[test]
#[ignore = "needs root, iptables, busybox and the CNI plugins"]
fn a_cni_network_is_set_up_and_taken_down_by_its_plugins() {
    let mut machine = Machine::new();
    let plugins = r#"{"cniVersion": "0.4.0", "name": "lab", "plugins": [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "dataDir": "@DIR@/leases", "routes": [{"dst": "0.0.0.0/0"}]}},
        {"type": "portmap", "capabilities": {"portMappings": true}}]}"#;
    machine.cluster.write("lab.conflist", plugins);
    machine.start(
        "solo",
        "lan",
        &format!("cni_path = \"/usr/lib/cni\"\ncni_config_dir = {:?}", machine.cluster.path("")),
    );
    let alloc = machine.run(
        0,
        &[
            &network("cni/lab", 8080, "cni { args = { IP = \"10.77.0.9\" } }"),
            &exec_task("t", &serve("plugged"), "", ""),
        ],
    );
    until("it is served", || machine.sh(0, &ask(MACHINE, 8080)).stdout == "plugged\n");
    assert_eq!(machine.inside(&alloc, "t", "echo $NOMAD_ALLOC_ADDR_web"), "10.77.0.9:80\n");
    machine.stop(0);
    assert!(!machine.leftovers().contains("10.77.0.9") && !machine.cluster.path("leases/lab/10.77.0.9").exists());

    machine
        .cluster
        .write("j.hcl", &job("service", &[&network("cni/other", 8080, ""), &exec_task("t", "true", "", "")]));
    assert!(machine.cli(0, &["job", "run", "../j.hcl"]).text().contains("network mode \"cni/other\""));
}

#[test]
#[ignore = "needs root, iptables, busybox and Docker"]
fn a_container_reaches_an_exec_sidecar_over_localhost_and_shares_a_volume_with_it() {
    let mut node = DockerNode::new("");
    let mut machine = Machine::new();
    let before = machine.leftovers();
    machine.start("solo", "lo", &format!("host_volume \"shelf\" {{ path = {:?} }}", node.path("root")));
    // Point the fixture at this agent, so that dropping it removes these containers.
    node.node_id = until_some("the node is known", || {
        let nodes: Value = serde_json::from_str(&machine.cli(0, &["node", "status", "-json"]).stdout).ok()?;
        Some(nodes[0]["ID"].as_str()?.to_owned())
    });
    let mount = "volume_mount {\n volume = \"v\"\n destination = \"/shelf\"\n}";
    let beside = format!("lifecycle {{\n hook = \"prestart\"\n sidecar = true\n}}\n{mount}");
    let sidecar = exec_task("side", "echo shelved >/shelf/word; exec busybox nc -ll -p 81 -e echo beside", "", &beside);
    let script = format!(
        "until busybox nc localhost 81 </dev/null; do sleep 0.05; done 2>&-; cat /shelf/word; {}",
        serve("boxed")
    );
    let container = node.task(&script, "", &format!("kill_signal = \"SIGKILL\"\n{mount}"));
    let alloc =
        machine.run(0, &[&network("bridge", 8080, ""), "volume \"v\" { source = \"shelf\" }", &sidecar, &container]);
    until("the container is served", || machine.sh(0, &ask("127.0.0.1", 8080)).stdout == "boxed\n");
    until("it has heard", || machine.cli(0, &["alloc", "logs", &alloc, "t"]).stdout == "beside\nshelved\n");

    machine.cluster.agent("solo").restart();
    machine.stop(0);
    until("no container is left", || node.containers().is_empty());
    assert_eq!(machine.leftovers(), before);
}

/// Answers each datagram to `port` with `word`.
fn udp_echo(port: u16, word: &str) -> String {
    let answer = format!("s.sendto(b\"{word}\", s.recvfrom(9)[1])");
    format!("exec python3 -c 'import socket\ns = socket.socket(2, 2)\ns.bind((\"\", {port}))\nwhile 1: {answer}'")
}

#[track_caller]
fn await_echo(sender: &UdpSocket, word: &str) {
    until(&format!("the answer {word:?}"), || {
        let mut answer = [0; 9];
        let length = sender.send(b"?").and_then(|_| sender.recv(&mut answer));
        length.is_ok_and(|length| &answer[..length] == word.as_bytes())
    });
}

#[test]
#[ignore = "needs root, iptables and Python"]
fn a_steady_udp_sender_follows_a_port_from_one_holder_to_the_next() {
    let mut machine = Machine::new();
    // Connection tracking stays on between the groups, as on any machine with a firewall.
    machine.sh(0, "iptables -t nat -A OUTPUT -p tcp --dport 1 -j DNAT --to-destination 127.0.0.1").ok();
    machine.start("solo", "lan", "");
    let sender = machine.udp_sender(8080);
    sender.send(b"?").unwrap();
    let pace = "update { min_healthy_time = \"0s\" }";
    for word in ["first", "second"] {
        machine.run(0, &[pace, &network("bridge", 8080, ""), &task("t", &udp_echo(80, word), "")]);
        await_echo(&sender, word);
    }
    machine.run(0, &[pace, &network("host", 8080, "").replace("to = 80", ""), &task("t", &udp_echo(8080, "host"), "")]);
    await_echo(&sender, "host");
    machine.stop(0);
}

#[test]
#[ignore = "needs root, iptables, busybox and Python"]
fn firewall_rules_come_back_after_a_flush_whichever_agent_or_release_added_them() {
    let mut machine = Machine::new();
    let before = machine.leftovers();
    machine.start("solo", "lan", "");
    let tasks = [task("tcp", &serve("yes"), ""), task("udp", &udp_echo(80, "yes"), "")].concat();
    let alloc = machine.run(0, &[&network("bridge", 8080, ""), &tasks]);
    let await_service =
        |machine: &Machine| until("it is served", || machine.sh(1, &ask(MACHINE, 8080)).stdout == "yes\n");
    await_service(&machine);
    let rules = machine.leftovers();
    for table in ["nat", "filter", "mangle"] {
        machine.sh(0, &format!("iptables -t {table} -F")).ok();
        until(&format!("{table} is repaired"), || machine.leftovers() == rules);
    }

    for is_of_last_release in [false, true] {
        machine.cluster.agent("solo").kill();
        if is_of_last_release {
            let file = format!("solo/data/client/networks/{alloc}/record.json");
            let mut record: Value = serde_json::from_str(&machine.cluster.read(&file)).unwrap();
            record[1].as_object_mut().unwrap().remove("published").unwrap();
            machine.cluster.write(&file, &record.to_string());
        }
        machine.sh(0, "iptables -F; iptables -t nat -F").ok();
        let sender = machine.udp_sender(8080);
        sender.send(b"?").unwrap();
        machine.cluster.agent("solo").start();
        await_service(&machine);
        await_echo(&sender, "yes");
        // The last release had no rules in `mangle`, and its groups get none.
        assert_eq!(machine.leftovers() == rules, !is_of_last_release);
    }
    machine.stop(0);
    assert_eq!(machine.leftovers(), before);
}

#[test]
#[ignore = "needs root, iptables and busybox"]
fn why_and_doctor_say_why_a_published_port_does_not_answer() {
    let mut machine = Machine::new();
    machine.start("solo", "lan", "");
    let await_why = |code, words: &str| {
        until(words, || {
            let why = machine.cli(0, &["why", "j"]);
            why.code == code && why.stdout.contains(words)
        });
    };
    let run = |script: &str| {
        machine.run(0, &["update { min_healthy_time = \"0s\" }", &network("bridge", 8080, ""), &task("t", script, "")])
    };
    run("exec sleep 8341");
    await_why(2, "port \"web\" (192.0.2.1:8080) does not answer: nothing listens on port 80");
    assert!(machine.cli(0, &["doctor"]).stdout.contains("nothing listens on port 80"));
    let json: Value = serde_json::from_str(&machine.cli(0, &["why", "-json", "j"]).stdout).unwrap();
    assert_eq!(json["silent_ports"][0]["Fault"], "NotListening");
    run("exec busybox httpd -f -p 127.0.0.1:80");
    await_why(2, "only at localhost");
    run(&serve("yes"));
    await_why(0, "is running");
    assert!(machine.cli(0, &["doctor"]).stdout.contains("1 published port answers"));

    machine.sh(0, "iptables -A OUTPUT -d 172.26.64.0/20 -p tcp -j REJECT").ok();
    await_why(2, "the node's firewall lets no connection through");
    machine.cli(0, &["doctor"]).assert_exit(2, &["the node's firewall lets no connection through"]);
    machine.stop(0);
}

#[test]
#[ignore = "needs root, iptables and the CNI plugins"]
fn a_cni_plugins_version_and_resolver_settings_are_used() {
    let mut machine = Machine::new();
    let plugins = r#"{"cniVersion": "0.4.0", "name": "lab", "type": "ptp",
        "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "dataDir": "@DIR@/leases"},
        "dns": {"nameservers": ["10.77.0.53"], "search": ["lab.test"], "options": ["ndots:2"]}}"#;
    machine.cluster.write("lab.conf", plugins);
    let own = machine.cluster.path("plugins");
    fs::create_dir(&own).unwrap();
    fs::write(own.join("mock"), "#!/bin/sh\necho 'CNI mock plugin v1.5.1' >&2\n").unwrap();
    fs::set_permissions(own.join("mock"), fs::Permissions::from_mode(0o755)).unwrap();
    let settings =
        format!("cni_path = \"/usr/lib/cni:{}\"\ncni_config_dir = {:?}", own.display(), machine.cluster.path(""));
    machine.start("solo", "lan", &settings);
    let rule = "constraint {\n attribute = \"${attr.plugins.cni.version.mock}\"\n semver = \">= 1.5.0\"\n}";
    let network = network("cni/lab", 8080, "dns { searches = [\"own.test\"] }");
    let alloc = machine.run(0, &[rule, &network, &exec_task("t", "exec sleep 8342", "", "")]);
    let expected = "nameserver 10.77.0.53\nsearch own.test\noptions ndots:2\n";
    assert_eq!(machine.inside(&alloc, "t", "cat /etc/resolv.conf"), expected);
    machine.stop(0);
}

#[test]
#[ignore = "needs root, iptables and dig"]
fn dns_on_all_addresses_answers_from_the_one_that_was_asked() {
    for all in ["0.0.0.0", "::"] {
        let mut machine = Machine::new();
        machine.sh(0, "ip address add 192.0.2.7/24 dev lan").ok();
        let more = format!(
            "addresses {{ http = \"127.0.0.1\" }}\ndns {{ enabled = true }}\n\
             advertise {{\n http = \"127.0.0.1\"\n rpc = {MACHINE:?}\n}}\n"
        );
        let settings = [NO_ACL, &server_block(1, ""), &client_block(""), &more].concat();
        let agent = machine.cluster.prepare("solo", all.into(), &settings);
        agent.netns = Some(machine.names[0].clone());
        agent.ip = "127.0.0.1".into();
        agent.start();
        machine.run(0, &[&nomad_service("web", 81, "address = \"192.0.2.9\""), &task("t", "exec sleep 8343", "")]);
        let dig = |words: &str| machine.sh(1, &format!("dig -p 4653 +tries=1 +time=1 {words}")).stdout;
        for asked in [MACHINE, "192.0.2.7"] {
            until(asked, || dig(&format!("@{asked} +short web.service.drover")) == "192.0.2.9\n");
        }
        assert_eq!(dig("@192.0.2.7 +short _web._tcp.service.drover SRV"), "1 1 81 c0000209.addr.drover.\n");
        for (name, status) in [("_tcp.service.drover", "NOERROR"), ("_web._v2.service.drover", "NXDOMAIN")] {
            let answer = dig(&format!("@192.0.2.7 {name} SRV"));
            assert!(answer.contains(status) && answer.contains("SOA\tdrover."), "{answer}");
        }
    }
}
