//! Real supervisors with real tasks.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use drover_supervisor::{Command, Deadline, Exit, Launch, Logs, ProcessTracker, Program, Supervisor, User, uptime};
use rustix::process::{Pid, Signal};

/// Waits for the file `go`, and gives up when the test's directory is gone.
const AWAIT_GO: &str = "until [ -e go ] || [ ! -e keeper ]; do sleep 0.01; done";

struct Fixture {
    dir: PathBuf,
    program: PathBuf,
    _temporary: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let temporary = tempfile::tempdir().unwrap();
        fs::set_permissions(temporary.path(), fs::Permissions::from_mode(0o755)).unwrap();
        // Longer than a socket's address can be.
        let dir = temporary.path().canonicalize().unwrap().join("deep-".repeat(25));
        fs::create_dir(&dir).unwrap();
        Self { dir, program: env!("CARGO_BIN_EXE_drover-supervisor").into(), _temporary: temporary }
    }

    fn attach(&self) -> Supervisor {
        Supervisor::attach(&self.dir.join("keeper"), Program { path: self.program.clone(), args: vec![] }).unwrap()
    }

    /// A supervisor that runs under a shell script.
    fn attach_through(&self, script: &str) -> Supervisor {
        let args = vec!["-c".into(), script.into(), self.program.clone().into()];
        Supervisor::attach(&self.dir.join("keeper"), Program { path: "/bin/sh".into(), args }).unwrap()
    }

    fn launch(&self, script: &str) -> Launch {
        let command = Command {
            program: "/bin/sh".into(),
            args: vec!["-c".into(), script.into()],
            env: vec![("PATH".into(), "/usr/bin:/bin".into())],
            dir: self.dir.clone(),
            ..Command::default()
        };
        let logs = Logs { dir: self.dir.clone(), name: "t".into(), max_files: 10, max_file_bytes: 1 << 20 };
        Launch { key: "t".into(), attempt: 0, command, logs: Some(logs) }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.join(name)).unwrap_or_default()
    }

    fn go(&self) {
        fs::write(self.dir.join("go"), "").unwrap();
    }
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn exit(supervisor: &Supervisor) -> Exit {
    let run = supervisor.watch("t").await;
    until("the task ends", || run.borrow().as_ref().is_some_and(|run| run.ended.is_some())).await;
    run.borrow().clone().unwrap().ended.unwrap().exit
}

fn status(pid: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)).map(|value| value.trim().to_owned())
}

fn alive(pid: i32) -> bool {
    status(pid, "State:").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

fn parent(pid: i32) -> i32 {
    status(pid, "PPid:").unwrap().parse().unwrap()
}

async fn kill(pid: i32) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    until("the process dies", || !alive(pid)).await;
}

#[tokio::test]
async fn all_output_is_in_the_logs_when_the_exit_is_reported() {
    let fixture = Fixture::new();
    let supervisor = fixture.attach();
    supervisor.start(fixture.launch("seq 400000; echo trouble > /dev/stderr; exit 3")).await;
    assert_eq!(exit(&supervisor).await, Exit::Code(3));
    let logged: String = (0..3).map(|index| fixture.read(&format!("t.stdout.{index}"))).collect();
    assert!(logged == (1..=400_000).map(|n| format!("{n}\n")).collect::<String>());
    assert_eq!(fixture.read("t.stderr.0"), "trouble\n");
}

#[tokio::test]
async fn an_attempt_is_made_once_even_across_supervisors() {
    let fixture = Fixture::new();
    let launch = fixture.launch("echo $PPID >> runs");
    let supervisor = fixture.attach();
    tokio::join!(supervisor.start(launch.clone()), supervisor.start(launch.clone()));
    exit(&supervisor).await;
    drop(supervisor);
    let first = fixture.read("runs").trim().parse().unwrap();
    until("a keeper with no task and no agent exits", || !alive(first)).await;

    let supervisor = fixture.attach();
    assert_eq!(supervisor.start(launch.clone()).await.ended.unwrap().exit, Exit::Code(0));
    assert_eq!(fixture.read("runs").lines().count(), 1);
    supervisor.start(Launch { attempt: 1, ..launch }).await;
    exit(&supervisor).await;
    assert_eq!(fixture.read("runs").lines().count(), 2);
}

#[tokio::test]
async fn a_program_that_cannot_run_is_named() {
    let fixture = Fixture::new();
    let mut launch = fixture.launch("");
    launch.command.program = "/no/such/program".into();
    let run = fixture.attach().start(launch).await;
    let why = "cannot run /no/such/program: No such file or directory (os error 2)";
    assert_eq!((run.started, run.ended.unwrap().exit), (None, Exit::NotStarted(why.into())));
}

#[tokio::test]
async fn exit_and_output_wait_for_an_absent_agent() {
    let fixture = Fixture::new();
    let pid =
        fixture.attach().start(fixture.launch(&format!("{AWAIT_GO}; echo late; exit 5"))).await.started.unwrap().pid;
    let supervisor_pid = parent(pid);
    fixture.go();
    until("the keeper is done", || !alive(supervisor_pid)).await;
    assert_eq!(exit(&fixture.attach()).await, Exit::Code(5));
    assert_eq!(fixture.read("t.stdout.0"), "late\n");
}

