//! `drover import`, from a real Nomad.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::jobspec::{WEB_JOB, shell_job, template};
use crate::support::{Cluster, NO_ACL, Output, RAW_EXEC_ONLY, client_block, fresh_ip, server_block, until, until_some};

/// A server alone, which looks for no update and no Consul.
const NOMAD_SETTINGS: &str = r#"
data_dir             = "@DIR@/nomad"
bind_addr            = "127.0.0.1"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  address          = "127.0.0.1:8500"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
acl { enabled = true }
server {
  enabled          = true
  bootstrap_expect = 1
}
"#;
const NOMAD: &str = "http://127.0.0.1:4646";

/// The job `web` in the namespace `shop`. Its task copies a variable to the file `seen`.
fn web_job() -> String {
    let password = "{{ with nomadVar \"nomad/jobs/web\" }}{{ .password }}{{ end }}";
    let template = template(password, "local/password", "change_mode = \"signal\"\nchange_signal = \"SIGHUP\"");
    WEB_JOB
        .replace("job \"web\" {", "job \"web\" {\nnamespace = \"shop\"")
        .replace("task \"t\" {", &format!("task \"t\" {{\n{template}"))
        .replace("echo hello", "cat local/password > @DIR@/seen")
}

const ON_GPU: &str = r#"
job "train" {
  type      = "batch"
  node_pool = "gpu"
  parameterized {}
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "true" }
    }
  }
}
"#;
const ON_QEMU: &str = r#"
job "machine" {
  group "g" {
    task "t" {
      driver = "qemu"
      config { image_path = "local/disk.img" }
    }
  }
}
"#;

/// Nomad and drover, both with tokens, in a network namespace that leads nowhere.
struct Migration {
    cluster: Cluster,
    netns: String,
    nomad_token: String,
    drover_token: String,
}

impl Migration {
    fn start() -> Self {
        let netns = format!("drover-test-{}-import", std::process::id());
        let mut migration =
            Self { cluster: Cluster::new(), netns, nomad_token: String::new(), drover_token: String::new() };
        Output::of(Command::new("ip").args(["netns", "add", &migration.netns])).ok();
        Output::of(Command::new("ip").args(["-n", &migration.netns, "link", "set", "lo", "up"])).ok();
        migration.cluster.write("nomad.hcl", NOMAD_SETTINGS);
        let log = File::create(migration.cluster.path("nomad.log")).unwrap();
        #[expect(clippy::zombie_processes, reason = "the cluster ends all that has its folder")]
        migration
            .nomad_command(&["agent", "-config=nomad.hcl"])
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let agent = migration.cluster.prepare(
            "solo",
            "127.0.0.2".into(),
            &(server_block(1, "") + &client_block(RAW_EXEC_ONLY)),
        );
        agent.netns = Some(migration.netns.clone());
        agent.start();

        let bootstrap = ["acl", "bootstrap", "-t", "{{.SecretID}}"];
        let secret = |result: Output| (result.code == 0).then(|| result.stdout.trim().to_owned());
        migration.nomad_token =
            until_some("Nomad leads", || secret(Output::of(&mut migration.nomad_command(&bootstrap))));
        migration.drover_token = until_some("drover leads", || secret(migration.drover(&bootstrap)));
        until("the node is ready", || migration.drover(&["node", "status"]).stdout.contains("ready"));
        migration
    }

    fn nomad_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.netns)).arg("nomad").args(args);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.cluster.path(""));
        command.env("CHECKPOINT_DISABLE", "1").env("NOMAD_TOKEN", &self.nomad_token).current_dir(self.cluster.path(""));
        command
    }

    #[track_caller]
    fn nomad(&self, line: &str) -> String {
        Output::of(&mut self.nomad_command(&line.split(' ').collect::<Vec<_>>())).ok()
    }

    /// Runs a command of Nomad's whose last argument is a file with this text.
    #[track_caller]
    fn nomad_with_file(&self, line: &str, text: &str) {
        self.cluster.write("given.hcl", text);
        self.nomad(&format!("{line} given.hcl"));
    }

    fn drover(&self, args: &[&str]) -> Output {
        let agent = &self.cluster.agents[0];
        let mut command = agent.local_command();
        command.env("DROVER_ADDR", agent.url()).env("DROVER_TOKEN", &self.drover_token);
        Output::of(command.env("NOMAD_TOKEN", &self.nomad_token).args(args))
    }

    /// Each record's verdict and name.
    #[track_caller]
    fn import(&self, flags: &[&str]) -> Vec<String> {
        let template = "{{range .}}{{println .Verdict .Name}}{{end}}";
        let result = self.drover(&[&["import", "-from", NOMAD, "-t", template], flags].concat());
        assert_eq!((result.code, &*result.stderr), (2, ""), "{result:#?}");
        result.stdout.trim().lines().map(str::to_owned).collect()
    }

    /// The last index at which each kind of record changed in Nomad.
    fn nomads_indexes(&self) -> Vec<String> {
        let lists = ["namespaces", "node/pools", "acl/policies", "acl/roles", "vars?namespace=*", "jobs?namespace=*"];
        let index = |list| {
            let entries: Vec<Value> = serde_json::from_str(&self.nomad(&format!("operator api /v1/{list}"))).unwrap();
            let indexes = entries.iter().map(|entry| entry.get("JobModifyIndex").unwrap_or(&entry["ModifyIndex"]));
            json!(indexes.collect::<Vec<_>>()).to_string()
        };
        lists.map(index).into()
    }
}

impl Drop for Migration {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.netns]).status();
    }
}

