//! Files as people save them, files given by mistake, and `drover fmt`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

use crate::support::jobspec::shell_job;
use crate::support::{CLUSTER_KEY, Cluster, NO_ACL, Output, client_block, fresh_ip, server_block};

const JOB: &str = "variable \"who\" {}\njob \"web\" {\n  meta {\n    who = \"${var.who} 日本\"\n  }\n}\n";

/// The text with every mark that an editor leaves: a byte order mark, CRLF, tabs and trailing spaces.
fn messy(text: &str) -> String {
    format!("\u{feff}\r\n{}", text.trim_end().replace("  ", "\t").replace('\n', " \t\r\n"))
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[track_caller]
fn assert_refused(result: &Output, words: &str) {
    assert!(result.code == 1 && result.stderr.contains(words), "{words}: {result:#?}");
}

#[test]
fn jobs_variables_and_units_mean_the_same_however_they_are_saved() {
    let workdir = Cluster::new();
    fs::create_dir(workdir.path("мои файлы")).unwrap();
    workdir.write("мои файлы/job", &messy(JOB));
    for values in ["who = \"Zoë\"\n", "{\n  \"who\": \"Zoë\"\n}\n"] {
        workdir.write("válues", &messy(values));
        let job = json(&workdir.cli(&["job", "run", "-output", "-var-file=válues", "мои файлы/job"]).ok());
        assert_eq!(job["Job"]["Meta"], json!({"who": "Zoë 日本"}));
    }
    workdir.write("job", &messy("// Ours\n{\n  \"job\": {\"id\": \"web\", \"META\": {\"Who\": \"Zoë\"}}\n}"));
    assert_eq!(json(&workdir.cli(&["job", "run", "-output", "job"]).ok())["Job"]["Meta"], json!({"Who": "Zoë"}));

    workdir.write("data", "\u{feff}a: é\r\n");
    workdir.write("job", "job \"web\" { meta = yamldecode(file(\"data\")) }");
    assert_eq!(json(&workdir.cli(&["job", "run", "-output", "job"]).ok())["Job"]["Meta"], json!({"a": "é"}));

    let unit = "[Service]\nExecStart=/bin/echo Zoë\n[X-Fleet]\nGlobal=true\n";
    workdir.write("a.service", unit);
    workdir.write("мои файлы/a.service", &messy(unit));
    let verify = |path| workdir.cli(&["fleet", "verify", path]).ok();
    assert_eq!(verify("мои файлы/a.service"), verify("a.service"));
}

#[test]
fn settings_keys_policies_and_specifications_do_too_with_keys_in_any_case() {
    let mut cluster = Cluster::new();
    let agent = cluster.prepare("server", fresh_ip(), "");
    let data = agent.dir.join("dätä");
    let server = json!({"ENABLED": true, "Bootstrap_Expect": 1});
    let settings = json!({"Data_Dir": data, "Bind_Addr": agent.ip, "Datacenter": "zürich", "Server": server});
    fs::write(agent.dir.join("agent.hcl"), messy(&format!("{settings:#}"))).unwrap();
    fs::create_dir_all(data.join("server")).unwrap();
    fs::write(data.join("server/cluster.key"), messy(CLUSTER_KEY)).unwrap();
    agent.start();
    cluster.leader();
    let token = json(&cluster.cli(&["acl", "bootstrap", "-json"]).ok())["SecretID"].as_str().unwrap().to_owned();
    let apply = |command: &str, text: &str, path: &str| {
        cluster.write("spéc", &messy(text));
        Output::of(cluster.command(&Vec::from_iter(command.split(' '))).env("DROVER_TOKEN", messy(&token))).ok();
        json(&cluster.live().request("GET", path, &[("X-Nomad-Token", &token)], b"").1)
    };
    for text in ["name = \"a\"\ndescription = \"é\"\n", "{\n  \"NAME\": \"a\",\n  \"description\": \"é\"\n}"] {
        assert_eq!(apply("namespace apply spéc", text, "/v1/namespace/a")["Description"], "é");
    }
    for text in ["node_pool \"a\" {\n  description = \"é\"\n}", "{\"name\": \"a\", \"DESCRIPTION\": \"é\"}"] {
        assert_eq!(apply("node pool apply spéc", text, "/v1/node/pool/a")["Description"], "é");
    }
    for text in ["path = \"a\"\nitems {\n  K = \"é\"\n}", "{\"PATH\": \"a\", \"items\": {\"K\": \"é\"}}"] {
        assert_eq!(apply("var put -force @spéc", text, "/v1/var/a")["Items"], json!({"K": "é"}));
    }
    let policy = |text| apply("acl policy apply a spéc", text, "/v1/acl/policy/a")["Name"].clone();
    assert_eq!(policy("namespace \"a\" {\n  policy = \"read\"\n}"), "a");
    assert_eq!(policy("{\"Namespace\": {\"a\": {\"Policy\": \"read\"}}}"), "a");
    cluster.write("spéc", r#"{"Namespace": {"a": {"Polcy": "read"}}}"#);
    let misspelt = cluster.cli(&["acl", "policy", "apply", "-token", &token, "a", "spéc"]).stderr;
    assert!(misspelt.starts_with("error: a policy has no \"Polcy\"") && misspelt.contains("`policy`?"), "{misspelt}");
}

#[test]
fn a_script_in_a_crlf_heredoc_runs() {
    let mut cluster = Cluster::new();
    let agent = cluster.prepare("solo", fresh_ip(), &[NO_ACL, &server_block(1, ""), &client_block("")].concat());
    agent.env.push(("DOCKER_HOST".into(), format!("unix://{}/docker.sock", agent.dir.display())));
    agent.start();
    cluster.node_id("solo");
    let job = r#"job "a" {
  type = "batch"
  task "t" {
    driver = "raw_exec"
    config { command = "local/run" }
    template {
      destination = "local/run"
      perms       = "755"
      data        = <<-EOF
        #!/bin/sh
        echo é \
          b >@DIR@/out
      EOF
    }
  }
}
"#;
    cluster.run_job(&job.replace('\n', "\r\n"));
    cluster.await_allocs("a", "complete", 1);
    assert_eq!(cluster.read("out"), "é b\n");
}

#[test]
fn a_whole_number_that_nomad_gives_as_a_fraction_reaches_the_task_whole() {
    let cluster = Cluster::single("");
    let mut job = shell_job("a", "batch", 1, "");
    let script = format!("echo $0 $1 > {}", cluster.path("out").display());
    job["Job"]["TaskGroups"][0]["Tasks"][0]["Config"]["args"] = json!(["-c", script, 8080.0, 1.5]);
    cluster.live().put("/v1/jobs", &job);
    cluster.await_allocs("a", "complete", 1);
    assert_eq!(cluster.read("out"), "8080 1.5\n");
}

#[test]
fn a_file_that_cannot_be_meant_is_named_for_what_it_is() {
    let workdir = Cluster::new();
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for (bytes, words) in [
        (utf16("\u{feff}a = 1"), "it is UTF-16: save it as UTF-8"),
        (utf16("a = 1"), "save it as UTF-8"),
        (b"a = 1\nb = \"Zo\xeb\"".into(), "line 2 is in another encoding"),
        ("# Saved on an old Mac\ra = 1\r".into(), "LF or CRLF"),
        ("a = “b”".into(), "typographic"),
        ("a = \"b”".into(), "typographic"),
        ("{\"a\": \"b”}".into(), "typographic"),
        (messy("# Ours\nversion: \"3\"\nservices:\n  web:\n    image: a").into(), "Docker Compose"),
        ("---\napiVersion: apps/v1\nkind: Deployment\n".into(), "Kubernetes"),
        ("{{- if .Values.on }}\napiVersion: v1\nkind: Pod\n".into(), "Kubernetes"),
        ("who: me\n".into(), "YAML"),
        ("[Service]\nExecStart=/bin/true".into(), "drover fleet start"),
        ("a = <<T\nservices:\nT\n}".into(), "closes no block"),
    ] {
        fs::write(workdir.path("file"), bytes).unwrap();
        for command in [&["job", "validate", "file"][..], &["agent", "-config", "file"], &["fmt", "file"]] {
            assert_refused(&workdir.cli(command), words);
        }
    }
    workdir.write("file", r#"{"apiVersion": "v1", "kind": "Pod"}"#);
    assert_refused(&workdir.cli(&["job", "validate", "file"]), "Kubernetes");
    workdir.write("file", r#"{"ID": "a", "TaskGrups": []}"#);
    assert_refused(&workdir.cli(&["job", "validate", "file"]), "did you mean `TaskGroups`");
    workdir.write("compose.yml", "services:\n  web: {}\n");
    assert_refused(&workdir.cli(&["fleet", "verify", "compose.yml"]), "Docker Compose");
}

#[test]
fn fmt_rewrites_the_files_of_a_directory_or_only_says_which_it_would() {
    let workdir = Cluster::new();
    fs::create_dir(workdir.path("inner")).unwrap();
    for name in ["a.hcl", "inner/b.nomad", "notes.txt", ".hidden.hcl"] {
        workdir.write(name, "a=1 # kept\n");
    }
    let check = workdir.cli(&["fmt", "-check", "-recursive"]);
    assert_eq!((check.code, &*check.stdout), (1, "a.hcl\ninner/b.nomad\n"));
    assert_eq!(workdir.cli(&["fmt", "-write=false", "-list=false", "a.hcl"]).ok(), "a = 1 # kept\n");
    let piped = Output::of(workdir.command(&["fmt", "-"]).stdin(fs::File::open(workdir.path("a.hcl")).unwrap()));
    assert_eq!((piped.ok(), workdir.read("a.hcl")), ("a = 1 # kept\n".into(), "a=1 # kept\n".into()));

    assert_eq!(workdir.cli(&["fmt"]).ok(), "a.hcl\n");
    assert_eq!([workdir.read("a.hcl"), workdir.read("inner/b.nomad")], ["a = 1 # kept\n", "a=1 # kept\n"]);
    assert_eq!(workdir.cli(&["fmt", "-check"]).ok(), "");
}

#[test]
fn fmt_keeps_links_and_modes_and_leaves_a_broken_file_alone() {
    let workdir = Cluster::new();
    workdir.write("broken.hcl", "a=[");
    workdir.write("real", "a=1");
    fs::set_permissions(workdir.path("real"), Permissions::from_mode(0o640)).unwrap();
    symlink("real", workdir.path("link.hcl")).unwrap();
    assert_refused(&workdir.cli(&["fmt"]), "broken.hcl:1");
    assert_eq!([workdir.read("broken.hcl"), workdir.read("real")], ["a=[", "a = 1"]);
    assert_eq!(fs::metadata(workdir.path("real")).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(workdir.path("link.hcl").is_symlink());
}
