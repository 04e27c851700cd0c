//! Unit files on real agents without systemd: fleetctl's verbs, and fleet's API.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::jobspec::sleep_unit;
use crate::support::{Cluster, DROVER, NO_ACL, Output, RAW_EXEC_ONLY, client_block, server_block, until, until_some};

const JSON: (&str, &str) = ("Content-Type", "application/json; charset=utf-8");

fn put_unit(cluster: &Cluster, name: &str, body: &Value) -> (u16, String) {
    cluster.live().request("PUT", &format!("/fleet/v1/units/{name}"), &[JSON], body.to_string().as_bytes())
}

#[test]
fn a_unit_goes_through_its_states_on_one_machine_and_outlives_the_agent() {
    let mut cluster = Cluster::single(RAW_EXEC_ONLY);
    let unit = "[Service]\nEnvironmentFile=@DIR@/settings\nWorkingDirectory=@DIR@\nRestart=always\n\
        ExecStartPre=/bin/sh -c 'echo \"pre ${GREETING} %i\" | tee -a trace'\nExecStart=@/bin/sleep napper $LENGTH\n\
        ExecStop=/bin/sh -c 'echo stop >> trace; kill $MAINPID'\n";
    cluster.write("web@.service", unit);
    cluster.write("settings", "GREETING=\"good day\"\nLENGTH=8101\n");
    assert!(cluster.fleet("load web@1").ok().starts_with("Unit web@1.service loaded on "));
    assert_eq!(
        (cluster.unit_state("web@1.service").unwrap(), cluster.read("trace")),
        ("inactive/dead".into(), String::new())
    );
    cluster.fleet("start web@1").ok();
    assert_eq!(cluster.fleet("journal web@1").ok(), "pre good day 1\n");
    assert_eq!(cluster.fleet("list-units --fields=unit,sub").ok(), "UNIT\t\tSUB\nweb@1.service\trunning\n");

    let first = cluster.processes("napper");
    cluster.agent("solo").restart();
    until("the agent is back", || cluster.fleet("journal web@1").code == 0);
    assert_eq!(cluster.processes("8101"), first);
    kill_process(first[0], Signal::KILL).unwrap();
    until("it is restarted", || cluster.processes("8101").iter().any(|pid| *pid != first[0]));

    cluster.fleet("stop web@1").ok();
    assert_eq!(cluster.read("trace"), "pre good day 1\npre good day 1\nstop\n");
    assert_eq!((cluster.processes("8101").len(), cluster.fleet("status web@1").code), (0, 3));
    cluster.fleet("restart web@1").ok();
    assert_eq!((cluster.processes("8101").len(), cluster.allocs("web@1.service").len()), (1, 1));
    cluster.fleet("unload web@1").ok();
    assert_eq!(
        cluster.fleet("list-unit-files --no-legend --fields=dstate,state,target").ok(),
        "inactive\tinactive\t-\n"
    );
    assert!(cluster.processes("8101").is_empty());
    assert_eq!(cluster.cli(&["why", "web@1.service"]).code, 2);
    cluster.fleet("destroy web@1").ok();
    assert_eq!(cluster.fleet("destroy web@1").code, 1);
}

#[test]
fn an_edited_file_is_applied_only_with_replace_and_failures_are_reported() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    cluster.write("a.service", &sleep_unit("8102", ""));
    cluster.fleet("start a").ok();
    for (marker, conditions) in [("8103", ""), ("8104", "Global=true")] {
        cluster.write("a.service", &sleep_unit(marker, conditions));
        for refused in [cluster.fleet("start a"), cluster.fleet("load a")] {
            assert!(refused.code == 1 && refused.stderr.contains("--replace"), "{refused:?}");
        }
        cluster.fleet("start --replace a").ok();
        assert_eq!(
            ["8102", "8103", "8104"]
                .into_iter()
                .filter(|marker| !cluster.processes(marker).is_empty())
                .collect::<Vec<_>>(),
            [marker]
        );
    }

    cluster.write("bad.service", "[Service]\nType=oneshot\nExecStart=/bin/sh -c 'echo no disk >&2; exit 4'\n");
    let failed = cluster.fleet("start bad");
    assert!(
        failed.code == 1 && failed.stdout.contains("exited with code 4") && failed.stdout.contains("no disk"),
        "{failed:?}"
    );
    assert_eq!(cluster.cli(&["why", "bad.service"]).code, 2);
    cluster.write("needy.service", "[Service]\nExecStart=/bin/true\nType=notify\n");
    let needy = cluster.fleet("start needy");
    assert!(
        needy.code == 2 && needy.stdout.contains("needy.service:3") && needy.stdout.contains("Type=notify"),
        "{needy:?}"
    );
}

