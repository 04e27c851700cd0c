//! Plain services: their commands, and their state machine.

use std::convert::Infallible;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::event::Exit;
use drover_model::job::Signal;

use super::read;
use crate::service::{ExecPhase, Host, Service, ServiceLifecycle, environment_file};

fn service(lines: &str) -> Service {
    let unit = read("web@a-b.service", &format!("[Service]\n{lines}")).unwrap();
    Service::read(&unit.name, &unit.options, &Host { hostname: "oak".into(), ..Host::default() }).unwrap()
}

#[test]
fn commands_are_split_and_filled_in_as_by_systemd() {
    let service = service(
        "Environment=ONE=1 \"TWO=a 'b c'\"\nType=oneshot\nExecStart=/gone\nExecStart=\n\
         ExecStart=-/bin/echo $TWO ${TWO} x$ONE $$ONE $NONE ${A:-b} \\\n# note \\\n '%i %I'\\x21 %H 5%% \\d \\; ; @:echo say $ONE",
    );
    let [first, second] = service.commands(ExecPhase::Start) else { panic!("{service:?}") };
    let expected = ["a", "b c", "a 'b c'", "x$ONE", "$ONE", "${A:-b}", "a-b a/b!", "oak", "5%", "\\d", ";"];
    assert_eq!(first.arguments(&service.environment), expected);
    assert_eq!((first.may_fail, second.may_fail, &*second.program), (true, false, "echo"));
    assert_eq!(second.argv0.as_deref(), Some("say"));
    assert_eq!(second.arguments(&service.environment), ["$ONE"]);
}

#[test]
fn an_environment_file_is_read_as_by_systemd() {
    let variables =
        environment_file("\u{feff}# A=0\r\nA = x y  \r\nB=\"1\n\\\"2\" \nnothing\nC='\\n'\nD=it's\\\n on\nE=");
    assert_eq!(Vec::from_iter(variables.values()), ["x y", "1\n\"2", "\\n", "it's on", ""]);
}

#[test]
fn the_first_directive_that_needs_systemd_is_named() {
    let needs = |name, text| read(name, text).unwrap().needs_systemd().map(str::to_owned);
    assert_eq!(
        needs("a.service", "[Unit]\nAfter=network.target\n[Service]\nExecStart=/a\n[Install]\nWantedBy=x"),
        None
    );
    assert_eq!(needs("a.service", "[Unit]\nRequires=docker.service").unwrap(), "Requires=docker.service");
    assert_eq!(needs("a.service", "[Service]\nExecStart=/a %t").unwrap(), "ExecStart=/a %t");
    assert_eq!(needs("a.timer", "[Timer]\nOnCalendar=daily").unwrap(), "a .timer unit");
}

/// A launched service, on a clock that moves only to its deadlines.
struct Run {
    service: Service,
    lifecycle: ServiceLifecycle,
    now: Timestamp,
}

impl Run {
    fn new(lines: &str) -> Self {
        let mut run = Self { service: service(lines), lifecycle: ServiceLifecycle::default(), now: Timestamp(0) };
        run.set_launched(true);
        run
    }

    fn set_launched(&mut self, launched: bool) -> String {
        self.lifecycle.set_launched(&self.service, launched, self.now);
        self.lifecycle.status().sub
    }

    /// Ends the command that runs `program`, and gives the state that follows.
    fn end(&mut self, program: &str, exit: Exit) -> String {
        let mut processes = self.lifecycle.control.into_iter().chain(self.lifecycle.main);
        let process = processes.find(|process| process.command(&self.service).unwrap().program == program).unwrap();
        self.lifecycle.ended(&self.service, process, Ok::<_, Infallible>(exit), self.now);
        self.lifecycle.status().sub
    }

    fn wait(&mut self) -> (Duration, String) {
        let length = self.lifecycle.time_left(&self.service, self.now).unwrap();
        self.now = self.now + length;
        self.lifecycle.on_timeout(&self.service, self.now);
        (length, self.lifecycle.status().sub)
    }
}

