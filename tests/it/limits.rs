//! Input past a limit is refused by name, by a process that the kernel ends if it takes much memory or CPU time.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::artifacts::{FileServer, task_failure, task_output};
use crate::support::http::RawRequest;
use crate::support::jobspec::shell_job;
use crate::support::{Cluster, DROVER, NO_ACL, Output, RAW_EXEC_ONLY, client_block, fresh_ip, server_block, until};

/// Runs its arguments within 768 MiB and two minutes of CPU, which is enough for a build without optimisation.
const CAPPED: [&str; 4] = ["/bin/sh", "-c", "ulimit -d 786432 && ulimit -t 120 && exec \"$@\"", "capped"];

#[track_caller]
fn refuses(command: &str, file: &str, text: &str, words: &str) {
    let workdir = Cluster::new();
    workdir.write(file, text);
    let mut capped = Command::new(CAPPED[0]);
    capped.args(&CAPPED[1..]).arg(DROVER).args(command.split(' ')).env_clear().current_dir(workdir.path(""));
    let result = Output::of(&mut capped);
    assert!(
        result.code == 1 && result.stderr.contains(words),
        "{words}: exit {}: {:.2000}",
        result.code,
        result.stderr
    );
}

fn with_task(body: &str) -> String {
    format!(
        "job \"a\" {{\ngroup \"g\" {{\ntask \"t\" {{\ndriver = \"raw_exec\"\nconfig {{ command = \"a\" }}\n{body}\n}}\n}}\n}}"
    )
}

