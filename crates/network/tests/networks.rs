//! Real networks, each test in a network namespace of its own that stands for the machine.

#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use drover_model::AllocId;
use drover_model::isolation::Isolation;
use drover_network::{NetworkSpec, Networks, PortMapping, internal_subnets};
use rustix::thread::UnshareFlags;

/// Runs `test` on a thread in a new network namespace, which the threads and programs that it starts inherit.
fn on_own_machine(test: impl AsyncFnOnce(&Path) + Send + 'static) {
    let run = || {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let dir = tempfile::tempdir().unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test(dir.path()));
    };
    std::thread::spawn(run).join().unwrap();
}

fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn alloc(number: u8) -> AllocId {
    format!("00000000-0000-4000-8000-{number:012x}").parse().unwrap()
}

fn spec(mode: &str, job_namespace: &str) -> NetworkSpec {
    NetworkSpec {
        mode: mode.into(),
        ports: vec![PortMapping { host_ip: [127, 0, 0, 1].into(), host_port: 8080, container_port: 80 }],
        is_trusted: job_namespace == "default",
        job_namespace: job_namespace.into(),
        region: "global".into(),
        job_id: "a;b".into(),
        group: "web".into(),
        cni_args: Vec::new(),
    }
}

#[test]
#[ignore = "needs root, iproute2 and iptables"]
fn bridges_are_built_adopted_and_removed_with_their_last_group() {
    on_own_machine(async |dir| {
        let config = Isolation::default();
        let bridge = &config.bridge_name;
        let networks = Networks::new(dir, &Isolation::default());
        for (number, job_namespace) in [(1, "default"), (2, "default"), (3, "other")] {
            networks.create(alloc(number), &spec("bridge", job_namespace), &config).await.unwrap();
        }
        let first = networks.get(alloc(1));
        let address = first.address().unwrap();
        let inside = sh(&format!("nsenter --net={} sh -c 'ip -br address; ip route'", first.path().display()));
        assert!(inside.contains(&format!("{address}/")) && inside.contains("default via"), "{inside}");
        assert_eq!(sh(&format!("ip -d link show master {bridge}")).matches("hairpin on").count(), 2);
        assert!(sh("ip route").contains(&format!("{address} dev {bridge} scope link src ")));
        assert!(sh("iptables-save").contains(&format!("--to-destination {address}:80")));

        let adopted = Networks::new(dir, &Isolation::default());
        assert_eq!(adopted.job_namespace_at(address).as_deref(), Some("default"));
        adopted.create(alloc(1), &spec("bridge", "default"), &config).await.unwrap();
        assert_eq!(first.address(), Some(address));

        adopted.remove(alloc(1)).await.unwrap();
        assert!(!sh("ip route").contains(&format!("{address} dev")));
        assert_eq!(sh(&format!("ip -br link show master {bridge}")).lines().count(), 1);
        for number in [2, 3] {
            adopted.remove(alloc(number)).await.unwrap();
        }
        assert_eq!(sh("ip -br link show type bridge; ip -br link show type veth; ip route"), "");
        assert!(!sh("iptables-save").contains("drover"));
        assert_eq!(adopted.allocs().count(), 0);
    });
}

#[test]
#[ignore = "needs root, iproute2 and iptables"]
fn a_subnet_that_another_interface_has_is_refused() {
    on_own_machine(async |dir| {
        let config = Isolation::default();
        sh(&format!("ip link add lan type bridge; ip address add {}/32 dev lan", config.bridge_subnet.0));
        let networks = Networks::new(dir, &Isolation::default());
        let refusal = networks.create(alloc(1), &spec("bridge", "default"), &config).await.unwrap_err();
        networks.remove(alloc(1)).await.unwrap();
        assert!(refusal.to_string().starts_with("the interface lan uses "), "{refusal}");
    });
}

