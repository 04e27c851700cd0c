//! The command of `var lock`, with all that it starts, never outlives the lock.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::support::{Cluster, NO_ACL, server_block, until, until_some};

const MARKER: &str = "8701";
/// Leaves three processes: a child, an orphan in a session of its own, and one that ignores every polite signal.
const DESCENDANTS: &str = "sleep 8701 & (setsid sleep 8701 &); (trap '' TERM HUP INT; exec sleep 8701) &";

fn server() -> Cluster {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[NO_ACL, &server_block(1, "")].concat());
    cluster.leader();
    cluster
}

/// `var lock` as the leader of a session that has no terminal.
fn lock(cluster: &Cluster, ttl: &str, script: &str) -> Command {
    let mut command = cluster.command(&["var", "lock", "-ttl", ttl, "-delay=1s", "-backoff=50ms", "turn", script]);
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command
}

/// Returns the holder, and the keyboard of its terminal.
fn on_terminal(mut command: Command) -> (Child, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = openpt(flags).unwrap();
    unlockpt(&keyboard).unwrap();
    command.stdin(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    (command.spawn().unwrap(), keyboard.into())
}

#[track_caller]
fn await_descendants(cluster: &Cluster) {
    until("the command has started its processes", || cluster.processes(MARKER).len() == 3);
}

#[track_caller]
fn exit_code(holder: &mut Child) -> Option<i32> {
    until_some("`var lock` exits", || holder.try_wait().unwrap()).code()
}

#[test]
fn nothing_is_left_when_the_holder_its_group_or_its_supervisor_is_killed() {
    let kills: [fn(&Cluster, Pid) -> rustix::io::Result<()>; 3] = [
        |_, holder| kill_process(holder, Signal::KILL),
        |_, holder| kill_process_group(holder, Signal::KILL),
        |cluster, _| kill_process(cluster.processes("lock-supervisor")[0], Signal::KILL),
    ];
    for kill in kills {
        let cluster = server();
        let (mut holder, _keyboard) = on_terminal(lock(&cluster, "1h", &format!("{DESCENDANTS} wait")));
        await_descendants(&cluster);
        kill(&cluster, Pid::from_child(&holder)).unwrap();
        assert_ne!(exit_code(&mut holder), Some(0));
        until("all have gone", || {
            cluster.processes(MARKER).is_empty() && cluster.processes("lock-supervisor").is_empty()
        });
    }
}

#[test]
fn a_signal_reaches_the_command_and_the_lock_is_released_only_when_nothing_is_left() {
    let cluster = server();
    for (signal, code) in [(Signal::TERM, 4), (Signal::HUP, 5)] {
        let script = format!("trap 'exit 4' TERM; trap 'exit 5' HUP; {DESCENDANTS} wait");
        let mut holder = lock(&cluster, "1h", &script).spawn().unwrap();
        await_descendants(&cluster);
        kill_process(Pid::from_child(&holder), signal).unwrap();
        cluster.cli(&["var", "lock", "-backoff=20ms", "turn", "true"]).ok();
        assert_eq!(cluster.processes(MARKER), []);
        assert_eq!(exit_code(&mut holder), Some(code));
    }
}

#[test]
fn what_the_command_leaves_behind_may_clean_up_under_the_lock() {
    let cluster = server();
    let daemon = "(trap 'touch cleaned; exit' TERM; touch ready; while :; do sleep 0.02; done) &";
    let script = format!("{daemon} until [ -e ready ]; do sleep 0.02; done; exit 7");
    assert_eq!(exit_code(&mut lock(&cluster, "1h", &script).spawn().unwrap()), Some(7));
    assert!(cluster.path("cleaned").exists());
    let missing = cluster.cli(&["var", "lock", "-shell=false", "turn", "no-such-program"]);
    assert!(missing.code == 1 && missing.stderr.contains("cannot run no-such-program"), "{missing:?}");
}

#[test]
fn the_command_of_a_frozen_holder_is_gone_before_the_next_has_the_lock() {
    let cluster = server();
    let mut command = lock(&cluster, "10s", &format!("{DESCENDANTS} wait"));
    command.stderr(Stdio::piped());
    let (mut holder, _keyboard) = on_terminal(command);
    await_descendants(&cluster);
    kill_process_group(Pid::from_child(&holder), Signal::STOP).unwrap();
    cluster.cli(&["var", "lock", "-backoff=20ms", "turn", "true"]).ok();
    assert_eq!(cluster.processes(MARKER), []);
    kill_process(Pid::from_child(&holder), Signal::CONT).unwrap();
    assert_eq!(exit_code(&mut holder), Some(1));
    let stderr = std::io::read_to_string(holder.stderr.unwrap()).unwrap();
    assert!(stderr.contains("could not be kept"), "{stderr}");
}

#[test]
fn on_a_terminal_the_command_reads_it_and_gets_one_ctrl_c() {
    let cluster = server();
    let script = "trap 'echo interrupted >> heard' INT; trap 'exit 3' TERM; read line; echo $line >> heard; \
                  while :; do sleep 0.02; done";
    let (mut holder, mut keyboard) = on_terminal(lock(&cluster, "1h", script));
    keyboard.write_all(b"hello\n").unwrap();
    until("it has read the line", || cluster.read("heard") == "hello\n");
    keyboard.write_all(b"\x03").unwrap();
    until("it is interrupted", || cluster.read("heard").contains("interrupted"));
    kill_process(Pid::from_child(&holder), Signal::TERM).unwrap();
    assert_eq!(exit_code(&mut holder), Some(3));
    assert_eq!(cluster.read("heard"), "hello\ninterrupted\n");
}
