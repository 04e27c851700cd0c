//! Real PostgreSQL keeps every committed row through an edit, a drain, a killed agent and a lost node.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::support::jobs::{await_why, create_volume};
use crate::support::jobspec::{exec_task, job, on_node};
use crate::support::{Cluster, Output, fresh_ip, until};

const QUICK_LOSS: &str = "min_heartbeat_ttl = \"2s\"\n heartbeat_grace = \"2s\"";
/// An argument of the server, by which its process is known.
const MARKER: &str = "cluster_name=drover-test";

struct Database {
    cluster: Cluster,
    programs: PathBuf,
    address: String,
    committed: usize,
}

impl Database {
    fn submit(&self, version: u32) {
        let settings = format!("-c listen_addresses={} -c unix_socket_directories= -c {MARKER}", self.address);
        let script = format!(
            "PATH={}:$PATH; [ -e /data/PG_VERSION ] || initdb -N -A trust -U test /data; \
             echo 'host all all all trust' >>/data/pg_hba.conf; exec postgres -D /data {settings} # {version}",
            self.programs.display()
        );
        let inner = "volume_mount {\n volume = \"v\"\n destination = \"/data\"\n}\nresources { memory = 512 }\nkill_timeout = \"30s\"";
        let quick = "update { min_healthy_time = \"1s\" }\nrestart { delay = \"1s\" }";
        self.cluster.run_job(&job(
            "service",
            &["volume \"v\" { source = \"pgdata\" }", quick, &exec_task("t", &script, "", inner)],
        ));
    }

    fn query(&self, sql: &str) -> Output {
        let mut psql = Command::new(self.programs.join("psql"));
        Output::of(psql.args(["-XqAt", "-h", &self.address, "-U", "test", "-d", "postgres", "-c", sql]))
    }

    /// Waits for the server on `node`, finds all the rows so far, and commits a thousand more.
    #[track_caller]
    fn check_and_write(&mut self, node: &str, version: u64) {
        let is_current = |alloc: &serde_json::Value| {
            alloc["ClientStatus"] == "running" && alloc["NodeName"] == node && alloc["JobVersion"] == version
        };
        until("the allocation runs", || self.cluster.allocs("j").iter().any(is_current));
        until("the server answers", || self.query("create table if not exists rows (n int)").code == 0);
        assert_eq!(self.cluster.processes(MARKER).len(), 1);
        assert_eq!(self.query("select count(distinct n) from rows").ok().trim(), self.committed.to_string());
        self.query(&format!("insert into rows select generate_series({0} + 1, {0} + 1000)", self.committed)).ok();
        self.committed += 1000;
    }
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn every_committed_row_survives_an_edit_a_drain_a_killed_agent_and_a_lost_node() {
    let versions = std::fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path().join("bin"));
    let programs = versions.filter(|dir| dir.join("postgres").exists()).max().unwrap();
    let mut cluster = Cluster::of_servers(1, QUICK_LOSS);
    let owned = "parameters = { uid = 65534, gid = 65534 }";
    cluster.add_client("first", "");
    create_volume(&cluster, "pgdata", &format!("{owned}\n{}", on_node("first")));
    let mut database = Database { cluster, programs, address: fresh_ip(), committed: 0 };
    database.submit(0);
    database.check_and_write("first", 0);

    // An empty volume of the same name is on another node. No replacement may use it.
    database.cluster.add_client("decoy", "");
    let decoy = create_volume(&database.cluster, "pgdata", &format!("{owned}\n{}", on_node("decoy")));
    database.cluster.add_client("second", "");
    database.submit(1);
    database.check_and_write("first", 1);

    database.cluster.cli(&["node", "drain", "-enable", "-move-volumes", "first"]).ok();
    database.cluster.agent("first").kill();
    database.check_and_write("second", 1);

    database.cluster.agent("second").kill();
    await_why(&database.cluster, "on second, which is down");
    database.query("select 1").ok();
    database.cluster.agent("second").start();
    database.check_and_write("second", 1);

    // The machine loses power: its agent and the server end with no warning.
    database.cluster.agent("second").kill();
    for server in database.cluster.processes(MARKER) {
        kill_process(server, Signal::KILL).unwrap();
    }
    await_why(&database.cluster, "on second, which is down");
    database.cluster.cli(&["system", "gc"]).ok();
    database.cluster.agent("second").start();
    database.check_and_write("second", 1);

    assert_eq!(std::fs::read_dir(decoy).unwrap().count(), 0);
    database.cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    until("the server has stopped", || database.cluster.processes(MARKER).is_empty());
}
