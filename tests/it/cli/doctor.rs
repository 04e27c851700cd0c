//! `drover doctor`, on machines and clusters that are well and that are not.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use serde_json::Value;

use crate::support::{Cluster, NO_ACL, Output, RAW_EXEC_ONLY, fresh_ip, server_block, until, until_some};

/// The exit code, and each finding as `LEVEL CHECK: FOUND`.
fn run_doctor(cluster: &Cluster, flags: &[&str]) -> (i32, String) {
    let mut doctor = cluster.command(&[&["doctor", "-json"], flags].concat());
    doctor.env("DOCKER_HOST", format!("unix://{}", cluster.path("docker.sock").display()));
    let Output { code, stdout, stderr } = Output::of(&mut doctor);
    let report: Value = serde_json::from_str(&stdout).unwrap_or_else(|_| panic!("{stderr}"));
    let line = |finding: &Value| {
        assert_eq!(finding["Level"] == "ok", finding["Remedy"].is_null(), "{finding}");
        let [level, check, found] = ["Level", "Check", "Found"].map(|field| finding[field].as_str().unwrap());
        format!("{level} {check}: {found}\n")
    };
    (code, ["Machine", "Cluster"].iter().flat_map(|part| report[part].as_array().unwrap()).map(line).collect())
}

#[track_caller]
fn assert_finds((code, findings): (i32, String), expected_code: i32, expected: &[&str]) {
    assert!(code == expected_code && expected.iter().all(|each| findings.contains(each)), "{code}\n{findings}");
}

#[test]
fn a_healthy_agent_and_its_machine_pass() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    let expected = [
        "ok settings",
        "ok ports: the agent is running",
        "ok kernel",
        "ok clocks: the agent agrees",
        "note quorum: there is one server",
        "ok certificates: the cluster's authority is valid until",
        "ok nodes: 1 of 1 node is ready",
        "ok drivers: raw_exec works on 1 node",
    ];
    assert_finds(run_doctor(&cluster, &["-config", "solo/agent.hcl"]), 0, &expected);

    cluster.write("docker.hcl", "client { options { \"driver.allowlist\" = \"docker\" } }");
    let with_docker = || run_doctor(&cluster, &["-config", "solo/agent.hcl", "-config", "docker.hcl"]);
    assert_finds(with_docker(), 0, &["note drivers: docker: there is no"]);
    let daemon = UnixListener::bind(cluster.path("docker.sock")).unwrap();
    assert_finds(with_docker(), 0, &["ok drivers: docker: its daemon listens"]);
    drop(daemon);
    until("the dead socket is found", || with_docker().1.contains("warning drivers: docker: cannot use"));
}

#[test]
fn what_would_keep_an_agent_from_starting_is_found_and_nothing_is_made() {
    let mut cluster = Cluster::new();
    let ip = fresh_ip();
    let mut params = rcgen::CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
    cluster.write("old.pem", &params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem());
    let tls = "tls {\n http = true\n cert_file = \"old.pem\"\n key_file = \"key.pem\"\n}\n";
    let url = cluster.prepare("solo", ip.clone(), &[NO_ACL, tls, &server_block(1, "")].concat()).url();
    let _other_program = TcpListener::bind((ip.as_str(), 4647)).unwrap();
    let expected = [
        &format!("ok ports: {ip}:4646 is free"),
        &format!("fault ports: {ip}:4647 is in use"),
        "old.pem expired on 2020-01-01",
        "fault agent: no answer",
    ];
    assert_finds(run_doctor(&cluster, &["-config", "solo/agent.hcl", "-address", &url]), 2, &expected);
    assert!(!cluster.path("solo/data").exists());

    cluster.write("slip.hcl", "data_dri = \"/var/lib/drover\"");
    assert_finds(run_doctor(&cluster, &["-config", "slip.hcl", "-address", &url]), 2, &["fault settings", "data_dir"]);
}

#[test]
fn the_loss_of_one_server_is_a_warning_and_of_two_a_fault() {
    let mut cluster = Cluster::of_servers(3, "");
    let until_found = |cluster: &Cluster, text: &str| {
        until_some(text, || Some(run_doctor(cluster, &[])).filter(|(_, findings)| findings.contains(text)))
    };
    let well = until_found(&cluster, "ok quorum: 3 of 3 servers are up, and 1 more can be lost");
    assert_finds(well, 0, &["ok clocks: server2.global agrees", "warning nodes: there are none"]);
    cluster.agent("server0").kill();
    until_found(&cluster, "warning quorum: 2 of 3 servers are up, and 0 more can be lost");
    cluster.agent("server1").kill();
    assert_eq!(until_found(&cluster, "fault quorum: there is no leader").0, 2);
}
