//! Real networks, each test in a network namespace of its own that stands for the machine.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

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
        let networks = Networks::new(dir);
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

        let adopted = Networks::new(dir);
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
        let networks = Networks::new(dir);
        let refusal = networks.create(alloc(1), &spec("bridge", "default"), &config).await.unwrap_err();
        networks.remove(alloc(1)).await.unwrap();
        assert!(refusal.to_string().starts_with("the interface lan uses "), "{refusal}");
    });
}

#[test]
#[ignore = "needs root"]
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
        let file = r#"{"name": "lan", "cniVersion": "1.0.0", "type": "mock", "capabilities": {"portMappings": true}}"#;
        fs::write(dir.join("lan.conf"), file).unwrap();
        let config = Isolation { cni_path: vec![dir.into()], cni_config_dir: dir.into(), ..Isolation::default() };

        let networks = Networks::new(dir);
        let port = PortMapping { host_ip: [192, 0, 2, 1].into(), host_port: 8080, container_port: 80 };
        let untrusted = NetworkSpec { ports: vec![port], ..spec("cni/lan", "shop") };
        networks.create(alloc(1), &untrusted, &config).await.unwrap();
        let address = networks.get(alloc(1)).address();
        networks.remove(alloc(1)).await.unwrap();
        assert_eq!(address, Some([192, 0, 2, 2].into()));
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