#[test]
fn units_land_where_their_conditions_say_and_wait_with_a_reason_otherwise() {
    let mut cluster = Cluster::of_machines(&[("pet", "rank=pet,disks=8"), ("api", "rank=cattle,role=api,disks=10")]);
    cluster
        .write("both.service", &sleep_unit("8105", "Global=true\nMachineMetadata=role=api\nMachineMetadata=rank=pet"));
    let both = cluster.fleet("start both");
    assert!(
        both.code == 2 && both.stdout.contains("ANDed") && both.stdout.contains("MachineMetadata=role=api OR rank=pet"),
        "{both:?}"
    );
    cluster.write("roomy.service", &sleep_unit("8106", "MachineMetadata=disks>=9"));
    cluster.fleet("start roomy").ok();
    cluster.write("any.service", &sleep_unit("8107", ""));
    cluster.fleet("start any").ok();
    assert_eq!([cluster.running_on("roomy.service"), cluster.running_on("any.service")], [["api"], ["pet"]]);

    cluster.write("web@.service", &sleep_unit("8108", "Conflicts=%p@*.service"));
    cluster.write("side@.service", &sleep_unit("8109", "MachineOf=web@%i.service"));
    let three = cluster.fleet("start side@1 web@1 web@2 web@3");
    assert!(three.code == 2 && three.stdout.contains("web@3.service stays queued"), "{three:?}");
    assert_eq!(
        (cluster.processes("8108").len(), cluster.running_on("side@1.service")),
        (2, cluster.running_on("web@1.service"))
    );
    let late = cluster.add_client("late", RAW_EXEC_ONLY).replace('-', "");
    until("the third starts", || cluster.running_on("web@3.service") == ["late"]);
    cluster.fleet("stop web@1").ok();
    assert_eq!(cluster.unit_state("side@1.service").unwrap(), "active/running");
    cluster.fleet("unload web@1").ok();
    until("the sidekick leaves with it", || cluster.processes("8109").is_empty());

    let patch = |op: &str| {
        let change = |key, value| json!({"op": op, "path": format!("/{late}/metadata/{key}"), "value": value});
        let body = json!([change("rank", json!("pet")), change("role", json!({"value": "api"}))]).to_string();
        assert_eq!(cluster.live().request("PATCH", "/fleet/v1/machines", &[JSON], body.as_bytes()).0, 204);
    };
    patch("add");
    until("the global unit starts", || cluster.running_on("both.service") == ["late"]);
    patch("remove");
    until("and stops", || cluster.processes("8105").is_empty());
}

#[test]
fn node_meta_apply_lists_the_units_that_it_displaces() {
    let cluster = Cluster::of_machines(&[("ash", "role=api,rank=pet")]);
    cluster.write("api.service", &sleep_unit("8741", "MachineMetadata=role=api"));
    cluster.write("pet.service", &sleep_unit("8742", "MachineMetadata=rank=pet"));
    cluster.fleet("start api.service pet.service").ok();
    let applied = cluster.cli_line("node meta apply -node-id ash role=db");
    applied.assert_exit(0, &["api.service", "role", "It stops now."]);
    assert!(!applied.stdout.contains("pet.service"), "{applied:?}");
    until("it stops", || cluster.processes("8741").is_empty());
}

