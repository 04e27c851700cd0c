//! Whole lifecycles, played out against a driver made of a few lines.

use proptest::prelude::*;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn rule(role: LifecycleRole) -> TaskPolicy {
    TaskPolicy {
        role,
        sidecar: false,
        leader: false,
        keeps_running: false,
        restart: restart::RestartPolicy { attempts: 0, interval: 600 * SECOND, delay: 10 * SECOND, gives_up: true },
        shutdown_delay: Duration::ZERO,
        kill_signal: Signal::SigInt,
        kill_timeout: 5 * SECOND,
        cpu: Mhz(100),
        memory: Mib(10),
    }
}

fn sidecar(role: LifecycleRole) -> TaskPolicy {
    TaskPolicy { sidecar: true, keeps_running: true, ..rule(role) }
}

fn retrying(attempts: u32) -> TaskPolicy {
    let main = rule(LifecycleRole::Main);
    TaskPolicy { restart: restart::RestartPolicy { attempts, ..main.restart }, ..main }
}

/// Tasks are named a, b, c... Each step returns what was asked of the driver, as in `start a, SIGINT b`.
struct Play {
    life: AllocLifecycle,
    rules: GroupPolicy,
    now: Timestamp,
}

impl Play {
    fn batch(tasks: impl Into<Vec<TaskPolicy>>) -> Self {
        let rules = GroupPolicy { batch: true, max_run: None, shutdown_delay: Duration::ZERO, tasks: tasks.into() };
        let names = ('a'..).take(rules.tasks.len()).map(|name| name.to_string().into());
        Self { life: AllocLifecycle::new(names, Timestamp(0)), rules, now: Timestamp(0) }
    }

    fn moment(&self) -> TimeAndJitter {
        TimeAndJitter { now: self.now, jitter: 0.0 }
    }

    fn see(&mut self, task: usize, end: Option<End>) {
        let (attempt, ended) = (self.life.attempt(task), end.map(|end| (self.now, end)));
        let seen = TaskStatus { attempt, started: Some(self.now), ended, dropping: None };
        self.life.observe(&self.rules, task, seen, self.moment());
    }

    fn go(&mut self) -> String {
        let mut asked = Vec::new();
        while let actions @ [_, ..] = &self.life.advance(&self.rules, true, |_| true, self.now)[..] {
            for &(task, action) in actions {
                let name = self.life.tasks[task].state.name.clone();
                asked.push(match action {
                    Action::Start => format!("start {name}"),
                    Action::Signal(signal) | Action::Stop(signal) => format!("{signal} {name}"),
                    Action::Kill => format!("kill {name}"),
                });
                self.see(task, None);
            }
        }
        asked.join(", ")
    }

    fn exit(&mut self, task: char, code: i32) -> String {
        self.see(task as usize - 'a' as usize, Some(End::Exited(Exit::Code(code))));
        self.go()
    }

    fn stop(&mut self, cause: StopCause) -> String {
        self.life.stop(&self.rules, cause, self.now);
        self.go()
    }

    fn wait(&mut self) -> (u64, String) {
        let pause = self.life.next_wake(self.now).unwrap();
        self.now = self.now + pause;
        (pause.as_secs(), self.go())
    }

    fn status(&self) -> AllocStatus {
        self.life.progress(&self.rules).status
    }
}

#[test]
fn a_restart_for_a_secret_that_runs_out_waits_for_its_turn_only_so_long() {
    let mut play = Play::batch([rule(LifecycleRole::Main)]);
    assert_eq!(play.go(), "start a");
    play.life.mark_outdated(0, "its file has changed".into(), None);
    play.life.mark_outdated(0, "its secret is new".into(), Some(Timestamp::from_seconds(60)));
    let at = |seconds| {
        play.now = Timestamp::from_seconds(seconds);
        play.life.restart_outdated(&play.rules, Some(0), play.now);
        play.go()
    };
    assert_eq!([59, 60].map(at), ["", "SIGINT a"]);
}

