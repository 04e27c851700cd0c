//! Agents of the last release and of this tree run as one cluster, while they are replaced one at a time.

use std::path::{Path, PathBuf};

use drover_model::Format;
use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use crate::support::jobspec::shell_job;
use crate::support::{Cluster, DROVER, Output, RAW_EXEC_ONLY, until, until_some};

/// Names the binary of the last release. `scripts/test-all` builds it and sets this.
const RELEASED_BINARY: &str = "DROVER_TEST_RELEASED_BINARY";
const SERVERS: [&str; 3] = ["server0", "server1", "server2"];
const CLIENTS: [&str; 2] = ["early", "late"];
/// The argument of the tasks that must run throughout.
const MARKER: &str = "8901";

/// Job files that only the newest format can hold. Each is refused while an old server remains, and accepted after.
const NEW_FORMAT_JOBS: &[&str] = &[r#"job "cache" {
  group "g" {
    volume "v" {
      source     = "absent"
      disposable = true
    }
    task "t" {
      driver = "raw_exec"
      config { command = "/bin/true" }
    }
  }
}"#];

struct Upgrade {
    cluster: Cluster,
    /// The tasks' processes, which no step may replace.
    pids: Vec<Pid>,
    /// How many times the work has been checked.
    rounds: usize,
}

