//! The Debian package, and the systemd unit in it.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::support::jobspec::shell_job;
use crate::support::systemd::Systemd;
use crate::support::{
    Cluster, DROVER, NO_ACL, Output, RAW_EXEC_ONLY, client_block, fresh_ip, server_block, until, until_some,
};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// Starts the unit, and restarts it when a file asks for that.
const OPERATOR: &str = r#"
set -e
cp drover.service "$XDG_RUNTIME_DIR/systemd/user"
systemctl --user daemon-reload
systemctl --user start drover
systemctl --user show --value -p MainPID drover > first
until [ -e restart ]; do sleep 0.05; done
systemctl --user restart drover
systemctl --user show --value -p MainPID drover > second
exec sleep 600
"#;

#[test]
fn completions_and_man_pages_have_the_listed_commands_and_no_others() {
    let cluster = Cluster::new();
    cluster.write("drover.bash", &cluster.cli(&["completion", "bash"]).ok());
    let completed = |line: &str| {
        let ask = r#". "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _drover drover "${*: -1}" "${*: -2:1}"; echo "${COMPREPLY[*]}""#;
        Output::of(Command::new("bash").args(["-c", ask]).arg(cluster.path("drover.bash")).args(line.split(' '))).ok()
    };
    assert_eq!(completed("drover doc"), "doctor\n");
    assert_eq!(completed("drover job run --det"), "--detach\n");
    assert_eq!(completed("drover keep"), "\n");

    cluster.cli(&["manual", "man"]).ok();
    assert!(cluster.read("man/drover-job-run.1").contains("Return as soon as the job is stored"));
    assert!(!cluster.path("man/drover-keeper.1").exists());
}

#[test]
fn once_an_agent_tells_systemd_that_it_is_ready_its_first_token_can_be_made() {
    let mut cluster = Cluster::new();
    let path = cluster.path("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let agent = cluster.prepare("solo", fresh_ip(), &server_block(1, ""));
    agent.env.push(("NOTIFY_SOCKET".into(), path.display().to_string()));
    agent.start();

    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
    assert!(cluster.cli(&["acl", "bootstrap"]).ok().contains("Secret ID"));
}

#[test]
#[ignore = "needs root, dpkg-dev, systemd and dbus-daemon"]
fn the_package_runs_a_job_and_under_its_unit_tasks_outlive_a_restart() {
    let mut cluster = Cluster::new();
    let mut build = Command::new(format!("{PROJECT}/scripts/build-deb"));
    let package = Output::of(build.arg(DROVER).arg(cluster.path("")).env("DPKG_DEB_COMPRESSOR_TYPE", "none")).ok();
    let root = cluster.path("root");
    Output::of(Command::new("dpkg-deb").args(["--extract", package.trim()]).arg(&root)).ok();
    for file in ["man/man1/drover.1.gz", "bash-completion/completions/drover", "zsh/vendor-completions/_drover"] {
        assert!(root.join("usr/share").join(file).is_file(), "{file}");
    }
    let mut up = Command::new(root.join("usr/bin/drover"));
    up.env_clear().env("HOME", &root).env("CONSUL_HTTP_ADDR", format!("unix://{}/none", root.display()));
    cluster.write("up.hcl", &format!("bind_addr = {:?}\nclient {{\n{RAW_EXEC_ONLY}}}", fresh_ip()));
    up.args(["up", "-config"])
        .arg(cluster.path("up.hcl"))
        .arg(root.join("usr/share/doc/drover/examples/hello.nomad.hcl"));
    assert!(Output::of(&mut up).ok().contains("Hello from"));

    // The sample settings stay, and a later file returns the agent its own directory and address.
    let agent = cluster.prepare("solo", fresh_ip(), &[NO_ACL, &client_block(RAW_EXEC_ONLY)].concat());
    let consul = format!("consul {{ address = \"unix://{}/none\" }}", root.display());
    fs::write(root.join("etc/drover.d/test.hcl"), fs::read_to_string(agent.dir.join("agent.hcl")).unwrap() + &consul)
        .unwrap();
    let unit = fs::read_to_string(root.join("lib/systemd/system/drover.service")).unwrap();
    let moved = |unit: String, path| unit.replace(path, &format!("{}{path}", root.display()));
    fs::write(agent.dir.join("drover.service"), ["/usr/bin/drover", "/etc/drover.d"].into_iter().fold(unit, moved))
        .unwrap();
    let _machine = Systemd::start(agent, &["sh", "-c", OPERATOR]);

    let agent = &cluster.agents[0];
    let is_well = || agent.try_get("/v1/agent/health").is_some_and(|health| health["client"]["ok"] == true);
    until("the agent is well", is_well);
    let script = format!("until [ -e {} ]; do sleep 0.05; done; echo survived", cluster.path("end").display());
    agent.put("/v1/jobs", &shell_job("long", "batch", 1, &script));
    let task = until_some("the task starts", || cluster.processes(&script).first().copied());

    cluster.write("solo/restart", "");
    until("the agent is restarted", || !cluster.read("solo/second").is_empty() && is_well());
    assert_ne!(cluster.read("solo/first"), cluster.read("solo/second"));
    assert!(cluster.processes(&script).contains(&task));
    cluster.write("end", "");
    agent.await_json("/v1/job/long", |job| job["Outcome"] == "succeeded");
    let allocs = agent.get("/v1/job/long/allocations");
    assert_eq!(allocs[0]["TaskStates"]["t"]["Restarts"], 0);
    let logs = format!("/v1/client/fs/logs/{}?task=t&type=stdout&plain=true", allocs[0]["ID"].as_str().unwrap());
    assert_eq!(agent.request("GET", &logs, &[], b"").1, "survived\n");
}