#[tokio::test]
async fn a_task_and_its_output_outlive_the_supervisor() {
    let fixture = Fixture::new();
    let script = format!("{AWAIT_GO}; rm go; echo unattended; touch said; {AWAIT_GO}; echo last; exit 6");
    let pid = fixture.attach().start(fixture.launch(&script)).await.started.unwrap().pid;
    kill(parent(pid)).await;
    fixture.go();
    until("the task writes with no keeper", || fixture.dir.join("said").exists()).await;
    let supervisor = fixture.attach();
    assert_eq!(supervisor.start(fixture.launch("exit 9")).await.started.unwrap().pid, pid);
    fixture.go();
    assert_eq!(exit(&supervisor).await, Exit::Code(6));
    assert_eq!(fixture.read("t.stdout.0"), "unattended\nlast\n");
}

#[tokio::test]
async fn the_reaper_keeps_the_exit_and_last_output_of_a_task_that_no_supervisor_saw_end() {
    let fixture = Fixture::new();
    let pid = fixture.attach().start(fixture.launch(&format!("{AWAIT_GO}; echo last"))).await.started.unwrap().pid;
    let reaper = parent(parent(pid));
    let holds_fifos = || {
        let open =
            fs::read_dir(format!("/proc/{reaper}/fd")).unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
        open.filter(|path| path.starts_with(&fixture.dir)).count() == 2
    };
    until("the reaper holds the task's FIFOs", holds_fifos).await;
    kill(parent(pid)).await;
    fixture.go();
    until("the task is reaped, so that no pidfd can tell its status", || status(pid, "State:").is_none()).await;
    fs::write(fixture.dir.join("keeper/never-recorded.stdout"), "").unwrap();
    assert_eq!(exit(&fixture.attach()).await, Exit::Code(0));
    assert_eq!(fixture.read("t.stdout.0"), "last\n");
    let mut left: Vec<_> =
        fs::read_dir(fixture.dir.join("keeper")).unwrap().map(|file| file.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["exits", "journal", "lock", "socket"]);
    until("the reaper has gone", || !alive(reaper)).await;
}

#[tokio::test]
async fn supervisors_that_are_killed_in_a_flood_lose_no_byte_and_repeat_none() {
    let fixture = Fixture::new();
    let supervisor = fixture.attach();
    let script =
        "n=0; until [ -e go ] || [ ! -e keeper ]; do seq $((n+1)) $((n+9000)); n=$((n+9000)); done; echo $n >&2";
    let mut launch = fixture.launch(script);
    launch.logs.as_mut().unwrap().max_file_bytes = u64::MAX;
    supervisor.start(launch).await;
    let size = || fs::metadata(fixture.dir.join("t.stdout.0")).unwrap().len();
    for round in 0..10 {
        let before = size();
        until("the log grows", || size() > before).await;
        let probe = Launch { key: format!("probe{round}"), logs: None, ..fixture.launch(AWAIT_GO) };
        kill(parent(supervisor.start(probe).await.started.unwrap().pid)).await;
    }
    fixture.go();
    assert_eq!(exit(&supervisor).await, Exit::Code(0));
    let count: u64 = fixture.read("t.stderr.0").trim().parse().unwrap();
    assert!(fixture.read("t.stdout.0") == (1..=count).map(|n| format!("{n}\n")).collect::<String>());
}

#[tokio::test]
async fn a_deadline_holds_without_an_agent_and_refuses_later_attempts() {
    let fixture = Fixture::new();
    let supervisor = fixture.attach();
    supervisor.start(fixture.launch(&format!("trap '' INT; touch up; {AWAIT_GO}"))).await;
    until("the task runs", || fixture.dir.join("up").exists()).await;
    let deadline =
        Deadline { stop_at: Some(uptime()), signal: libc::SIGINT, kill_at: uptime() + Duration::from_secs(1) };
    supervisor.set_deadline("t", Some(deadline));
    // The deadline is sent before any later request, so the answer to one shows that it has arrived.
    supervisor.start(Launch { key: "other".into(), logs: None, ..fixture.launch(AWAIT_GO) }).await;
    drop(supervisor);
    let supervisor = fixture.attach();
    assert_eq!(exit(&supervisor).await, Exit::Signal(libc::SIGKILL));
    assert!(supervisor.watch("t").await.borrow().clone().unwrap().ended.unwrap().expired);
    let refused = supervisor.start(Launch { attempt: 1, ..fixture.launch("") }).await;
    assert!(refused.started.is_none() && refused.ended.unwrap().expired);
    supervisor.kill("other").await;
}

#[tokio::test]
async fn an_exit_that_neither_supervisor_nor_reaper_saw_is_not_a_success() {
    let fixture = Fixture::new();
    let pid = fixture.attach().start(fixture.launch(&format!("{AWAIT_GO}; exit 7"))).await.started.unwrap().pid;
    kill(parent(parent(pid))).await;
    kill(parent(pid)).await;
    fixture.go();
    until("the task ends", || !alive(pid)).await;
    // The status can still be had if init is slow to reap the task.
    assert!(matches!(exit(&fixture.attach()).await, Exit::Orphaned | Exit::Code(7)));
}

