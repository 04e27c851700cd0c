//! The command line, with and without a cluster.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{Cluster, Output, fresh_ip, until, until_some};

/// A job whose group `g` has `group` in it, and a task `t` that runs `script` and is never tried again.
fn job(name: &str, kind: &str, group: &str, script: &str) -> String {
    let update = if kind == "service" { "update { min_healthy_time = \"100ms\" }" } else { "" };
    format!(
        r#"job "{name}" {{
  type = "{kind}"
  group "g" {{
    {group}
    {update}
    restart {{ attempts = 0, mode = "fail" }}
    reschedule {{ attempts = 0, unlimited = false }}
    task "t" {{
      driver = "raw_exec"
      config {{ command = "/bin/sh", args = ["-c", {script:?}] }}
      resources {{ cpu = 20, memory = 16 }}
    }}
  }}
}}"#
    )
}

const NOWHERE: &str = r#"constraint { attribute = "${meta.role}", value = "edge" }"#;

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn files_are_read_and_checked_without_an_agent() {
    let workdir = Cluster::new();
    workdir.cli(&["init"]).ok();
    workdir.cli(&["job", "init"]).assert_exit(1, &["example.nomad.hcl", "exists"]);
    workdir.cli(&["validate", "example.nomad.hcl"]).ok();

    let mut output = workdir.command(&["job", "run", "-output", "example.nomad.hcl"]);
    let output = json(&Output::of(output.env("NOMAD_VAR_greeting", "a").env("DROVER_VAR_greeting", "b")).ok());
    assert_eq!(output["Job"]["TaskGroups"][0]["Tasks"][0]["Env"]["GREETING"], "b");

    workdir.write("bad.hcl", &job("bad", "batch", "cuont = 2", "true"));
    workdir.cli(&["job", "validate", "bad.hcl"]).assert_exit(1, &["bad.hcl:4", "`count`"]);
    workdir.cli(&["job", "plan", "bad.hcl"]).assert_exit(255, &["bad.hcl:4"]);
}

#[test]
fn a_mistyped_flag_is_never_taken_for_a_result() {
    let workdir = Cluster::new();
    workdir.cli(&["job", "run", "-detatch", "a.hcl"]).assert_exit(1, &["--detach"]);
    workdir.cli(&["job", "plan", "-dif", "a.hcl"]).assert_exit(255, &["--diff"]);
    workdir.cli(&["status", &format!("-address=http://{}:4646", fresh_ip())]).assert_exit(1, &["drover agent -dev"]);
}