/// Job files, each with what its refusal says.
fn hostile_jobs() -> Vec<(String, &'static str)> {
    let doubling: String = (0..60).map(|n| format!("a{} = \"${{local.a{n}}}${{local.a{n}}}\"\n", n + 1)).collect();
    let many = |kind, count| format!("dynamic \"{kind}\" {{\nfor_each = range({count})\ncontent {{}}\n}}");
    let template = format!("template {{\ndestination = \"a\"\ndata = \"{}\"\n}}", "{{if 1}}".repeat(10_000));
    vec![
        (format!("a = {}", "[".repeat(1_000_000)), "nests more than 64"),
        ("{\"a\":".repeat(100_000), "nests more than 64"),
        (format!("a = [{}]", "0,".repeat(600_000)), "limit of 500000 values"),
        (format!("locals {{\na0 = \"x\"\n{doubling}}}"), "limit of 128 MiB"),
        ("locals { a = range(1e12) }".into(), "limit of 65536"),
        (with_task(&many("constraint", 1001)), "1000"),
        (with_task("constraint {\nattribute = \"${meta.a}\"\nregexp = \"((a{100}){100}){100}\"\n}"), "limit"),
        (with_task(&"constraint {\nattribute = \"${meta.a}\"\nregexp = \"a{999}\"\n}\n".repeat(1000)), "128 MiB"),
        (with_task(&template), "50"),
        (with_task(&format!("env {{ {} = [{}] }}", "k".repeat(200_000), "0,".repeat(20_000))), "a list"),
        (format!(r#"locals {{ a = regex_replace("{}", ".*[^A-Z]|[A-Z]", "") }}"#, "A".repeat(4 << 20)), "limit of 5s"),
    ]
}

#[test]
fn a_job_file_past_a_limit_is_refused() {
    for (text, words) in hostile_jobs() {
        refuses("job validate job", "job", &text, words);
    }
}

#[test]
fn no_reader_takes_an_endless_file() {
    for command in [
        "job validate",
        "job validate job -var-file",
        "fmt",
        "agent -config",
        "node pool apply",
        "job status -address=https://127.0.0.1:1 -ca-cert",
    ] {
        refuses(&format!("{command} /dev/zero"), "job", "", "limit of 8 MiB");
    }
    refuses("var put a b=@/dev/zero", "job", "", "limit of 8 MiB");
    refuses("job validate job", "job", "locals { a = file(\"/dev/zero\") }", "8 MiB");
}

#[test]
fn a_unit_past_a_limit_is_refused() {
    let conflicts: String = (0..300).map(|n| format!("Conflicts=a{n}.service\n")).collect();
    for (text, words) in [
        ("A=1\n".repeat(100_000), "256 KiB"),
        (format!("A={}", "a".repeat(3000)), "2048 bytes"),
        (format!("[X-Fleet]\n{conflicts}"), "256"),
        (format!("[X-Fleet]\nMachineMetadata={}a=1", "(".repeat(2000)), "32"),
    ] {
        refuses("fleet verify a.service", "a.service", &format!("[Service]\nExecStart=/bin/true\n{text}"), words);
    }
}

fn capped_server() -> Cluster {
    capped_agent("")
}

/// A server, which is a node too with these in its `client` block.
fn capped_node(client: &str) -> Cluster {
    let cluster = capped_agent(&client_block(&[RAW_EXEC_ONLY, client].concat()));
    cluster.node_id("solo");
    cluster
}

fn capped_agent(settings: &str) -> Cluster {
    let mut cluster = Cluster::new();
    let agent = cluster.prepare("solo", fresh_ip(), &[NO_ACL, &server_block(1, ""), settings].concat());
    agent.launcher = CAPPED.map(String::from).into();
    // Each thread's stack counts towards the cap.
    agent.env.push(("TOKIO_WORKER_THREADS".into(), "2".into()));
    agent.start();
    cluster.leader();
    cluster
}

#[test]
fn an_agent_refuses_what_is_past_a_limit_and_carries_on() {
    let cluster = capped_server();
    let agent = cluster.live();
    let refuses = |method, path: &str, body: String, words: &str| {
        let (status, answer) = agent.request(method, path, &[], body.as_bytes());
        assert!((400..500).contains(&status) && answer.contains(words), "{path}, {words}: {status}: {answer:.2000}");
    };
    for (text, words) in hostile_jobs().into_iter().take(5) {
        refuses("POST", "/v1/jobs/parse", json!({ "JobHCL": text }).to_string(), words);
    }
    refuses("PUT", "/v1/jobs", "{\"Job\":".repeat(100_000), "recursion limit");
    refuses("PUT", "/v1/jobs", shell_job("a", "service", 500_001, "").to_string(), "500000");
    refuses("PUT", "/v1/var/a", json!({"Items": {"a": "a".repeat(70_000)}}).to_string(), "64 KiB");
    refuses("GET", &format!("/v1/jobs?filter={}", "(".repeat(1000)), String::new(), "limit of 32");
    refuses("GET", &format!("/v1/jobs?filter={}", "a".repeat(10_000)), String::new(), "limit of 8192");
    let head = RawRequest::new(agent, &format!("GET /v1/jobs HTTP/1.0{}", "\r\nA: b".repeat(200)));
    assert!(head.text().contains(" 431 "));

    agent.put("/v1/jobs", &shell_job("web", "service", 0, ""));
    assert_eq!(agent.get("/v1/jobs")[0]["ID"], "web");
}

#[test]
fn an_archive_past_a_limit_fails_its_task_and_the_node_carries_on() {
    let cluster =
        capped_node("artifact {\ndecompression_size_limit = \"1MB\"\ndecompression_file_count_limit = 200\n}");
    // Each member of a gzip file is unpacked in turn, so these hold 4 GB: more than the cap.
    let script = r#"
        head -c 4000000 /dev/zero | gzip > zeros; for n in $(seq 1000); do echo zeros; done | xargs cat > large.gz
        truncate -s 4G hole; tar cf - hole | head -c 512 | gzip | cat - large.gz > large.tgz
        mkdir many; (cd many; touch $(seq 201)); tar czf many.tgz many
        mkdir -p deep/$(seq -s / 101); tar czf deep.tgz deep
        echo noted > note; gzip note"#;
    let files = FileServer::start(&cluster, script);
    for (archive, words) in [
        ("large.gz", "decompression_size_limit"),
        ("large.tgz", "decompression_size_limit"),
        ("many.tgz", "decompression_file_count_limit"),
        ("deep.tgz", "over 100 deep"),
    ] {
        let message = task_failure(&cluster, &[files.artifact(archive, "")]);
        assert!(message.contains(words), "{archive}: {message}");
    }
    assert_eq!(task_output(&cluster, "cat local/note", &[files.artifact("note.gz", "")]), "noted\n");
}

#[test]
fn a_template_past_a_limit_fails_its_task_and_the_node_carries_on() {
    let cluster = capped_node("");
    let template = |data: &str| [format!("template {{\ndestination = \"local/a\"\ndata = {data:?}\n}}")];
    // Which of the limits on steps and on time comes first depends on the machine.
    for (data, words) in [
        (r#"{{range 4000}}{{sprig_repeat 1000000 "a"}}{{end}}"#, "limit of 16 MiB"),
        (r#"{{$a := "a"}}{{range 60}}{{$a = print $a $a}}{{end}}"#, "limit of 16 MiB"),
        ("{{range 100000}}{{range 100000}}{{end}}{{end}}", "rendering takes"),
    ] {
        let message = task_failure(&cluster, &template(data));
        assert!(message.contains(words), "{data}: {message}");
    }
    assert_eq!(task_output(&cluster, "cat local/a", &template("{{range 3}}a{{end}}")), "aaa");
}

#[test]
fn a_plan_does_not_repeat_a_long_key_for_each_value_under_it() {
    let cluster = capped_server();
    let mut job = shell_job("web", "service", 0, "");
    job["Job"]["TaskGroups"][0]["Scaling"] = json!({"Max": 1, "Policy": {"k".repeat(200_000): vec![0; 20_000]}});
    job["Diff"] = Value::Bool(true);
    assert_eq!(cluster.live().put("/v1/job/web/plan", &job)["Diff"]["Type"], "Added");
}

#[test]
fn clients_that_never_finish_a_request_keep_nobody_else_waiting() {
    let cluster = capped_server();
    let agent = cluster.live();
    let mut slow =
        Vec::from_iter((0..90).map(|_| RawRequest::new(agent, "PUT /v1/jobs HTTP/1.1\r\nContent-Length: 8000000")));
    for sent in &mut slow {
        sent.0.write_all(b"{").unwrap();
    }
    agent.put("/v1/jobs", &shell_job("web", "service", 0, ""));
    until("the job is listed", || agent.get("/v1/jobs")[0]["ID"] == "web");
}
