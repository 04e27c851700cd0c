//! Templates with inputs that need no other program: files in the allocation's directory, and drover's own services.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::http::WebServer;
use crate::support::jobs::{alloc_dir, await_alloc, await_event, await_why, task_state};
use crate::support::jobspec::{AWAIT_GO, IDLE, NO_RETRIES, job, renamed, shell_job, task, template};
use crate::support::{Cluster, single_with, until, until_some};

const READS_INPUT: &str = r#"{{ file "../alloc/data/in" }}"#;

/// Replaces the file that [`READS_INPUT`] reads, in one step.
fn put_input(cluster: &Cluster, alloc: &str, text: &str) {
    let data = alloc_dir(cluster, alloc).join("alloc/data");
    until("its folders", || fs::write(data.join("draft"), text).is_ok());
    fs::rename(data.join("draft"), data.join("in")).unwrap();
}

fn memory_held(cluster: &Cluster, alloc: &str) -> Value {
    cluster.live().get(&format!("/v1/allocation/{alloc}"))["Resources"]["MemoryMB"].clone()
}

#[test]
fn rendered_variables_reach_the_environment_the_config_and_other_templates() {
    let cluster = Cluster::single("");
    let variables = "SHELL_PATH=/bin/sh\nA=left#right\nB=two 'quoted' words\nC={{ \"two\\nlines $${A}\" | toJSON }}\n";
    let blocks = [
        template(r#"{{ env "A" }} {{ env "NOMAD_PORT_side-door" }} {{ env "node.unique.name" }}"#, "local/a/b", "perms = \"0600\""),
        template(variables, "${NOMAD_SECRETS_DIR}/env", "env = true"),
        "template {\n source = \"local/source\"\n destination = \"local/out\"\n left_delimiter = \"<\"\n right_delimiter = \">\"\n}".into(),
        "env {\n D = \"${A}\"\n B = \"overridden\"\n}".into(),
    ];
    let main = task("t", "printenv A B C D > @DIR@/seen; cat local/a/b local/out >> @DIR@/seen", &blocks.join("\n"));
    let source = "mkdir -p ../alloc/data; echo '{{ <add 1 2> }}' > ../alloc/data/source";
    let first = task("first", source, "lifecycle { hook = \"prestart\" }");
    let main = main.replace("/bin/sh\"\n", "${SHELL_PATH}\"\n");
    let ports = "network {\n port \"side-door\" { to = 80 }\n}";
    cluster.run_job(&job(
        "batch",
        &[NO_RETRIES, ports, &first, &main.replace("local/source", "${NOMAD_ALLOC_DIR}/data/source")],
    ));
    let alloc = await_alloc(&cluster, "complete");
    assert_eq!(
        cluster.read("seen"),
        "left#right\ntwo 'quoted' words\ntwo\nlines ${A}\nleft#right\nleft#right 80 solo{{ 3 }}\n"
    );
    assert_eq!(alloc_dir(&cluster, &alloc).join("t/local/a/b").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn each_change_mode_acts_once_for_a_change_and_not_for_the_clock_or_a_new_agent() {
    let mut cluster = Cluster::single("");
    let note = |name: &str| {
        format!("note() {{ echo $1 $(head -c1 local/f) >> @DIR@/{name}; }}; trap 'note hup' HUP; note start; {IDLE}")
    };
    let noting = |name, inner: &str| task(name, &note(name), inner);
    let timed = format!("{READS_INPUT} {{{{ sprig_now.UnixNano }}}}");
    let script = "change_mode = \"script\"\n change_script {\n command = \"/bin/sh\"\n args = [\"-c\", \"cat local/f >> @DIR@/ran\"]\n}";
    cluster.run_job(&job(
        "service",
        &[
            &noting("restarts", &[template(&timed, "local/f", ""), template(&timed, "local/g", "")].concat()),
            &noting(
                "reloads",
                &template(READS_INPUT, "local/f", "change_mode = \"signal\"\n change_signal = \"SIGHUP\""),
            ),
            &noting("scripted", &template(READS_INPUT, "local/f", script)),
            &noting("quiet", &template(READS_INPUT, "local/f", "change_mode = \"noop\"")),
            &noting("once", &template(READS_INPUT, "local/f", "once = true")),
            &noting("unchanged", &template(r#"{{ file "../alloc/data/in" | len }}"#, "local/f", "")),
        ],
    ));
    let alloc = await_alloc(&cluster, "pending");
    let seen = |cluster: &Cluster| {
        ["restarts", "reloads", "scripted", "quiet", "once", "unchanged"].map(|name| cluster.read(name))
    };
    put_input(&cluster, &alloc, "1");
    until("all start", || seen(&cluster) == ["start 1\n"; 6]);
    put_input(&cluster, &alloc, "2");
    until("all hear", || {
        cluster.read("ran") == "2" && seen(&cluster)[..2] == ["start 1\nstart 2\n", "start 1\nhup 2\n"]
    });
    await_event(&cluster, &alloc, "scripted", "Ran the change script");

    cluster.agent("solo").restart();
    fs::remove_file(alloc_dir(&cluster, &alloc).join("alloc/data/in")).unwrap();
    await_event(&cluster, &alloc, "restarts", "keeps its last text: file \"../alloc/data/in\" does not exist");
    put_input(&cluster, &alloc, "3");
    until("all hear again", || {
        cluster.read("ran") == "23" && seen(&cluster)[..2].iter().all(|log| log.ends_with("3\n"))
    });
    assert_eq!(seen(&cluster)[..2], ["start 1\nstart 2\nstart 3\n", "start 1\nhup 2\nhup 3\n"]);
    assert_eq!(seen(&cluster)[2..], ["start 1\n"; 4]);
    let file = |task: &str| fs::read_to_string(alloc_dir(&cluster, &alloc).join(task).join("local/f")).unwrap();
    until("the file of a task that is not told", || [file("quiet"), file("once")] == ["3", "1"]);
}

#[test]
fn why_exits_2_for_as_long_as_a_running_tasks_template_cannot_be_rendered() {
    let mut cluster = Cluster::single("");
    let parses = template(r#"{{ file "../alloc/data/in" | parseInt }}"#, "local/f", "change_mode = \"noop\"");
    cluster.run_job(&job("service", &[&task("t", IDLE, &parses)]));
    let alloc = await_alloc(&cluster, "pending");
    let await_healthy = |cluster: &Cluster| until("why exits 0", || cluster.cli(&["why", "j"]).code == 0);
    put_input(&cluster, &alloc, "1");
    await_healthy(&cluster);

    put_input(&cluster, &alloc, "no number");
    await_why(&cluster, "Task \"t\": The template \"local/f\" keeps its last text: line 1");
    fs::remove_file(alloc_dir(&cluster, &alloc).join("alloc/data/in")).unwrap();
    await_why(&cluster, "keeps its last text: file \"../alloc/data/in\" does not exist");
    cluster.cli(&["why", "j"]).assert_exit(2, &["j is running: 1 of 1 copy."]);
    put_input(&cluster, &alloc, "2");
    await_healthy(&cluster);

    // The next agent finds the input back, and takes back what this one has reported.
    put_input(&cluster, &alloc, "no number");
    await_why(&cluster, "keeps its last text");
    cluster.agent("solo").kill();
    put_input(&cluster, &alloc, "3");
    cluster.agent("solo").start();
    await_healthy(&cluster);
}

#[test]
fn allocations_restart_for_a_change_one_at_a_time_even_across_a_new_agent() {
    let mut cluster = Cluster::single("");
    let script =
        format!("trap 'echo down >> @DIR@/log; {AWAIT_GO}; exit' INT; echo up $(cat local/f) >> @DIR@/log; {IDLE}");
    let restarting_task = task("t", &script, &(template(READS_INPUT, "local/f", "") + "kill_timeout = \"30s\""));
    cluster.run_job(&job("service", &["count = 3\nupdate { min_healthy_time = \"1s\" }", &restarting_task]));
    let allocs = cluster.await_allocs("j", "pending", 3);
    let allocs: Vec<_> = allocs.iter().map(|alloc| alloc["ID"].as_str().unwrap()).collect();
    for alloc in &allocs {
        put_input(&cluster, alloc, "a");
    }
    until("all start", || cluster.read("log") == "up a\n".repeat(3));
    for alloc in &allocs {
        put_input(&cluster, alloc, "b");
    }
    for alloc in &allocs {
        await_event(&cluster, alloc, "t", "It restarts when `update`'s `max_parallel` allows");
    }
    until("one goes down", || cluster.read("log").ends_with("down\n"));
    await_why(&cluster, "it restarts once the copies that went before are healthy");
    cluster.agent("solo").restart();
    cluster.write("go", "");
    until("all restart", || cluster.read("log").matches("up b").count() == 3);
    assert_eq!(cluster.read("log"), "up a\n".repeat(3) + &"down\nup b\n".repeat(3));
}

#[test]
fn an_allocation_restarts_without_a_turn_when_no_server_answers() {
    let mut cluster = Cluster::of_servers(1, "");
    let server = cluster.leader();
    cluster.add_client("solo", "");
    let restarting_task =
        task("t", &format!("echo up $(cat local/f) >> @DIR@/log; {IDLE}"), &template(READS_INPUT, "local/f", ""));
    cluster.run_job(&job("service", &["count = 2", &restarting_task]));
    let allocs = cluster.await_allocs("j", "pending", 2);
    let allocs: Vec<_> = allocs.iter().map(|alloc| alloc["ID"].as_str().unwrap()).collect();
    for alloc in &allocs {
        put_input(&cluster, alloc, "a");
    }
    until("both start", || cluster.read("log") == "up a\n".repeat(2));
    cluster.agent(&server).kill();
    for alloc in &allocs {
        put_input(&cluster, alloc, "b");
    }
    until("both restart", || cluster.read("log").ends_with(&"up b\n".repeat(2)));
}

#[test]
fn a_change_script_that_must_succeed_fails_its_task() {
    let cluster = Cluster::single("");
    let script = "change_mode = \"script\"\n change_script {\n command = \"/bin/false\"\n fail_on_error = true\n}";
    cluster.run_job(&job("service", &[NO_RETRIES, &task("t", IDLE, &template(READS_INPUT, "local/f", script))]));
    put_input(&cluster, &await_alloc(&cluster, "pending"), "1");
    put_input(&cluster, &await_alloc(&cluster, "running"), "2");
    await_alloc(&cluster, "failed");
    await_why(&cluster, "change script \"/bin/false\" exited with code 1");
}

#[test]
fn a_template_lists_a_service_only_while_its_check_passes() {
    let cluster = single_with("consul { enabled = false }");
    let web = WebServer::new(500);
    let list = r#"{{ range nomadService "api" }}up{{ end }}/{{ len (nomadService "api|any") }}/{{ range service "api" }}{{ .Node }}{{ end }}"#;
    cluster.run_job(&job("service", &[&task("t", IDLE, &template(list, "local/peers", "change_mode = \"noop\""))]));
    let peers = alloc_dir(&cluster, &await_alloc(&cluster, "running")).join("t/local/peers");
    let await_peers = |expected: &str| until(expected, || fs::read_to_string(&peers).unwrap() == expected);
    await_peers("/0/");

    let mut api = shell_job("api", "service", 1, IDLE);
    let check = serde_json::json!({"Type": "http", "Path": "/", "Interval": 1_000_000_000, "Timeout": 1_000_000_000});
    api["Job"]["TaskGroups"][0]["Services"] = serde_json::json!([
        {"Name": "api", "Provider": "nomad", "Address": "127.0.0.1", "PortLabel": web.port.to_string(), "Checks": [check]}
    ]);
    cluster.live().put("/v1/jobs", &api);
    await_peers("/1/");
    web.set(200);
    await_peers("up/1/solo");
    cluster.cli(&["job", "stop", "-detach", "api"]).ok();
    await_peers("/0/");
}

#[test]
fn a_waiting_allocation_releases_the_capacity_of_its_unstarted_tasks_and_starts_only_once_it_is_back() {
    let mut cluster = Cluster::single("");
    let beside =
        task("beside", IDLE, "lifecycle {\n hook = \"prestart\"\n sidecar = true\n}\nresources { memory = 100 }");
    let main =
        task("t", "cat local/f > @DIR@/seen", &(template(READS_INPUT, "local/f", "") + "resources { memory = 10000 }"));
    cluster.run_job(&job("batch", &[NO_RETRIES, &beside, &main]));
    await_why(&cluster, "waits for the inputs of task \"t\": file \"../alloc/data/in\" does not exist");
    let alloc = await_alloc(&cluster, "running");
    assert_eq!(memory_held(&cluster, &alloc), 100);

    let mut other = shell_job("other", "service", 1, IDLE);
    other["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 10000.into();
    cluster.live().put("/v1/jobs", &other);
    cluster.await_allocs("other", "running", 1);
    cluster.agent("solo").restart();
    put_input(&cluster, &alloc, "here");
    await_why(&cluster, "has its template inputs, and waits for room");
    assert_eq!(task_state(&cluster, &alloc, "t")["State"], "pending");
    cluster.cli(&["job", "stop", "-detach", "other"]).ok();
    assert_eq!((await_alloc(&cluster, "complete"), cluster.read("seen")), (alloc, "here".into()));
}

#[test]
fn a_wait_is_explained_by_every_command_and_leaves_the_job_pending() {
    let cluster = Cluster::single("");
    let others = r#"{{ keyOrDefault "k" "" }}{{ file "/etc/hosts" }}"#;
    let blocks = [template(READS_INPUT, "local/f", ""), template(others, "local/g", "")].concat();
    for kind in ["service", "batch"] {
        cluster.write("j.hcl", &renamed(&job(kind, &[&task("t", IDLE, &blocks)]), kind));
        let runs = [["job", "run", "j.hcl"], ["job", "status", kind]].map(|args| cluster.cli(&args));
        for printed in runs.iter().map(|result| result.text()) {
            for cause in ["in\" does not exist", "key \"k\" cannot be fetched", "file \"/etc/hosts\" is denied"] {
                assert!(printed.contains(cause), "{printed}");
            }
        }
        assert_eq!((runs[0].code, &cluster.live().get(&format!("/v1/job/{kind}"))["Status"]), (2, &"pending".into()));
        cluster.cli(&["job", "stop", kind]).ok();
        cluster.await_allocs(kind, "complete", 1);
    }
}

#[test]
fn a_task_fails_by_name_when_its_template_cannot_be_had() {
    let cluster = Cluster::single("template { function_denylist = [\"sprig_*\"] }");
    for (name, data, inner, cause) in [
        ("strict", READS_INPUT, "error_on_missing_key = true", "`error_on_missing_key`, and file"),
        ("timed", READS_INPUT, "missing_key_timeout = \"200ms\"", "`missing_key_timeout` has run out, and file"),
        ("faulty", "\n{{ parseInt \"x\" }}", "", "template \"local/f\": line 2, column 4: `parseInt`"),
        ("garbled", "no variable", "env = true", "line 1 of its text has no `=`"),
        ("denied", "{{ sprig_now }}", "", "`sprig_now` is in this node's `function_denylist`"),
    ] {
        let text = job("batch", &[NO_RETRIES, &task("t", "true", &template(data, "local/f", inner))]);
        cluster.run_job(&renamed(&text, name));
        cluster.await_allocs(name, "failed", 1);
        until_some(cause, || cluster.cli(&["why", name]).text().contains(cause).then_some(()));
    }
}

#[test]
fn the_time_of_a_download_does_not_count_against_missing_key_timeout() {
    const SLOW: Duration = Duration::from_secs(2);
    let web = WebServer::over(200, |stream| {
        std::thread::sleep(SLOW);
        stream
    });
    let cluster = single_with("");
    let artifact = format!("artifact {{ source = \"http://127.0.0.1:{}/file\" }}\n", web.port);
    let blocks = artifact + &template(READS_INPUT, "local/f", "missing_key_timeout = \"2s\"");
    let began = Instant::now();
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "true", &blocks)]));
    await_why(&cluster, "`missing_key_timeout` has run out");
    assert!(began.elapsed() >= 2 * SLOW, "{:?}", began.elapsed());
}