const HOOKED: &str =
    "ExecStartPre=-/try\nExecStartPre=/pre\nExecStart=/main\nExecStartPost=/post\nExecStop=/stop\nExecStopPost=/after";
const OK: Exit = Exit::Code(0);

#[test]
fn hooks_run_in_order_around_the_main_process() {
    let mut run = Run::new(HOOKED);
    let states = [run.end("/try", Exit::Code(1)), run.end("/pre", OK), run.end("/post", OK), run.set_launched(false)];
    assert_eq!(states, ["start-pre", "start-post", "running", "stop"]);
    let states = [run.end("/stop", OK), run.end("/main", Exit::Signal(15)), run.end("/after", OK)];
    assert_eq!(states, ["stop-sigterm", "stop-post", "dead"]);
}

#[test]
fn a_failed_start_skips_exec_stop_and_says_what_failed() {
    let mut run = Run::new(HOOKED);
    run.end("/try", OK);
    assert_eq!([run.end("/pre", Exit::Code(3)), run.end("/after", OK)], ["stop-post", "failed"]);
    assert_eq!(run.lifecycle.status().failure.unwrap(), "ExecStartPre=/pre exited with code 3");
}

#[test]
fn restart_follows_the_way_in_which_it_ended() {
    for (policy, restarts) in [
        ("no", [false, false, false]),
        ("always", [true, true, true]),
        ("on-success", [true, false, false]),
        ("on-failure", [false, true, true]),
        ("on-abnormal", [false, false, true]),
        ("always\nRestartPreventExitStatus=1 SIGKILL", [true, false, false]),
        ("on-failure\nSuccessExitStatus=1", [false, false, true]),
    ] {
        let after = |exit| Run::new(&format!("ExecStart=/main\nRestart={policy}")).end("/main", exit) == "auto-restart";
        assert_eq!([OK, Exit::Code(1), Exit::Signal(9)].map(after), restarts, "{policy}");
    }
}

#[test]
fn a_service_that_restarts_too_fast_is_given_up() {
    let mut run = Run::new("ExecStart=/main\nRestart=always");
    let mut restart = || {
        run.end("/main", Exit::Code(1));
        run.wait().1
    };
    assert_eq!([(); 5].map(|()| restart()), ["running", "running", "running", "running", "failed"]);
    assert_eq!([run.set_launched(false), run.set_launched(true)], ["failed", "running"]);
}

#[test]
fn a_process_that_exceeds_its_stop_timeout_is_killed_and_a_launch_meanwhile_is_kept() {
    let mut run = Run::new("ExecStart=/main\nTimeoutStopSec=1min 0.5s");
    run.set_launched(false);
    assert_eq!(run.wait(), (Duration::from_millis(60_500), "stop-sigkill".into()));
    assert_eq!(run.lifecycle.signal(&run.service), Some(Signal::SigKill));
    assert_eq!([run.set_launched(true), run.end("/main", Exit::Signal(9))], ["stop-sigkill", "running"]);
}

#[test]
fn a_oneshot_has_no_time_limit_and_may_remain() {
    let mut run = Run::new("Type=oneshot\nRemainAfterExit=yes\nExecStart=/a ; /b");
    assert_eq!(run.lifecycle.time_left(&run.service, run.now), None);
    assert_eq!([run.end("/a", OK), run.end("/b", OK), run.set_launched(false)], ["start", "exited", "dead"]);
}

#[test]
fn a_lifecycle_is_read_and_written_under_the_names_in_nodes_journals() {
    let stored = serde_json::json!({
        "main": null, "control": {"serial": 2, "stage": "StopPost", "index": 0}, "phase": {"Doing": "StopPost"},
        "since": 7, "is_launched": true, "starts_again": false, "serial": 2,
        "fault": ["Code", "ExecStart=/main exited with code 1"], "main_exit": {"Code": 1}, "starts": [0],
    });
    let lifecycle: ServiceLifecycle = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(lifecycle.status().sub, "stop-post");
    assert_eq!(serde_json::json!(lifecycle), stored);
}