#[test]
fn a_unit_that_is_replaced_moves_away() {
    let cluster = Cluster::of_machines(&[("a", "name=a"), ("b", "name=b")]);
    cluster.write("old.service", &sleep_unit("8110", ""));
    cluster.fleet("start old").ok();
    let home = cluster.running_on("old.service").remove(0);
    cluster.write("new.service", &sleep_unit("8111", &format!("MachineMetadata=name={home}\nReplaces=ol?.service")));
    cluster.fleet("start new").ok();
    until("it moves", || matches!(&cluster.running_on("old.service")[..], [other] if *other != home));
    assert_eq!(cluster.running_on("new.service"), [home]);
}

#[test]
fn the_api_answers_as_fleets_does() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    let options = json!([{"section": "Service", "name": "ExecStart", "value": "/bin/sleep 1000"}]);
    let status = |name, body| put_unit(&cluster, name, &body).0;
    assert_eq!(cluster.live().get("/v1-alpha/units"), json!({}));
    assert_eq!(status("a.service", json!({"desiredState": "loaded"})), 409);
    assert_eq!(status("a.service", json!({"desiredState": "gone", "options": options})), 400);
    assert_eq!(status("a.service", json!({"name": "b.service", "options": options})), 400);
    assert_eq!(status("t%40.service", json!({"desiredState": "launched", "options": options})), 400);
    assert_eq!(status("a.service", json!({"options": options})), 201);
    assert_eq!(status("a.service", json!({"options": options})), 409);
    let stored =
        json!({"name": "a.service", "desiredState": "inactive", "currentState": "inactive", "options": options});
    assert_eq!(cluster.live().get("/fleet/v1/units/a.service?alt=json"), stored);
    assert_eq!(status("a.service", json!({"desiredState": "launched"})), 204);
    until("it is launched", || cluster.live().get("/fleet/v1/units/a.service")["currentState"] == "launched");
    let machine = cluster.live().get("/fleet/v1/machines")["machines"][0]["id"].clone();
    let state = json!({"name": "a.service", "hash": "2d432f4a06608c1a8b2848b66c836793a1d48ce6", "machineID": machine,
        "systemdLoadState": "loaded", "systemdActiveState": "active", "systemdSubState": "running"});
    let filtered = format!("/fleet/v1/state?unitName=a.service&machineID={}", machine.as_str().unwrap());
    assert_eq!(cluster.live().get(&filtered), json!({"states": [state]}));

    let ask = |method, path: &str| cluster.live().request(method, &format!("/fleet/v1{path}"), &[], b"");
    assert_eq!(
        ask("GET", "/units/b.service"),
        (404, r#"{"error":{"code":404,"message":"unit does not exist"}}"#.into())
    );
    let requests = [
        ("PUT", "/units/a.service"),
        ("POST", "/units/a.service"),
        ("GET", ""),
        ("GET", "/units/"),
        ("GET", "/units?nextPageToken=x"),
    ];
    assert_eq!(requests.map(|(method, path)| ask(method, path).0), [415, 405, 405, 404, 400]);

    for number in 0..100 {
        put_unit(&cluster, &format!("b{number:02}.service"), &json!({"options": options}));
    }
    let token = cluster.live().get("/fleet/v1/units")["nextPageToken"].as_str().unwrap().to_owned();
    assert_eq!(
        cluster.live().get(&format!("/fleet/v1/units?nextPageToken={token}"))["units"][0]["name"],
        "b99.service"
    );
    assert_eq!(cluster.fleet("list-unit-files --no-legend").ok().lines().count(), 101);
}

