//! What earlier releases stored still opens, with nothing lost. `stored/record` made the files, each with the release of its format.

use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::acl::User;
use crate::support::jobspec::{job, task};
use crate::support::{Cluster, Output, client_block, fresh_ip, server_block, until};

const FORMATS: RangeInclusive<u32> = 1..=3;
const OWNER: &str = "00000000-0000-4000-8000-000000000001";

fn stored(format: u32, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/it/stored/format-{format}/{name}"))
}

fn cli(cluster: &Cluster, args: &[&str]) -> Output {
    cluster.cli_as(OWNER, args)
}

fn owner(cluster: &Cluster) -> User<'_> {
    User::new(cluster.live(), OWNER.into())
}

#[track_caller]
fn get(cluster: &Cluster, path: &str) -> Value {
    owner(cluster).get(path)
}

fn assert_intact(cluster: &Cluster) {
    until("the agent answers", || owner(cluster).status("/v1/jobs") == 200);
    let versions = get(cluster, "/v1/job/web/versions")["Versions"].clone();
    let script = |version: usize| versions[version]["TaskGroups"][0]["Tasks"][0]["Config"]["args"][1].clone();
    assert_eq!([script(0), script(1)], ["exec sleep 8102", "exec sleep 8101"]);
    assert!(get(cluster, "/v1/job/web/submission?version=0")["Source"].as_str().unwrap().contains("sleep 8101"));
    assert_eq!(get(cluster, "/v1/job/once")["Outcome"], "succeeded");
    assert_eq!(get(cluster, "/v1/job/stopped")["Stop"], true);
    assert!(cli(cluster, &["why", "nowhere"]).stdout.contains("elsewhere"));
    assert_eq!(get(cluster, "/v1/var/app/db")["Items"]["password"], "swordfish");
    assert_eq!(get(cluster, "/v1/namespace/team")["Description"], "Another team's");
    assert!(get(cluster, "/v1/acl/policy/readers")["Rules"].as_str().unwrap().contains("team"));
    assert_eq!(get(cluster, "/v1/acl/token/self")["Type"], "management");
    assert!(cli(cluster, &["fleet", "cat", "hello.service"]).ok().contains("/bin/sleep 8104"));
}

/// Format 1 had no launches, and its files hold no pools or volumes.
fn assert_later_records_intact(cluster: &Cluster) {
    assert_eq!(get(cluster, "/v1/node/pool/edge")["Description"], "Far away");
    assert_eq!(get(cluster, "/v1/job/yearly")["Periodic"]["Specs"][0], "0 0 29 2 *");
    for parent in ["yearly", "mail"] {
        assert_eq!(get(cluster, &format!("/v1/jobs?prefix={parent}/"))[0]["Outcome"], "succeeded");
    }
    let again = cli(cluster, &["job", "dispatch", "-detach", "-meta", "to=ann", "-idempotency-token=first", "mail"]);
    assert!(again.ok().contains("was already dispatched"));

    let volume = get(cluster, "/v1/volumes")[0].clone();
    assert_eq!([&volume["Name"], &volume["Parameters"]["mode"]], ["rows", "0750"]);
    let claims = get(cluster, "/v1/volumes/claims?job_id=db");
    let mut claimed: Vec<_> =
        claims.as_array().unwrap().iter().map(|claim| [&claim["Kind"], &claim["VolumeID"]]).collect();
    claimed.sort_by_key(|[kind, _]| kind.as_str());
    assert_eq!(json!(claimed), json!([["disk", ""], ["volume", volume["ID"]]]));
}

/// A volume can be `disposable` from format 3 on.
fn assert_raised(cluster: &Cluster, format: u32) {
    let volume = "volume \"v\" {\n source = \"absent\"\n disposable = true\n}";
    cluster.write("new.hcl", &job("service", &[volume, &task("t", "true", "")]));
    until("the format is raised", || cli(cluster, &["job", "run", "-detach", "new.hcl"]).code == 0);
    if format >= 2 {
        assert_later_records_intact(cluster);
    }
}

#[test]
fn a_data_directory_of_each_format_opens_and_its_work_goes_on() {
    for format in FORMATS {
        open_data_dir(format);
    }
}

fn open_data_dir(format: u32) {
    let mut cluster = Cluster::new();
    let agent = cluster.prepare("solo", fresh_ip(), &[server_block(1, ""), client_block("")].concat());
    let archive = flate2::read::GzDecoder::new(File::open(stored(format, "data.tar.gz")).unwrap());
    tar::Archive::new(archive).unpack(&agent.dir).unwrap();
    agent.start();
    assert_intact(&cluster);

    // The archive has no running tasks, so this is a start after a reboot.
    until("the service runs again", || cluster.processes("8102").len() == 1);
    assert_eq!(get(&cluster, "/v1/nodes").as_array().unwrap().len(), 1);
    let runs = get(&cluster, "/v1/job/once/allocations");
    assert_eq!(runs.as_array().unwrap().len(), 1);
    assert_eq!(cli(&cluster, &["alloc", "logs", runs[0]["ID"].as_str().unwrap()]).ok(), "ran once\n");
    assert_raised(&cluster, format);

    cluster.agent("solo").restart();
    assert_intact(&cluster);
}

#[test]
fn a_snapshot_of_each_format_is_restored() {
    for format in FORMATS {
        restore_snapshot(format);
    }
}

fn restore_snapshot(format: u32) {
    let mut cluster = Cluster::new();
    cluster.add("solo", &server_block(1, ""));
    cluster.leader();
    cluster.write("token", OWNER);
    cluster.cli(&["acl", "bootstrap", "token"]).ok();
    fs::copy(stored(format, "backup.snap"), cluster.path("backup.snap")).unwrap();
    cli(&cluster, &["operator", "snapshot", "restore", "backup.snap"]).ok();
    assert_intact(&cluster);
    assert_raised(&cluster, format);
}