#[test]
fn a_leader_that_the_supervisor_stopped_has_not_succeeded() {
    let mut play = Play::batch([TaskPolicy { leader: true, ..rule(LifecycleRole::Main) }]);
    assert_eq!(play.go(), "start a");
    play.see(0, Some(End::Expired(Some(Exit::Code(0)))));
    assert_eq!((play.go(), play.status()), (String::new(), AllocStatus::Failed));
}

#[test]
fn an_overdue_group_is_killed_at_once_and_runs_no_poststop_task() {
    let slow = TaskPolicy { shutdown_delay: 60 * SECOND, ..rule(LifecycleRole::Main) };
    let mut play = Play::batch([slow, sidecar(LifecycleRole::Prestart), rule(LifecycleRole::Poststop)]);
    assert_eq!(play.go(), "start b, start a");
    play.life.kill(&play.rules, play.now);
    assert_eq!(play.go(), "kill a, kill b");
    assert_eq!([play.exit('a', 0), play.exit('b', 0)], ["", ""]);
    assert_eq!(play.status(), AllocStatus::Failed);
}

#[test]
fn the_time_limit_spans_restarts_outlasts_a_clock_set_back_and_spares_poststop_tasks() {
    let mut play = Play::batch([retrying(1), rule(LifecycleRole::Poststop)]);
    play.rules.max_run = Some(Duration::from_secs(1000));
    play.now = Timestamp::from_seconds(50);
    assert_eq!(play.go(), "start a");
    play.now = Timestamp(0);
    assert_eq!(play.go(), "");
    assert_eq!(play.exit('a', 1), "");
    let (delay, asked) = play.wait();
    assert_eq!((asked.as_str(), play.wait()), ("start a", (1000 - delay, "SIGINT a".into())));
    assert_eq!(play.exit('a', 0), "start b");
    assert_eq!(play.exit('b', 0), "");
    assert_eq!((play.status(), play.life.progress(&play.rules).timed_out), (AllocStatus::Failed, true));
}

#[test]
fn an_eviction_kills_at_once_spares_poststop_tasks_and_fails_the_group() {
    let slow = TaskPolicy { shutdown_delay: 60 * SECOND, ..retrying(3) };
    let mut play = Play::batch([slow, sidecar(LifecycleRole::Prestart), rule(LifecycleRole::Poststop)]);
    play.rules.shutdown_delay = 60 * SECOND;
    play.go();
    play.life.evict(&play.rules, Mib(900), Mib(300), play.now);
    assert_eq!(play.go(), "kill a, kill b");
    assert_eq!([play.exit('a', 137), play.exit('b', 137), play.exit('c', 0)], ["", "start c", ""]);
    assert_eq!((play.status(), play.life.progress(&play.rules).timed_out), (AllocStatus::Failed, false));
}

#[test]
fn hooks_run_around_the_main_tasks_and_the_leader_ends_the_group() {
    let leader = TaskPolicy { leader: true, ..rule(LifecycleRole::Main) };
    let hooks = [
        rule(LifecycleRole::Prestart),
        sidecar(LifecycleRole::Prestart),
        rule(LifecycleRole::Poststart),
        rule(LifecycleRole::Poststop),
    ];
    let mut play = Play::batch([&hooks[..], &[leader, rule(LifecycleRole::Main)]].concat());
    assert_eq!(play.go(), "start a, start b");
    assert_eq!(play.exit('a', 0), "start e, start f, start c");
    assert_eq!(play.exit('c', 0), "");
    assert_eq!(play.exit('e', 0), "SIGINT f");
    assert_eq!(play.exit('f', 130), "SIGINT b");
    assert_eq!(play.exit('b', 130), "start d");
    assert_eq!(play.status(), AllocStatus::Running);
    assert_eq!(play.exit('d', 0), "");
    assert_eq!(play.status(), AllocStatus::Complete);
}