#[test]
fn fleets_clients_need_a_token_which_may_be_a_password() {
    let mut cluster = Cluster::new();
    let socket = cluster.path("fleet.sock");
    cluster.add("solo", &format!("fleet_socket = {socket:?}\n{}{}", server_block(1, ""), client_block(RAW_EXEC_ONLY)));
    let bootstrap =
        || Some(cluster.live().request("PUT", "/v1/acl/bootstrap", &[], b"")).filter(|(status, _)| *status == 200);
    let token: Value = serde_json::from_str(&until_some("a token", bootstrap).1).unwrap();
    let token = token["SecretID"].as_str().unwrap();
    let wrong = format!("Basic {}", BASE64_STANDARD.encode(format!("{token}:wrong")));
    let reads = ["units", "units/a.service", "state", "state/a.service", "machines", "discovery", "journal/a"]
        .map(|path| ("GET", path));
    for (method, path) in
        reads.into_iter().chain([("PUT", "units/a.service"), ("DELETE", "units/a.service"), ("PATCH", "machines")])
    {
        for headers in [&[][..], &[("Authorization", wrong.as_str())]] {
            assert_eq!(
                cluster.live().request(method, &format!("/fleet/v1/{path}"), headers, b"").0,
                403,
                "{method} {path}"
            );
        }
    }

    let mut stream = UnixStream::connect(&socket).unwrap();
    let password = BASE64_STANDARD.encode(format!("me:{token}"));
    write!(stream, "GET /fleet/v1/units HTTP/1.0\r\nHost: domain-sock\r\nAuthorization: Basic {password}\r\n\r\n")
        .unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.contains(" 200 ") && answer.ends_with("{}"), "{answer}");
    assert!(cluster.fleet(&format!("--endpoint unix://{} list-units", socket.display())).stderr.contains("token"));

    std::os::unix::fs::symlink(DROVER, cluster.path("fleetctl")).unwrap();
    let mut fleetctl = std::process::Command::new(cluster.path("fleetctl"));
    fleetctl.env_clear().env("FLEETCTL_ENDPOINT", format!("http://me:{token}@{}:4646", cluster.live().ip));
    assert_eq!(Output::of(fleetctl.arg("list-unit-f")).ok(), "UNIT\tHASH\tDSTATE\tSTATE\tTARGET\n");
}

#[test]
fn up_runs_units_and_stops_them() {
    let cluster = Cluster::new();
    cluster.write("up.hcl", &format!("{NO_ACL}ports {{ http = 0 }}\nclient {{\n{RAW_EXEC_ONLY}}}\n"));
    cluster.write("hi@.service", "[Service]\nExecStart=/bin/sh -c 'echo hello %i; exec sleep 8112'\n");
    let mut command = cluster.command(&["up", "-config=up.hcl", "hi@there.service"]);
    let output = std::fs::File::create(cluster.path("output")).unwrap();
    let mut up = command.stdout(output).stderr(Stdio::null()).spawn().unwrap();
    until("its output", || cluster.read("output").contains("| hello there"));
    kill_process(Pid::from_child(&up), Signal::INT).unwrap();
    assert!(up.wait().unwrap().success() && cluster.processes("8112").is_empty());
}

#[test]
fn a_stop_signals_every_process_and_waits_for_them_until_its_time_out() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    cluster.write("child", "trap \"$2\" TERM\necho up > $1\nwhile :; do sleep 0.05; done\n");
    let cases = [
        ("polite", "sleep 0.2; echo saved > polite; exit", "", "saved\n"),
        ("deaf", "", "TimeoutStopSec=200ms", "up\n"),
        ("mixed", "echo saved > mixed; exit", "KillMode=mixed", "up\n"),
    ];
    for (name, on_term, setting, last_words) in cases {
        let start = format!("ExecStart=/bin/sh -c 'sh child {name} \"{on_term}\" child-8190; true'");
        cluster.write(&format!("{name}.service"), &format!("[Service]\nWorkingDirectory=@DIR@\n{start}\n{setting}\n"));
        cluster.fleet(&format!("start {name}")).ok();
        until("the child is ready", || cluster.path(name).exists() && cluster.read(name) == "up\n");
        cluster.fleet(&format!("stop {name}")).ok();
        assert_eq!((&*cluster.read(name), cluster.processes("child-8190").len()), (last_words, 0), "{name}");
    }
}
