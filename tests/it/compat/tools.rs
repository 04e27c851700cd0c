//! Tools that people have already: their shell scripts, a Python client, and readers of OpenAPI.

use std::process::Command;

use crate::support::acl::{User, cluster_with_acl};
use crate::support::jobspec::{WEB_JOB, shell_job};
use crate::support::{Cluster, DROVER, Output, RAW_EXEC_ONLY};

fn agent_with_tokens() -> Cluster {
    cluster_with_acl(&format!("client {{\n{RAW_EXEC_ONLY}}}\n"))
}

/// Runs a script in the cluster's directory, where `nomad` is a link to drover.
fn script(cluster: &Cluster, text: &str) -> Output {
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().env("PATH", format!("{}:/usr/bin:/bin", cluster.path("").display()));
    Output::of(shell.env("NOMAD_ADDR", cluster.live().url()).current_dir(cluster.path("")).args(["-ec", text]))
}

#[test]
fn scripts_for_nomad_work_through_a_link_of_that_name() {
    let cluster = agent_with_tokens();
    std::os::unix::fs::symlink(DROVER, cluster.path("nomad")).unwrap();
    cluster.write("web.nomad", WEB_JOB);
    let text = r#"
        for flag in version -version --version -v; do nomad $flag | awk 'NR == 1 { print $2 }'; done | uniq
        export NOMAD_TOKEN=$(nomad acl bootstrap | awk '/^Secret ID/ { print $4 }')
        nomad job plan web.nomad >/dev/null || echo "plan $?"
        evaluation=$(nomad job run -detach web.nomad | awk '/Evaluation ID/ { print $3 }')
        nomad eval status -t '{{.JobID}}' "$evaluation"
        for _ in $(seq 1000); do nomad job status web | grep -q '^Status *= running' && break; sleep 0.05; done
        alloc=$(nomad job allocs -t '{{with index . 0}}{{.ID}}{{end}}' web)
        nomad alloc status -t '{{.ClientStatus}} {{(index .TaskStates "t").Restarts}}' "$alloc"
        nomad job inspect -t '{{range .}}{{if eq .Status "running"}}{{.Name}}{{end}}{{end}}'
        nomad job inspect -t '{{.Meta.team}} {{(index .TaskGroups 0).Count | printf "%02d"}}' web
        nomad job status -t '{{range .}}{{(index .Summary.Summary "g").Running}}{{end}}' web
        test "$(nomad node status -quiet)" = "$(nomad node-status -self -t '{{.ID}}')"
        nomad var put a/b colour=red >/dev/null
        nomad var get -out go-template -template '{{.Items.colour}}' a/b
        nomad job status absent 2>/dev/null || echo "status $?"
    "#;
    let expected = "v1.11.3\nplan 1\nweb\nrunning 0\nweb\nshop 01\n1\nred\nstatus 1\n";
    assert_eq!(script(&cluster, text).ok(), expected);
}

#[test]
fn a_mistake_in_a_template_is_found_before_anything_is_done() {
    let cluster = agent_with_tokens();
    let result = cluster.cli(&["acl", "bootstrap", "-t", "{{.SecretID"]);
    assert!(result.code == 1 && result.stderr.contains("line 1"), "{result:#?}");
    assert_eq!(cluster.cli(&["acl", "bootstrap", "-t", "{{.Type}}"]).ok(), "management\n");
}

/// Runs one of the scripts beside this file, with the agent's address and a management token.
fn python(name: &str, user: &User, cluster: &Cluster) {
    let mut python = Command::new("python3");
    python.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(cluster.path(""));
    python.env("NOMAD_ADDR", user.agent.url()).env("NOMAD_TOKEN", &user.token);
    let result = Output::of(python.arg(format!("{}/tests/it/compat/{name}", env!("CARGO_MANIFEST_DIR"))));
    assert_eq!(result.code, 0, "{}", result.text());
}

#[test]
#[ignore = "needs python3 with python-nomad"]
fn the_python_client_runs_a_job_from_file_to_purge() {
    let cluster = agent_with_tokens();
    cluster.write("web.nomad", WEB_JOB);
    python("python_client.py", &User::bootstrap(cluster.live()), &cluster);
}

#[test]
#[ignore = "needs python3 with openapi-spec-validator"]
fn the_description_is_valid_and_real_answers_fit_it() {
    let mut cluster = agent_with_tokens();
    let root = User::bootstrap(cluster.live());
    let intro_token = root.ok("PUT", "/v1/acl/identity/client-introduction-token", serde_json::json!({}));
    let token = root.token;
    let intro_token = intro_token["JWT"].as_str().unwrap().to_owned();
    // A volume needs a second node to move to.
    let spare = cluster.prepare_client("spare", "");
    spare.set_intro_token(&intro_token);
    spare.start();
    let root = User::new(cluster.live(), token);
    cluster.write("web.nomad", WEB_JOB);
    let mut unplaced = shell_job("nowhere", "batch", 1, "true");
    unplaced["Job"]["Datacenters"] = serde_json::json!(["moon"]);
    assert_eq!(root.call("PUT", "/v1/jobs", unplaced).0, 200);
    python("description.py", &root, &cluster);
}