fn on_node(mut job: Value, node: &str) -> Value {
    job["Job"]["Constraints"] = json!([{"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node}]);
    job
}

impl Upgrade {
    /// A cluster of the release, with a service, a periodic job and a parameterized job for each client.
    fn begin(released: &Path) -> Self {
        let mut cluster = Cluster::new();
        cluster.binary = released.into();
        cluster.add_servers(SERVERS.len(), "");
        for client in CLIENTS {
            cluster.add_client(client, RAW_EXEC_ONLY);
            let record = |what: &str| format!("echo {what} >> {}", cluster.path(&format!("runs-{client}")).display());
            let service = shell_job(&format!("web-{client}"), "service", 1, &format!("echo up; exec sleep {MARKER}"));
            let mut periodic = shell_job(&format!("tick-{client}"), "batch", 1, "true");
            periodic["Job"]["Periodic"] = json!({"Specs": ["*/2 * * * * * *"], "ProhibitOverlap": true});
            let script = format!("{}; [ $NOMAD_META_word != long ] || exec sleep {MARKER}", record("$NOMAD_META_word"));
            let mut parameterized = shell_job(&format!("mail-{client}"), "batch", 1, &script);
            parameterized["Job"]["ParameterizedJob"] = json!({"MetaRequired": ["word"]});
            for job in [service, periodic, parameterized] {
                cluster.live().put("/v1/jobs", &on_node(job, client));
            }
            cluster.live().put(&format!("/v1/job/mail-{client}/dispatch"), &json!({"Meta": {"word": "long"}}));
        }
        // Only the release accepts such a volume. No node has its driver, so the job only stays stored.
        let mut stored = shell_job("stored", "service", 1, "");
        stored["Job"]["TaskGroups"][0]["Tasks"] =
            json!([{"Name": "t", "Driver": "docker", "Config": {"image": "db:1", "volumes": ["pgdata:/data"]}}]);
        stored["Job"]["TaskGroups"][0]["Update"] = json!({"MaxParallel": 0});
        cluster.live().put("/v1/jobs", &stored);
        until("the lasting tasks run", || cluster.processes(MARKER).len() == 2 * CLIENTS.len());
        Self { pids: cluster.processes(MARKER), cluster, rounds: 0 }
    }

    /// Restarts an agent with this tree's binary, as a package's upgrade does.
    fn replace(&mut self, name: &str) {
        let agent = self.cluster.agent(name);
        agent.signal(Signal::TERM);
        assert_eq!(agent.exit_code(), 0);
        agent.binary = DROVER.into();
        agent.start();
        until(&format!("{name} is well"), || agent.request("GET", "/v1/agent/health", &[], b"").0 == 200);
        self.cluster.leader();
        if CLIENTS.contains(&name) {
            let path = format!("/v1/node/{}", self.cluster.node_id(name));
            let newest = Format::NEWEST.to_string();
            self.cluster.live().await_json(&path, |node| node["Attributes"][drover_model::FORMAT_ATTRIBUTE] == newest);
        }
    }

    fn lead_with(&mut self, name: &str) {
        let address = format!("{}:4647", self.cluster.agent(name).ip);
        until(&format!("{name} leads"), || {
            self.cluster.leader() == name || {
                self.cluster.cli(&["operator", "raft", "transfer-leadership", "-peer-address", &address]);
                false
            }
        });
    }

    /// New work is launched and runs once on each client, every server has applied it, and old work is untouched.
    fn assert_work_goes_on(&mut self) {
        self.rounds += 1;
        let cluster = &self.cluster;
        for client in CLIENTS {
            let word = format!("word={}", self.rounds);
            let token = format!("-idempotency-token={}", self.rounds);
            let dispatch = ["job", "dispatch", "-wait", &token, "-meta", &word, &format!("mail-{client}")];
            until("a dispatched job succeeds", || cluster.cli(&dispatch).code == 0);
            let expected: String = (1..=self.rounds).map(|round| format!("{round}\n")).collect();
            assert_eq!(cluster.read(&format!("runs-{client}")), format!("long\n{expected}"));

            let summary = format!("/v1/job/tick-{client}/summary");
            let ticks = || cluster.live().try_get(&summary)?["Children"]["Dead"].as_u64();
            let earlier = until_some("the runs are counted", ticks);
            until("the periodic job runs again", || ticks() > Some(earlier));

            let service = cluster.await_allocs(&format!("web-{client}"), "running", 1);
            let alloc = service[0]["ID"].as_str().unwrap();
            until("its log is read", || cluster.cli(&["alloc", "logs", alloc]).stdout == "up\n");
            until("it is measured", || cluster.cli(&["alloc", "status", "-stats", alloc]).stdout.contains("1 process"));
        }
        let mark = json!({"Name": format!("round-{}", self.rounds)});
        until("a mark is written", || {
            cluster.live().request("PUT", "/v1/namespace", &[], mark.to_string().as_bytes()).0 == 200
        });
        for server in cluster.agents.iter().filter(|agent| SERVERS.contains(&agent.name.as_str())) {
            let path = format!("/v1/namespace/round-{}?stale", self.rounds);
            until(&format!("{} has applied every entry", server.name), || server.try_get(&path).is_some());
        }
        assert_eq!(cluster.processes(MARKER), self.pids);
    }

    fn submit_new_format_jobs(&self) -> impl Iterator<Item = Output> {
        NEW_FORMAT_JOBS.iter().map(|text| {
            self.cluster.write("new.hcl", text);
            self.cluster.cli(&["job", "run", "-detach", "new.hcl"])
        })
    }

    fn has_raised_format(&self) -> bool {
        let line = format!("every server reads format {}", Format::NEWEST);
        self.cluster.agents.iter().any(|agent| agent.log().contains(&line))
    }
}

#[test]
#[ignore = "needs the binary of the last release, which scripts/test-all builds"]
fn a_cluster_of_the_last_release_is_upgraded_one_agent_at_a_time() {
    let released = std::env::var_os(RELEASED_BINARY).unwrap_or_else(|| panic!("{RELEASED_BINARY} is not set"));
    let mut upgrade = Upgrade::begin(&PathBuf::from(released).canonicalize().unwrap());
    upgrade.assert_work_goes_on();

    // A new client under old servers.
    upgrade.replace("early");
    upgrade.assert_work_goes_on();

    // A new follower reads an old leader's entries.
    upgrade.replace("server0");
    upgrade.lead_with("server2");
    upgrade.assert_work_goes_on();

    // Old followers read a new leader's entries.
    upgrade.lead_with("server0");
    upgrade.assert_work_goes_on();

    // The one old server that is left holds the format back, and can still lead.
    upgrade.replace("server1");
    upgrade.lead_with("server1");
    for result in upgrade.submit_new_format_jobs() {
        assert!(result.code == 1 && result.stderr.contains("finish upgrading the servers"), "{result:?}");
    }
    upgrade.assert_work_goes_on();
    upgrade.lead_with("server2");
    upgrade.assert_work_goes_on();
    assert!(!upgrade.has_raised_format());

    // An old client under new servers.
    upgrade.replace("server2");
    until("the format is raised", || upgrade.has_raised_format());
    upgrade.assert_work_goes_on();
    for result in upgrade.submit_new_format_jobs() {
        result.ok();
    }
    upgrade.cluster.cli(&["job", "scale", "-detach", "stored", "2"]).ok();

    upgrade.replace("late");
    upgrade.assert_work_goes_on();
}