#[tokio::test]
async fn an_upgrade_keeps_the_process_and_so_the_exit_status() {
    let mut fixture = Fixture::new();
    let pid =
        fixture.attach().start(fixture.launch(&format!("{AWAIT_GO}; echo end; exit 4"))).await.started.unwrap().pid;
    let newer = fixture.dir.join("newer");
    // Copied by another process: one forked here meanwhile would hold the file open for writing.
    assert!(std::process::Command::new("cp").args([&fixture.program, &newer]).status().unwrap().success());
    fixture.program = newer;
    let supervisor = fixture.attach();
    supervisor.keys().await;
    assert_eq!(fs::read_link(format!("/proc/{}/exe", parent(pid))).unwrap(), fixture.program);
    fixture.go();
    assert_eq!(exit(&supervisor).await, Exit::Code(4));
    assert_eq!(fixture.read("t.stdout.0"), "end\n");
}

#[tokio::test]
async fn a_task_inherits_no_descriptor_signal_state_or_variable() {
    let fixture = Fixture::new();
    let supervisor = fixture.attach_through(r#"trap '' INT HUP; exec 7</dev/null; SECRET=x exec "$0" "$1""#);
    let mut launch = fixture.launch("");
    launch.command.program = "/bin/sleep".into();
    launch.command.args = vec!["60".into()];
    let pid = supervisor.start(launch).await.started.unwrap().pid;
    until("only its streams are open", || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() == 3).await;
    for field in ["SigIgn:", "SigBlk:"] {
        assert_eq!(u64::from_str_radix(&status(pid, field).unwrap(), 16).unwrap() & 0x7fff_ffff, 0, "{field}");
    }
    assert_eq!(fs::read_to_string(format!("/proc/{pid}/environ")).unwrap(), "PATH=/usr/bin:/bin\0");
    supervisor.signal("t", 0, libc::SIGINT).await;
    assert_eq!(exit(&supervisor).await, Exit::Signal(libc::SIGINT));
}

/// Leaves a child that has left its session, its parent and its environment, and kills the supervisor and then the task.
async fn no_child_is_left(fixture: &Fixture, supervisor: &Supervisor) -> ProcessTracker {
    let script = format!("(setsid env -i /bin/sleep 60 & echo $! > stray); {AWAIT_GO}");
    let started = supervisor.start(fixture.launch(&script)).await.started.unwrap();
    until("the stray runs", || fixture.read("stray").ends_with('\n')).await;
    let stray = fixture.read("stray").trim().parse().unwrap();
    kill(parent(started.pid)).await;
    assert!(alive(stray));
    supervisor.kill("t").await;
    assert!(!alive(started.pid) && !alive(stray));
    started.tracker
}

#[tokio::test]
async fn killing_a_task_leaves_none_of_its_children() {
    let fixture = Fixture::new();
    if let ProcessTracker::CgroupV2(dir) | ProcessTracker::CgroupV1(dir) =
        no_child_is_left(&fixture, &fixture.attach()).await
    {
        assert!(!dir.exists());
    }
}

#[tokio::test]
#[ignore = "needs root, to hide the cgroups in a mount namespace"]
async fn no_child_is_left_without_cgroups() {
    let fixture = Fixture::new();
    let hidden = r#"exec unshare -m sh -c 'mount -t tmpfs none /sys/fs/cgroup && exec "$0" "$1"' "$0" "$1""#;
    assert!(matches!(no_child_is_left(&fixture, &fixture.attach_through(hidden)).await, ProcessTracker::Mark(_)));
}

#[tokio::test]
#[ignore = "needs root, to change user"]
async fn a_task_runs_as_its_user_with_only_that_users_groups() {
    let fixture = Fixture::new();
    let supervisor = fixture.attach();
    let mut launch = fixture.launch("id -u > /dev/stdout; id -G");
    launch.command.user = Some(User { uid: 4321, gid: 4322, groups: vec![4322, 4323] });
    supervisor.start(launch).await;
    assert_eq!(exit(&supervisor).await, Exit::Code(0));
    assert_eq!(fixture.read("t.stdout.0"), "4321\n4322 4323\n");
}

#[tokio::test]
async fn output_that_cannot_be_stored_is_dropped_and_blocks_nothing() {
    let fixture = Fixture::new();
    // Files may not grow past 256 KiB, in blocks of 512 bytes, or twice that in some shells.
    let supervisor = fixture.attach_through(r#"ulimit -f 512; exec "$0" "$1""#);
    supervisor.start(fixture.launch("seq 1000000")).await;
    assert_eq!(exit(&supervisor).await, Exit::Code(0));
    let log_error = supervisor.watch("t").await.borrow().clone().unwrap().log_error;
    assert_eq!(log_error.as_deref(), Some("File too large (os error 27)"));
}