#[test]
#[ignore = "needs root and iptables"]
fn a_cni_plugin_is_called_to_add_and_to_delete() {
    on_own_machine(async |dir| {
        let log = dir.join("log");
        let script = format!(
            "#!/bin/sh\necho \"$CNI_COMMAND $CNI_ARGS $(cat)\" >>{}\necho '{}'\n",
            log.display(),
            r#"{"ips": [{"address": "2001:db8::2/64"}, {"address": "192.0.2.2/24"}]}"#
        );
        fs::write(dir.join("mock"), script).unwrap();
        fs::set_permissions(dir.join("mock"), fs::Permissions::from_mode(0o755)).unwrap();
        let file = r#"{"name": "lan", "cniVersion": "1.0.0", "type": "mock", "capabilities": {"portMappings": true},
            "drover.allowed_namespaces": ["shop"]}"#;
        fs::write(dir.join("lan.conf"), file).unwrap();
        let config = Isolation { cni_path: vec![dir.into()], cni_config_dir: dir.into(), ..Isolation::default() };

        let networks = Networks::new(dir, &Isolation::default());
        let port = PortMapping { host_ip: [192, 0, 2, 1].into(), host_port: 8080, container_port: 80 };
        let untrusted = NetworkSpec { ports: vec![port], ..spec("cni/lan", "shop") };
        networks.create(alloc(1), &untrusted, &config).await.unwrap();
        let address = networks.get(alloc(1)).address();
        let rules = sh(&format!("nsenter --net={} iptables-save", networks.get(alloc(1)).path().display()));
        networks.remove(alloc(1)).await.unwrap();
        assert_eq!(address, Some([192, 0, 2, 2].into()));
        assert!(rules.contains("-A OUTPUT -d 169.254.0.0/16 -p tcp"), "{rules}");
        let calls = fs::read_to_string(log).unwrap();
        let (add, delete) = calls.split_once('\n').unwrap();
        assert!(add.starts_with("ADD IgnoreUnknown=true;") && add.contains(r#""hostPort":8080"#), "{add}");
        assert!(add.contains(r#""hostIP":"192.0.2.1""#) && !add.contains("NOMAD_JOB_ID"), "{add}");
        assert!(delete.starts_with("DEL ") && delete.contains("prevResult"), "{delete}");
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_subnets_of_bridges_and_of_routed_veths_are_internal_and_the_lans_is_not() {
    on_own_machine(async |_| {
        sh("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
            ip link add ptp up type veth peer name inside; ip route add 10.77.0.9/32 dev ptp
            ip link add lan up type veth peer name switch; ip address add 192.0.2.1/24 dev lan");
        let mut subnets: Vec<_> = internal_subnets().await.unwrap().iter().map(ToString::to_string).collect();
        subnets.retain(|subnet| !subnet.starts_with("fe80"));
        subnets.sort();
        assert_eq!(subnets, ["10.77.0.9/32", "172.17.0.0/16"]);
    });
}

fn inside<T: Send>(namespace: &Path, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        rustix::thread::move_into_link_name_space(File::open(namespace).unwrap().as_fd(), None).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// The "cloud" is one more network namespace behind the test's machine, which has no link to anything real.
#[test]
#[ignore = "needs root, iproute2 and iptables"]
fn only_a_trusted_group_or_container_reaches_a_link_local_service_but_all_reach_its_dns() {
    const SERVICE: &str = "169.254.77.2";
    on_own_machine(async |dir| {
        let networks = Networks::new(dir, &Isolation::default());
        let specs =
            [("none", "cloud"), ("bridge", "default"), ("bridge", "shop"), ("none", "trusted"), ("none", "shop")];
        for (number, (mode, job_namespace)) in (0..).zip(specs) {
            networks.create(alloc(number), &spec(mode, job_namespace), &Isolation::default()).await.unwrap();
        }
        let path = |number| networks.get(alloc(number)).path();
        for (number, link, subnet) in [(0, "lan", "169.254.77"), (3, "drd0123", "10.3.0"), (4, "drdx0123", "10.4.0")] {
            let path = path(number).display().to_string();
            sh(&format!(
                "ip link add {link} up type veth peer name eth0 netns {path}; ip address add {subnet}.1/24 dev {link}
                nsenter --net={path} sh -ec 'ip link set eth0 up; ip address add {subnet}.2/24 dev eth0
                ip route add default via {subnet}.1'"
            ));
        }
        for _ in 0..2 {
            networks.restrict(alloc(2)).await.unwrap();
        }
        assert_eq!(sh("iptables-save").matches("-d 169.254.0.0/16 -i drdx+").count(), 1);

        let _listeners = inside(&path(0), || [53, 80].map(|port| TcpListener::bind((SERVICE, port)).unwrap()));
        let connect = |number, port, seconds| {
            let address = SocketAddr::new(SERVICE.parse().unwrap(), port);
            inside(&path(number), || TcpStream::connect_timeout(&address, Duration::from_secs(seconds)))
        };
        let allowed = [(1, 80), (2, 53), (3, 80), (4, 53)].map(|(number, port)| connect(number, port, 60).is_ok());
        let blocked = [2, 4].map(|number| connect(number, 80, 1).err().map(|error| error.kind()));
        for number in 0..5 {
            networks.remove(alloc(number)).await.unwrap();
        }
        assert_eq!(allowed, [true; 4]);
        assert_eq!(blocked, [Some(ErrorKind::TimedOut); 2]);
    });
}

/// `cni0` stands for a bridge that a CNI plugin made. Each end has a listener on port 80, which is not published.
#[test]
#[ignore = "needs root, iproute2 and iptables"]
fn an_untrusted_group_neither_reaches_a_network_that_others_made_nor_escapes_after_a_flush() {
    on_own_machine(async |dir| {
        let config = Isolation::default();
        let networks = Networks::new(dir, &config);
        for (number, (mode, job_namespace)) in (0..).zip([("none", "lab"), ("bridge", "default"), ("bridge", "shop")]) {
            let spec = NetworkSpec { ports: Vec::new(), ..spec(mode, job_namespace) };
            networks.create(alloc(number), &spec, &config).await.unwrap();
        }
        let path = |number| networks.get(alloc(number)).path();
        let lab = path(0).display().to_string();
        sh(&format!(
            "ip link add cni0 up type bridge; ip address add 10.5.0.1/24 dev cni0
            ip link add port up master cni0 type veth peer name eth0 netns {lab}
            nsenter --net={lab} sh -ec 'ip link set eth0 up; ip address add 10.5.0.2/24 dev eth0
            ip route add default via 10.5.0.1'"
        ));
        let _listener = inside(&path(0), || TcpListener::bind("10.5.0.2:80").unwrap());
        let reaches = |number, seconds| {
            let address = SocketAddr::from(([10, 5, 0, 2], 80));
            inside(&path(number), || TcpStream::connect_timeout(&address, Duration::from_secs(seconds)).is_ok())
        };
        networks.restrict(alloc(2)).await.unwrap();
        let at_first = [reaches(1, 60), reaches(2, 1)];

        sh("iptables -t mangle -F");
        let after_flush = reaches(2, 60);
        let adopted = Networks::new(dir, &config);
        let is_repaired = async {
            while !sh("iptables-save").contains("-d 10.5.0.0/24 -i drnx+") {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            never = adopted.watch_firewall() => match never {},
            repaired = tokio::time::timeout(Duration::from_secs(60), is_repaired) => repaired.unwrap(),
        }
        let after_repair = reaches(2, 1);
        for number in 0..3 {
            adopted.remove(alloc(number)).await.unwrap();
        }
        assert_eq!((at_first, after_flush, after_repair), ([true, false], true, false));
        assert!(!sh("iptables-save; ip6tables-save").contains("drover-"));
    });
}