#[test]
fn a_failed_prestart_task_keeps_the_main_tasks_from_starting() {
    let mut play =
        Play::batch([rule(LifecycleRole::Prestart), rule(LifecycleRole::Main), rule(LifecycleRole::Poststop)]);
    play.go();
    assert_eq!(play.exit('a', 1), "start c");
    play.exit('c', 0);
    assert_eq!(play.status(), AllocStatus::Failed);
}

#[test]
fn it_is_running_only_once_a_task_has_started() {
    let mut play = Play::batch([rule(LifecycleRole::Main)]);
    assert_eq!(play.life.advance(&play.rules, false, |_| true, play.now), []);
    assert_eq!(play.life.advance(&play.rules, true, |_| true, play.now), [(0, Action::Start)]);
    assert_eq!(play.status(), AllocStatus::Pending);
    play.see(0, None);
    assert_eq!(play.status(), AllocStatus::Running);
}

#[test]
fn interrupted_batch_work_is_complete_only_if_a_user_stopped_it() {
    for (cause, status) in [
        (StopCause::JobStopped, AllocStatus::Complete),
        (StopCause::Requested, AllocStatus::Complete),
        (StopCause::Updated, AllocStatus::Failed),
        (StopCause::NodeLost, AllocStatus::Failed),
    ] {
        let mut play = Play::batch([rule(LifecycleRole::Main)]);
        play.go();
        play.stop(cause);
        play.exit('a', 0);
        assert_eq!(play.status(), status, "{cause:?}");
    }
}

#[test]
fn a_stop_waits_out_both_delays_then_signals_then_kills() {
    let mut play = Play::batch([TaskPolicy { shutdown_delay: 3 * SECOND, ..rule(LifecycleRole::Main) }]);
    play.rules.shutdown_delay = 7 * SECOND;
    play.go();
    assert_eq!(play.stop(StopCause::JobStopped), "");
    assert_eq!([play.wait(), play.wait(), play.wait()], [(7, "".into()), (3, "SIGINT a".into()), (5, "kill a".into())]);
}

#[test]
fn skipping_the_delays_ends_the_one_that_runs_and_those_of_tasks_stopped_later() {
    let slow = |rule| TaskPolicy { shutdown_delay: 60 * SECOND, ..rule };
    let mut play = Play::batch([slow(rule(LifecycleRole::Main)), slow(sidecar(LifecycleRole::Prestart))]);
    play.go();
    assert_eq!(play.stop(StopCause::JobStopped), "");
    play.life.skip_delays(&mut play.rules);
    assert_eq!(play.go(), "SIGINT a");
    assert_eq!(play.exit('a', 0), "SIGINT b");
}

#[test]
fn a_time_out_of_zero_kills_without_another_wake() {
    let mut play = Play::batch([TaskPolicy { kill_timeout: Duration::ZERO, ..rule(LifecycleRole::Main) }]);
    play.go();
    play.life.stop(&play.rules, StopCause::JobStopped, play.now);
    let actions = play.life.advance(&play.rules, true, |_| true, play.now);
    assert_eq!(actions, [(0, Action::Stop(Signal::SigInt)), (0, Action::Kill)]);
}

#[test]
fn a_service_that_exits_cleanly_is_restarted_and_then_fails() {
    let mut play = Play::batch([TaskPolicy { keeps_running: true, ..retrying(1) }]);
    play.go();
    play.exit('a', 0);
    assert_eq!(play.wait(), (10, "start a".into()));
    play.exit('a', 0);
    assert_eq!((play.status(), play.life.tasks[0].state.restarts), (AllocStatus::Failed, 1));
}

#[test]
fn a_users_restart_uses_no_attempt() {
    let mut play = Play::batch([rule(LifecycleRole::Prestart), rule(LifecycleRole::Main)]);
    play.go();
    play.exit('a', 0);
    assert_eq!(play.life.restart(&play.rules, Some(0), play.now), Err(Refusal::NotRunning("a".into())));
    play.life.restart(&play.rules, None, play.now).unwrap();
    assert_eq!([play.go(), play.exit('b', 130)], ["SIGINT b", "start b"]);
    play.life.restart_all(&play.rules, play.now).unwrap();
    assert_eq!([play.go(), play.exit('b', 130), play.exit('a', 0)], ["SIGINT b", "start a", "start b"]);
}