#[test]
fn a_files_own_namespace_overrides_the_environments() {
    let workdir = Cluster::new();
    for (line, expected) in [("", "shop"), ("namespace = \"default\"", "default"), ("namespace = \"bank\"", "bank")] {
        workdir.write("a.hcl", &format!("job \"a\" {{\n{line}\n}}"));
        let result = Output::of(workdir.command(&["run", "-output", "a.hcl"]).env("NOMAD_NAMESPACE", "shop"));
        assert_eq!(json(&result.ok())["Job"]["Namespace"], expected);
    }
    workdir.write("a.json", r#"{"ID": "a", "Namespace": "default"}"#);
    let result = Output::of(workdir.command(&["run", "-output", "a.json"]).env("NOMAD_NAMESPACE", "shop"));
    assert_eq!(json(&result.ok())["Job"]["Namespace"], "default");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let result = Output::of(Cluster::new().command(&["version"]).stdout(writer));
    assert_eq!((result.code, result.stderr.as_str()), (141, ""));
}

#[test]
fn run_waits_for_a_service_and_plan_describes_the_rollout() {
    let cluster = Cluster::single("");
    let version = |seconds| job("web", "service", "count = 3", &format!("exec sleep {seconds}"));
    cluster.write("web.hcl", &version(601));
    cluster.cli(&["plan", "web.hcl"]).assert_exit(1, &["3 copies started", "-check-index 0"]);
    cluster.cli(&["run", "web.hcl"]).assert_exit(0, &["web is running: 3 copies"]);
    assert!(cluster.allocs("web").iter().all(|alloc| alloc["ClientStatus"] == "running"));
    cluster.cli(&["plan", "web.hcl"]).assert_exit(0, &["3 copies unchanged"]);

    cluster.write("web.hcl", &version(602));
    cluster.cli(&["plan", "web.hcl"]).assert_exit(1, &["601", "602", "3 copies replaced, one at a time"]);
    cluster.cli(&["run", "-detach", "web.hcl"]).ok();
    cluster.cli(&["job", "history", "-p", "web"]).assert_exit(0, &["Version 1", "602", "Version 0"]);
    assert_eq!(cluster.cli(&["inspect", "-hcl", "-version=0", "web"]).ok(), version(601));

    cluster.cli(&["stop", "we"]).assert_exit(1, &["-yes"]);
    cluster.cli(&["status", "wbe"]).assert_exit(1, &["Did you mean \"web\""]);
    cluster.cli(&["stop", "web"]).ok();
    cluster.cli(&["why", "web"]).assert_exit(2, &["stopped"]);
}

#[test]
fn unplaced_work_gets_the_same_reason_from_every_command() {
    let cluster = Cluster::single("");
    cluster.write("picky.hcl", &job("picky", "service", NOWHERE, "exec sleep 603"));
    for (command, code) in [("plan picky.hcl", 1), ("run picky.hcl", 2), ("why picky", 2), ("status picky", 0)] {
        cluster.cli_line(command).assert_exit(code, &["picky.hcl:4", "meta.role"]);
    }
    cluster.cli(&["node", "meta", "apply", "-node-id", "solo", "role=edge"]).ok();
    until("it runs", || cluster.cli(&["why", "picky"]).code == 0);
    cluster.cli(&["node", "meta", "apply", "-unset", "role"]).assert_exit(0, &["picky.g[0]"]);
}

#[test]
fn a_failed_job_is_shown_as_failed_with_its_last_output() {
    let cluster = Cluster::single("");
    cluster.write("good.hcl", &job("good", "batch", "", "true"));
    cluster.write("bad.hcl", &job("bad", "batch", "", "printf 'no \\033[2J disk\\n' >&2; exit 3"));
    cluster.write("sick.hcl", &job("sick", "service", "", "x").replace("/bin/sh", "/no/such/program"));
    cluster.cli(&["run", "-wait", "good.hcl"]).assert_exit(0, &["good succeeded"]);
    cluster.cli(&["run", "-wait", "bad.hcl"]).assert_exit(1, &["no \\u{1b}[2J disk"]);
    cluster.cli(&["run", "sick.hcl"]).assert_exit(1, &["/no/such/program"]);
    let list = cluster.cli(&["status"]).ok();
    let status = |job| list.lines().find(|line| line.starts_with(job)).unwrap().split_whitespace().nth(3).unwrap();
    assert_eq!([status("good"), status("bad")], ["succeeded", "failed"]);
}

#[test]
fn finished_work_that_is_submitted_again_says_that_it_does_not_run() {
    let cluster = Cluster::single("");
    cluster.write("a.hcl", &job("once", "batch", "", "true"));
    let is_warned = || cluster.cli(&["run", "-wait", "a.hcl"]).stderr.contains("has ended already");
    assert_eq!([is_warned(), is_warned()], [false, true]);
    cluster.write("a.hcl", &job("once", "batch", r#"shutdown_delay = "1s""#, "true"));
    assert!(is_warned(), "an edit in place is no new work");
    cluster.cli(&["stop", "once"]).ok();
    assert!(!is_warned());
    cluster.write("a.hcl", &job("once", "batch", "", "echo other"));
    assert!(!is_warned());
    assert_eq!(cluster.allocs("once").len(), 3);
}

#[test]
fn a_stop_can_skip_its_shutdown_delay_even_once_it_has_begun() {
    let cluster = Cluster::single("");
    cluster.write("a.hcl", &job("slow", "service", r#"shutdown_delay = "1h""#, "exec sleep 607"));
    cluster.cli(&["run", "a.hcl"]).ok();
    let first = cluster.allocs("slow")[0]["ID"].as_str().unwrap().to_owned();
    cluster.cli(&["alloc", "stop", "-no-shutdown-delay", &first]).ok();
    cluster.await_allocs("slow", "complete", 1);
    cluster.await_allocs("slow", "running", 1);

    cluster.cli(&["stop", "slow"]).ok();
    until("the delay has begun", || Value::from(cluster.allocs("slow")).to_string().contains("delay of 1h"));
    cluster.cli(&["stop", "-no-shutdown-delay", "slow"]).ok();
    cluster.await_allocs("slow", "complete", 2);
}

/// A task that runs once the others have stopped.
const POSTSTOP: &str = r#"task "after" {
      lifecycle { hook = "poststop" }
      driver = "raw_exec"
      config { command = "/bin/echo", args = ["cleared up"] }
      resources { cpu = 20, memory = 16 }
    }"#;

/// The answer to a request to follow a task's output, of which only the head has been read.
fn follow(cluster: &Cluster, job: &str, task: &str) -> BufReader<TcpStream> {
    let agent = cluster.live();
    let alloc = cluster.allocs(job)[0]["ID"].as_str().unwrap().to_owned();
    let mut stream = TcpStream::connect(agent.url().trim_start_matches("http://")).unwrap();
    let path = format!("/v1/client/fs/logs/{alloc}?task={task}&type=stdout&follow=true&plain=true");
    write!(stream, "GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", agent.ip).unwrap();
    let mut answer = BufReader::new(stream);
    let head: Vec<_> = answer.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].ends_with("200 OK"), "{head:?}");
    answer
}

#[test]
fn a_log_stream_is_answered_before_its_task_starts() {
    let cluster = Cluster::single("");
    cluster.write("a.hcl", &job("a", "service", POSTSTOP, "exec sleep 608"));
    cluster.cli(&["run", "a.hcl"]).ok();
    let output = follow(&cluster, "a", "after");
    cluster.cli(&["stop", "a"]).ok();
    assert_eq!(std::io::read_to_string(output).unwrap(), "cleared up\n");
}

#[test]
fn a_log_stream_that_falls_behind_the_rotation_says_so() {
    let cluster = Cluster::single("");
    let script = "trap 'head -c 100000000 /dev/zero; exit' INT; echo ready; while sleep 0.05; do :; done";
    let logs = "logs { max_files = 1, max_file_size = 1 }, kill_timeout = \"30s\", driver";
    cluster.write("a.hcl", &job("a", "service", "", script).replace("driver", logs));
    cluster.cli(&["run", "a.hcl"]).ok();
    let mut output = follow(&cluster, "a", "t");
    output.read_line(&mut String::new()).unwrap();
    cluster.cli(&["stop", "a"]).ok();
    cluster.await_allocs("a", "complete", 1);
    assert!(std::io::read_to_string(output).unwrap().contains("rotated away unread"));
}

#[test]
fn logs_and_exec_carry_bytes_exactly() {
    let cluster = Cluster::single("");
    cluster.write("a.hcl", &job("a", "service", "", "seq 1000; printf '%03000d\\nend' 0; exec sleep 604"));
    cluster.cli(&["run", "a.hcl"]).ok();
    until("it has written", || cluster.cli(&["logs", "-job", "-c", "3", "a"]).stdout == "end");
    assert_eq!(
        cluster.cli(&["logs", "-job", "-tail", "-n", "3", "a"]).ok(),
        format!("1000\n{}\nend", "0".repeat(3000))
    );

    // More than the buffers on the way hold, so that input and output have to flow together.
    let bytes: Vec<u8> = (0..=255).cycle().take(4 << 20).collect();
    let mut exec = cluster.command(&["alloc", "exec", "-job", "a", "/bin/sh", "-c", "cat; exit 7"]);
    let mut child = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let sent = bytes.clone();
    std::thread::spawn(move || input.write_all(&sent));
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(7) && output.stdout == bytes,
        "{:?}, {} bytes",
        output.status,
        output.stdout.len()
    );
}

#[test]
fn a_restore_that_would_stop_work_needs_a_yes() {
    let cluster = Cluster::single("");
    cluster.cli(&["operator", "snapshot", "save", "backup"]).assert_exit(0, &["fingerprint"]);
    assert_eq!(fs::metadata(cluster.path("backup")).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.write("a.hcl", &job("later", "service", "", "exec sleep 605"));
    cluster.cli(&["run", "a.hcl"]).ok();
    cluster.cli(&["operator", "snapshot", "restore", "backup"]).assert_exit(1, &["later.g[0]", "-yes"]);
    cluster.cli(&["why", "later"]).ok();
    cluster.cli(&["operator", "snapshot", "restore", "-yes", "backup"]).ok();
    until("its task is stopped", || cluster.processes("605").is_empty());
}

/// `drover up`, on a port of its own and with its temporary files in the directory's `tmp`.
fn up(workdir: &Cluster, files: &[&str]) -> std::process::Command {
    workdir.write("up.hcl", "ports { http = 0 }");
    fs::create_dir_all(workdir.path("tmp")).unwrap();
    let mut command = workdir.command(&["up", "-config=up.hcl"]);
    command.args(files).env("TMPDIR", workdir.path("tmp"));
    command
}

#[track_caller]
fn assert_nothing_is_left(workdir: &Cluster) {
    for name in ["tmp", ".local/state/drover/tokens"] {
        assert_eq!(fs::read_dir(workdir.path(name)).unwrap().count(), 0, "{name}");
    }
    until("the keeper is gone", || workdir.processes("keeper").is_empty());
}

#[test]
fn up_streams_a_batch_jobs_output_and_exits_with_its_result() {
    let workdir = Cluster::new();
    let hello = Output::of(&mut up(&workdir, &[concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hello.nomad.hcl")]));
    hello.assert_exit(0, &["is placed on", "hello succeeded"]);
    assert!(
        hello.stdout.starts_with("hello.greeting[0] | Hello from ") && hello.stdout.lines().count() == 1,
        "{hello:#?}"
    );

    workdir.write("loud.hcl", &job("loud", "batch", "", "seq 20000; exit 3"));
    let loud = Output::of(&mut up(&workdir, &["loud.hcl"]));
    assert_eq!((loud.code, loud.stdout.lines().count()), (1, 20_000), "{}", loud.stderr);

    workdir.write("picky.hcl", &job("picky", "batch", NOWHERE, "true"));
    Output::of(&mut up(&workdir, &["picky.hcl"])).assert_exit(2, &["picky.hcl:4"]);
    assert_nothing_is_left(&workdir);
}

#[test]
fn up_shares_its_token_for_its_own_address_only_and_an_interrupt_stops_everything() {
    let workdir = Cluster::new();
    workdir.write("web.hcl", &job("web", "service", "", "sleep 606 & exec sleep 606"));
    let mut child = up(&workdir, &["web.hcl"]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    until("its task runs", || workdir.processes("606").len() == 2);

    let saved = until_some("the token", || fs::read_dir(workdir.path(".local/state/drover/tokens")).ok()?.next()?.ok());
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let port = saved.file_name().to_str().unwrap().rsplit("%3A").next().unwrap().to_owned();
    workdir.cli(&["status", &format!("-address=http://127.0.0.1:{port}")]).assert_exit(0, &["web"]);
    workdir.cli(&["status", &format!("-address=http://localhost:{port}")]).assert_exit(1, &["DROVER_TOKEN"]);

    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(until_some("it ends", || child.try_wait().unwrap()).code(), Some(0));
    assert_eq!(workdir.processes("606"), []);
    assert_nothing_is_left(&workdir);
}

#[test]
fn an_interrupted_up_shows_last_output_and_poststop_tasks() {
    let workdir = Cluster::new();
    let script = "trap 'echo bye; exit' INT; echo ready; while sleep 0.05; do :; done";
    workdir.write("web.hcl", &job("web", "service", POSTSTOP, script));
    let mut child = up(&workdir, &["web.hcl"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "web.g[0].t | ready");

    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let mut rest: Vec<_> = lines.collect();
    rest.sort();
    assert_eq!(rest, ["web.g[0].after | cleared up", "web.g[0].t | bye"]);
    let ended = child.wait_with_output().unwrap();
    assert!(ended.status.success() && !String::from_utf8_lossy(&ended.stderr).contains("warning"), "{ended:?}");
}

#[test]
fn a_killed_up_takes_its_tasks_with_it() {
    let workdir = Cluster::new();
    workdir.write("web.hcl", &job("web", "service", "", "sleep 609 & exec sleep 609"));
    let mut child = up(&workdir, &["web.hcl"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    until("its task runs", || workdir.processes("609").len() == 2);
    child.kill().unwrap();
    child.wait().unwrap();
    until("nothing runs", || workdir.processes("609").is_empty() && workdir.processes("keeper").is_empty());
}