#[test]
#[ignore = "needs root, iproute2 and nomad"]
fn a_nomad_is_reported_on_then_copied_with_its_jobs_stopped_and_is_never_written_to() {
    let migration = Migration::start();
    migration.nomad("namespace apply -description Selling shop");
    migration.nomad_with_file("node pool apply", r#"node_pool "gpu" { description = "Big" }"#);
    migration.nomad_with_file("acl policy apply readers", r#"namespace "shop" { policy = "read" }"#);
    migration.nomad("acl role create -name staff -policy readers");
    until("Nomad has a root key", || {
        let put = ["var", "put", "-namespace", "shop", "nomad/jobs/web", "password=hunter2", "blank="];
        Output::of(&mut migration.nomad_command(&put)).code == 0
    });
    for job in [&web_job(), ON_GPU, ON_QEMU] {
        migration.nomad_with_file("job run -detach", job);
    }
    migration.nomad("job dispatch -detach train");
    let before = migration.nomads_indexes();

    let report = migration.drover(&["import", "-from", NOMAD]);
    assert!(report.stdout.contains("refused    job machine") && report.stdout.contains("qemu"), "{report:#?}");
    assert!(
        report.stdout.contains("7 to copy, 1 the same, 1 refused.") && !report.text().contains("hunter2"),
        "{report:#?}"
    );
    assert_eq!(migration.drover(&["namespace", "list", "-t", "{{len .}}"]).ok(), "1\n");

    // With DROVER_ADDR unset, commands go to Nomad's address.
    let misdirected = migration.drover(&["import", "-from", NOMAD, "-apply", "-address", NOMAD]);
    assert!(misdirected.code == 1 && misdirected.stderr.contains("is not a drover agent"), "{misdirected:#?}");
    let unauthorized = migration.drover(&["import", "-from", NOMAD, "-from-token", &migration.drover_token]);
    assert!(
        unauthorized.code == 1 && unauthorized.stderr.contains("Nomad wants a management token"),
        "{unauthorized:#?}"
    );

    let verdicts = |word: &str| {
        let copied = |names: &[&str]| names.iter().map(|name| format!("{word} {name}")).collect::<Vec<_>>();
        let records = copied(&["shop", "gpu", "readers", "staff", "nomad/jobs/web"]);
        [vec!["same default".into()], records, vec!["refused machine".into()], copied(&["train", "web"])].concat()
    };
    assert_eq!(migration.import(&["-apply"]), verdicts("new"));
    assert_eq!(migration.import(&["-apply"]), verdicts("same"));
    assert_eq!(migration.nomads_indexes(), before);

    migration.drover(&["system", "gc"]).ok();
    let jobs = ["job", "inspect", "-namespace=*", "-t", "{{range .}}{{.ID}} {{.Status}} {{.Stop}};{{end}}"];
    assert_eq!(migration.drover(&jobs).ok(), "train dead true;web dead true;\n");
    assert_eq!(migration.drover(&["alloc", "status", "-namespace=*", "-t", "{{len .}}"]).ok(), "0\n");
    assert!(migration.drover(&["job", "inspect", "-namespace=shop", "-hcl", "web"]).ok().contains("change_signal ="));

    // A job that was never started follows Nomad's. A variable may have been changed here, so is left unless asked.
    migration.nomad_with_file("job run -detach", &web_job().replace("sleep 600", "sleep 601"));
    migration.nomad("var put -force -namespace shop nomad/jobs/web password=swordfish");
    let again = migration.import(&["-apply"]);
    assert_eq!([&again[5], &again[8]], ["differs nomad/jobs/web", "replaced web"]);
    assert_eq!(migration.import(&["-apply", "-overwrite"])[5], "replaced nomad/jobs/web");

    migration.drover(&["job", "start", "-namespace=shop", "-detach", "web"]).ok();
    until("it runs with its variable", || migration.cluster.read("seen") == "swordfish");
    migration.nomad_with_file("job run -detach", &web_job());
    assert_eq!(migration.import(&["-apply", "-overwrite"])[8], "differs web");
    assert_eq!(migration.cluster.processes("601").len(), 1);
}

#[test]
fn a_job_that_is_stored_stopped_starts_nothing_and_stops_nothing() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    let stopped = |name| {
        let mut request = shell_job(name, "service", 1, "exec sleep 600");
        request["Stopped"] = true.into();
        cluster.live().request("PUT", "/v1/jobs", &[], request.to_string().as_bytes())
    };
    assert_eq!(stopped("idle").0, 200);
    cluster.live().put("/v1/jobs", &shell_job("busy", "service", 1, "exec sleep 600"));
    cluster.await_allocs("busy", "running", 1);
    assert_eq!(stopped("busy").0, 400);
    cluster.cli(&["system", "gc"]).ok();
    let idle = cluster.live().get("/v1/job/idle");
    assert_eq!(json!([idle["Status"], idle["Stop"], idle["Version"]]), json!(["dead", true, 0]));
    assert!(cluster.allocs("idle").is_empty());
}

#[test]
fn a_misspelt_namespace_is_an_error_and_not_an_empty_import() {
    let cluster = Cluster::of_servers(1, "");
    let result = cluster.cli(&["import", "-from", &cluster.live().url(), "-namespace=shpo"]);
    assert!(result.code == 1 && result.stderr.contains("no namespace \"shpo\""), "{result:#?}");
}

#[test]
fn a_source_that_does_not_answer_is_an_error_and_nothing_is_copied() {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[NO_ACL, &server_block(1, "")].concat());
    cluster.leader();
    let result = cluster.cli(&["import", "-apply", "-from", &format!("http://{}:4646", fresh_ip())]);
    assert!(
        result.code == 1 && result.stdout.is_empty() && result.stderr.contains("cannot read from Nomad"),
        "{result:#?}"
    );
}