#[test]
fn a_task_that_vanished_while_the_agent_was_away_has_not_succeeded() {
    let mut play = Play::batch([rule(LifecycleRole::Main)]);
    play.go();
    play.life.adopt(&play.rules, 0, None, play.moment());
    assert_eq!((play.go(), play.status()), ("".into(), AllocStatus::Failed));
}

#[test]
fn an_allocation_that_never_began_runs_no_poststop_task() {
    let mut play = Play::batch([rule(LifecycleRole::Main), rule(LifecycleRole::Poststop)]);
    assert_eq!((play.stop(StopCause::JobStopped), play.status()), ("".into(), AllocStatus::Complete));
}

fn any_rule() -> impl Strategy<Value = TaskPolicy> {
    let hooks = [LifecycleRole::Prestart, LifecycleRole::Poststart];
    let leader = TaskPolicy { leader: true, ..retrying(1) };
    prop::sample::select(
        [&hooks.map(rule)[..], &hooks.map(sidecar), &[retrying(2), leader, rule(LifecycleRole::Poststop)]].concat(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn whatever_happened_a_stop_ends_everything(
        others in prop::collection::vec(any_rule(), 0..5),
        moves in prop::collection::vec((0..5u8, 0..6usize), 0..30),
    ) {
        let mut play = Play::batch([&[retrying(1)], &others[..]].concat());
        let count = play.rules.tasks.len();
        for (kind, task) in moves {
            play.go();
            match kind {
                0 | 1 => play.see(task % count, Some(End::Exited(Exit::Code(kind.into())))),
                2 => drop(play.life.restart(&play.rules, Some(task % count), play.now)),
                3 => drop(play.life.restart_all(&play.rules, play.now)),
                _ => play.now = play.now + 6 * SECOND,
            }
            prop_assert!(!(play.status().is_final() && play.life.has_process()));
        }
        let attempts = |play: &Play| -> Vec<u64> {
            (0..count).filter(|&task| play.rules.tasks[task].role != LifecycleRole::Poststop).map(|task| play.life.attempt(task)).collect()
        };
        let before = attempts(&play);
        play.stop(StopCause::JobStopped);
        for task in (0..count).cycle().take(count * 3) {
            play.see(task, Some(End::Exited(Exit::Code(0))));
            play.go();
        }
        prop_assert!(play.status().is_final());
        prop_assert_eq!(attempts(&play), before);
    }
}

#[test]
fn a_groups_services_wait_for_all_its_main_tasks_and_go_before_any_delay() {
    let mut play = Play::batch([rule(LifecycleRole::Prestart), retrying(1), retrying(1)]);
    play.rules.shutdown_delay = 7 * SECOND;
    let serving =
        |play: &Play| [None, Some("a"), Some("b")].map(|task| play.life.serving_since(&play.rules, task).is_some());
    play.go();
    assert_eq!(serving(&play), [false, true, false]);
    play.exit('a', 0);
    assert_eq!(serving(&play), [true, false, true]);
    play.exit('b', 1);
    assert_eq!(serving(&play), [true, false, false]);
    assert_eq!(play.stop(StopCause::JobStopped), "");
    assert_eq!(serving(&play), [false; 3]);
}

#[test]
fn a_restart_for_a_failing_check_uses_an_attempt_even_if_the_task_exits_well() {
    let mut play = Play::batch([retrying(1)]);
    play.go();
    let wedge = |play: &mut Play| {
        play.life.restart_unhealthy(&play.rules, None, "ping", play.now);
        assert_eq!([play.go(), play.exit('a', 0)], ["SIGINT a", ""]);
    };
    wedge(&mut play);
    assert_eq!(play.wait(), (10, "start a".into()));
    wedge(&mut play);
    assert_eq!(play.status(), AllocStatus::Failed);
}
