//! Whole lifecycles, run against a driver made of a few lines.

use drover_model::{Mhz, Mib};
use proptest::prelude::*;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn task_policy(role: LifecycleRole) -> TaskPolicy {
    TaskPolicy {
        phases: &[drover_model::job::Phase::Main],
        role,
        sidecar: false,
        leader: false,
        restarts_on_success: false,
        restart: restart::RestartPolicy {
            attempts: 0,
            interval: 600 * SECOND,
            delay: 10 * SECOND,
            fails_when_exhausted: true,
        },
        shutdown_delay: Duration::ZERO,
        kill_signal: Signal::SigInt,
        kill_timeout: 5 * SECOND,
        is_kill_timeout_capped: false,
        cpu: Mhz(100),
        memory: Mib(10),
    }
}

fn sidecar(role: LifecycleRole) -> TaskPolicy {
    TaskPolicy { sidecar: true, restarts_on_success: true, ..task_policy(role) }
}

fn retrying(attempts: u32) -> TaskPolicy {
    let main = task_policy(LifecycleRole::Main);
    TaskPolicy { restart: restart::RestartPolicy { attempts, ..main.restart }, ..main }
}

/// Tasks are named a, b, c... Each step returns what was asked of the driver, as in `start a, SIGINT b`.
struct Scenario {
    lifecycle: AllocLifecycle,
    policy: GroupPolicy,
    now: Timestamp,
}

impl Scenario {
    fn batch(tasks: impl Into<Vec<TaskPolicy>>) -> Self {
        let policy = GroupPolicy { batch: true, max_run: None, shutdown_delay: Duration::ZERO, tasks: tasks.into() };
        let names = ('a'..).take(policy.tasks.len()).map(|name| name.to_string().into());
        Self { lifecycle: AllocLifecycle::new(names, Timestamp(0)), policy, now: Timestamp(0) }
    }

    fn time(&self) -> TimeAndJitter {
        TimeAndJitter { now: self.now, jitter: 0.0 }
    }

    fn see(&mut self, task: usize, end: Option<TaskEnd>) {
        let (attempt, ended) = (self.lifecycle.attempt(task), end.map(|end| (self.now, end)));
        let status = TaskStatus { started: Some(self.now), ended, ..TaskStatus::starting(attempt) };
        self.lifecycle.observe(&self.policy, task, status, self.time());
    }

    fn go(&mut self) -> String {
        let mut asked = Vec::new();
        while let actions @ [_, ..] = &self.lifecycle.advance(&self.policy, true, |_| true, self.now)[..] {
            for &(task, action) in actions {
                let name = self.lifecycle.tasks[task].state.name.clone();
                asked.push(match action {
                    DriverAction::Start => format!("start {name}"),
                    DriverAction::Signal(signal) | DriverAction::Stop(signal) => format!("{signal} {name}"),
                    DriverAction::Kill => format!("kill {name}"),
                });
                self.see(task, None);
            }
        }
        asked.join(", ")
    }

    fn exit(&mut self, task: char, code: i32) -> String {
        self.see(task as usize - 'a' as usize, Some(TaskEnd::Exited(Exit::Code(code))));
        self.go()
    }

    fn stop(&mut self, cause: StopCause) -> String {
        self.lifecycle.stop(&self.policy, cause, self.now);
        self.go()
    }

    fn wait(&mut self) -> (u64, String) {
        let pause = self.lifecycle.next_wake(self.now).unwrap();
        self.now = self.now + pause;
        (pause.as_secs(), self.go())
    }

    fn status(&self) -> AllocStatus {
        self.lifecycle.progress(&self.policy).status
    }
}

#[test]
fn a_restart_for_a_secret_that_runs_out_waits_for_its_turn_only_so_long() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main)]);
    assert_eq!(scenario.go(), "start a");
    scenario.lifecycle.mark_outdated(0, "its file has changed".into(), None);
    scenario.lifecycle.mark_outdated(0, "its secret is new".into(), Some(Timestamp::from_seconds(60)));
    let at = |seconds| {
        scenario.now = Timestamp::from_seconds(seconds);
        scenario.lifecycle.restart_outdated(&scenario.policy, Some(0), scenario.now);
        scenario.go()
    };
    assert_eq!([59, 60].map(at), ["", "SIGINT a"]);
}

#[test]
fn a_leader_that_the_supervisor_stopped_has_not_succeeded() {
    let mut scenario = Scenario::batch([TaskPolicy { leader: true, ..task_policy(LifecycleRole::Main) }]);
    assert_eq!(scenario.go(), "start a");
    scenario.see(0, Some(TaskEnd::Expired(Some(Exit::Code(0)))));
    assert_eq!((scenario.go(), scenario.status()), (String::new(), AllocStatus::Failed));
}

#[test]
fn an_overdue_group_is_killed_at_once_and_runs_no_poststop_task() {
    let slow = TaskPolicy { shutdown_delay: 60 * SECOND, ..task_policy(LifecycleRole::Main) };
    let mut scenario = Scenario::batch([slow, sidecar(LifecycleRole::Prestart), task_policy(LifecycleRole::Poststop)]);
    assert_eq!(scenario.go(), "start b, start a");
    scenario.lifecycle.kill(&scenario.policy, scenario.now);
    assert_eq!(scenario.go(), "kill a, kill b");
    assert_eq!([scenario.exit('a', 0), scenario.exit('b', 0)], ["", ""]);
    assert_eq!(scenario.status(), AllocStatus::Failed);
}

#[test]
fn the_time_limit_spans_restarts_outlasts_a_clock_set_back_and_spares_poststop_tasks() {
    let mut scenario = Scenario::batch([retrying(1), task_policy(LifecycleRole::Poststop)]);
    scenario.policy.max_run = Some(Duration::from_secs(1000));
    scenario.now = Timestamp::from_seconds(50);
    assert_eq!(scenario.go(), "start a");
    scenario.now = Timestamp(0);
    assert_eq!(scenario.go(), "");
    assert_eq!(scenario.exit('a', 1), "");
    let (delay, asked) = scenario.wait();
    assert_eq!((asked.as_str(), scenario.wait()), ("start a", (1000 - delay, "SIGINT a".into())));
    assert_eq!(scenario.exit('a', 0), "start b");
    assert_eq!(scenario.exit('b', 0), "");
    assert_eq!(
        (scenario.status(), scenario.lifecycle.progress(&scenario.policy).timed_out),
        (AllocStatus::Failed, true)
    );
}

#[test]
fn an_eviction_kills_at_once_spares_poststop_tasks_and_fails_the_group() {
    let slow = TaskPolicy { shutdown_delay: 60 * SECOND, ..retrying(3) };
    let mut scenario = Scenario::batch([slow, sidecar(LifecycleRole::Prestart), task_policy(LifecycleRole::Poststop)]);
    scenario.policy.shutdown_delay = 60 * SECOND;
    scenario.go();
    scenario.lifecycle.evict(&scenario.policy, Mib(900), Mib(300), scenario.now);
    assert_eq!(scenario.go(), "kill a, kill b");
    assert_eq!([scenario.exit('a', 137), scenario.exit('b', 137), scenario.exit('c', 0)], ["", "start c", ""]);
    assert_eq!(
        (scenario.status(), scenario.lifecycle.progress(&scenario.policy).timed_out),
        (AllocStatus::Failed, false)
    );
}

#[test]
fn hooks_run_around_the_main_tasks_and_the_leader_ends_the_group() {
    let leader = TaskPolicy { leader: true, ..task_policy(LifecycleRole::Main) };
    let hooks = [
        task_policy(LifecycleRole::Prestart),
        sidecar(LifecycleRole::Prestart),
        task_policy(LifecycleRole::Poststart),
        task_policy(LifecycleRole::Poststop),
    ];
    let mut scenario = Scenario::batch([&hooks[..], &[leader, task_policy(LifecycleRole::Main)]].concat());
    assert_eq!(scenario.go(), "start a, start b");
    assert_eq!(scenario.exit('a', 0), "start e, start f, start c");
    assert_eq!(scenario.exit('c', 0), "");
    assert_eq!(scenario.exit('e', 0), "SIGINT f");
    assert_eq!(scenario.exit('f', 130), "SIGINT b");
    assert_eq!(scenario.exit('b', 130), "start d");
    assert_eq!(scenario.status(), AllocStatus::Running);
    assert_eq!(scenario.exit('d', 0), "");
    assert_eq!(scenario.status(), AllocStatus::Complete);
}

#[test]
fn a_failed_prestart_task_keeps_the_main_tasks_from_starting() {
    let mut scenario = Scenario::batch([
        task_policy(LifecycleRole::Prestart),
        task_policy(LifecycleRole::Main),
        task_policy(LifecycleRole::Poststop),
    ]);
    scenario.go();
    assert_eq!(scenario.exit('a', 1), "start c");
    scenario.exit('c', 0);
    assert_eq!(scenario.status(), AllocStatus::Failed);
}

#[test]
fn it_is_running_only_once_a_task_has_started() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main)]);
    assert_eq!(scenario.lifecycle.advance(&scenario.policy, false, |_| true, scenario.now), []);
    assert_eq!(scenario.lifecycle.advance(&scenario.policy, true, |_| true, scenario.now), [(0, DriverAction::Start)]);
    assert_eq!(scenario.status(), AllocStatus::Pending);
    scenario.see(0, None);
    assert_eq!(scenario.status(), AllocStatus::Running);
}

#[test]
fn interrupted_batch_work_is_complete_only_if_a_user_stopped_it() {
    for (cause, status) in [
        (StopCause::JobStopped, AllocStatus::Complete),
        (StopCause::Requested, AllocStatus::Complete),
        (StopCause::Updated, AllocStatus::Failed),
        (StopCause::NodeLost, AllocStatus::Failed),
    ] {
        let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main)]);
        scenario.go();
        scenario.stop(cause);
        scenario.exit('a', 0);
        assert_eq!(scenario.status(), status, "{cause:?}");
    }
}

#[test]
fn a_stop_waits_out_both_delays_then_signals_then_kills() {
    let mut scenario = Scenario::batch([TaskPolicy { shutdown_delay: 3 * SECOND, ..task_policy(LifecycleRole::Main) }]);
    scenario.policy.shutdown_delay = 7 * SECOND;
    scenario.go();
    assert_eq!(scenario.stop(StopCause::JobStopped), "");
    assert_eq!(
        [scenario.wait(), scenario.wait(), scenario.wait()],
        [(7, "".into()), (3, "SIGINT a".into()), (5, "kill a".into())]
    );
}

#[test]
fn skipping_the_delays_ends_the_one_that_runs_and_those_of_tasks_stopped_later() {
    let slow = |task_policy| TaskPolicy { shutdown_delay: 60 * SECOND, ..task_policy };
    let mut scenario =
        Scenario::batch([slow(task_policy(LifecycleRole::Main)), slow(sidecar(LifecycleRole::Prestart))]);
    scenario.go();
    assert_eq!(scenario.stop(StopCause::JobStopped), "");
    scenario.lifecycle.skip_delays(&mut scenario.policy);
    assert_eq!(scenario.go(), "SIGINT a");
    assert_eq!(scenario.exit('a', 0), "SIGINT b");
}

#[test]
fn a_time_out_of_zero_kills_without_another_wake() {
    let mut scenario =
        Scenario::batch([TaskPolicy { kill_timeout: Duration::ZERO, ..task_policy(LifecycleRole::Main) }]);
    scenario.go();
    scenario.lifecycle.stop(&scenario.policy, StopCause::JobStopped, scenario.now);
    let actions = scenario.lifecycle.advance(&scenario.policy, true, |_| true, scenario.now);
    assert_eq!(actions, [(0, DriverAction::Stop(Signal::SigInt)), (0, DriverAction::Kill)]);
}

#[test]
fn a_service_that_exits_cleanly_is_restarted_and_then_fails() {
    let mut scenario = Scenario::batch([TaskPolicy { restarts_on_success: true, ..retrying(1) }]);
    scenario.go();
    scenario.exit('a', 0);
    assert_eq!(scenario.wait(), (10, "start a".into()));
    scenario.exit('a', 0);
    assert_eq!((scenario.status(), scenario.lifecycle.tasks[0].state.restarts), (AllocStatus::Failed, 1));
}

#[test]
fn a_users_restart_uses_no_attempt() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Prestart), task_policy(LifecycleRole::Main)]);
    scenario.go();
    scenario.exit('a', 0);
    assert_eq!(
        scenario.lifecycle.restart(&scenario.policy, Some(0), scenario.now),
        Err(CommandError::NotRunning("a".into()))
    );
    scenario.lifecycle.restart(&scenario.policy, None, scenario.now).unwrap();
    assert_eq!([scenario.go(), scenario.exit('b', 130)], ["SIGINT b", "start b"]);
    scenario.lifecycle.restart_all(&scenario.policy, scenario.now).unwrap();
    assert_eq!([scenario.go(), scenario.exit('b', 130), scenario.exit('a', 0)], ["SIGINT b", "start a", "start b"]);
}

/// A prestart sidecar `a`, a leader `b`, another main task `c` and a poststart sidecar `d`, all running.
fn with_sidecars() -> Scenario {
    let retried = |task_policy| TaskPolicy { restart: retrying(1).restart, ..task_policy };
    let leader = TaskPolicy { leader: true, ..retrying(1) };
    let [before, after] = [LifecycleRole::Prestart, LifecycleRole::Poststart].map(sidecar).map(retried);
    let mut scenario = Scenario::batch([before, leader, retrying(1), after]);
    assert_eq!(scenario.go(), "start a, start b, start c, start d");
    scenario
}

#[test]
fn a_restart_of_any_cause_keeps_the_groups_delay_and_both_orders() {
    let causes: [fn(&mut Scenario); 4] = [
        |scenario| scenario.lifecycle.restart(&scenario.policy, None, scenario.now).unwrap(),
        |scenario| scenario.lifecycle.restart_all(&scenario.policy, scenario.now).unwrap(),
        |scenario| scenario.lifecycle.restart_unhealthy(&scenario.policy, None, "ping", scenario.now),
        |scenario| {
            for task in 0..4 {
                scenario.lifecycle.mark_outdated(task, "its file has changed".into(), None);
            }
            scenario.lifecycle.restart_outdated(&scenario.policy, None, scenario.now);
        },
    ];
    for (number, cause) in causes.into_iter().enumerate() {
        let mut scenario = with_sidecars();
        scenario.policy.shutdown_delay = 7 * SECOND;
        for task_policy in &mut scenario.policy.tasks {
            task_policy.restart.delay = Duration::ZERO;
        }
        cause(&mut scenario);
        assert_eq!(scenario.lifecycle.serving_since(&scenario.policy, None), None, "cause {number}");
        assert_eq!((scenario.go(), scenario.wait()), (String::new(), (7, "SIGINT b".into())), "cause {number}");
        let asked = ['b', 'c', 'd', 'a'].map(|task| scenario.exit(task, 130));
        let expected = ["SIGINT c", "SIGINT a, SIGINT d", "", "start a, start b, start c, start d"];
        assert_eq!(asked, expected, "cause {number}");
    }
}

#[test]
fn a_shutdown_takes_over_a_restart_that_waits_and_keeps_the_order() {
    let mut scenario = with_sidecars();
    scenario.policy.shutdown_delay = 7 * SECOND;
    scenario.lifecycle.restart(&scenario.policy, Some(0), scenario.now).unwrap();
    scenario.now = scenario.now + 6 * SECOND;
    assert_eq!((scenario.stop(StopCause::JobStopped), scenario.wait()), (String::new(), (7, "SIGINT b".into())));
}

#[test]
fn work_that_finishes_while_its_restart_waits_does_not_run_again() {
    let mut scenario = Scenario::batch([retrying(1)]);
    scenario.policy.shutdown_delay = 7 * SECOND;
    scenario.go();
    scenario.lifecycle.restart(&scenario.policy, None, scenario.now).unwrap();
    assert_eq!((scenario.exit('a', 0), scenario.status()), (String::new(), AllocStatus::Complete));
}

#[test]
fn after_a_reboot_the_hooks_run_again_in_order_and_finished_work_does_not() {
    let slow = restart::RestartPolicy { delay: 20 * SECOND, ..retrying(1).restart };
    let tunnel = TaskPolicy { restart: slow, ..sidecar(LifecycleRole::Prestart) };
    let [before, after] = [LifecycleRole::Prestart, LifecycleRole::Poststart].map(task_policy);
    let mut scenario = Scenario::batch([before, tunnel, retrying(1), retrying(1), after]);
    let boot = |scenario: &mut Scenario, id| {
        scenario.lifecycle.observe_boot(&scenario.policy, id, scenario.now);
        scenario.go()
    };
    assert_eq!(boot(&mut scenario, "first"), "start a, start b");
    assert_eq!(['a', 'd', 'e'].map(|task| scenario.exit(task, 0)), ["start c, start d, start e", "", ""]);
    assert_eq!(boot(&mut scenario, "first"), "");
    for task in [1, 2] {
        scenario.lifecycle.adopt(&scenario.policy, task, None, scenario.time());
    }
    assert_eq!([boot(&mut scenario, "second"), scenario.exit('a', 0)], ["start a", ""]);
    assert_eq!([scenario.wait(), scenario.wait()], [(10, String::new()), (10, "start b, start c, start e".into())]);
}

#[test]
fn a_task_that_vanished_while_the_agent_was_away_has_not_succeeded() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main)]);
    scenario.go();
    scenario.lifecycle.adopt(&scenario.policy, 0, None, scenario.time());
    assert_eq!((scenario.go(), scenario.status()), ("".into(), AllocStatus::Failed));
}

#[test]
fn an_allocation_that_never_began_runs_no_poststop_task() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main), task_policy(LifecycleRole::Poststop)]);
    assert_eq!((scenario.stop(StopCause::JobStopped), scenario.status()), ("".into(), AllocStatus::Complete));
}

fn any_rule() -> impl Strategy<Value = TaskPolicy> {
    let hooks = [LifecycleRole::Prestart, LifecycleRole::Poststart];
    let leader = TaskPolicy { leader: true, ..retrying(1) };
    prop::sample::select(
        [
            &hooks.map(task_policy)[..],
            &hooks.map(sidecar),
            &[retrying(2), leader, task_policy(LifecycleRole::Poststop)],
        ]
        .concat(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn whatever_happened_a_stop_ends_everything(
        others in prop::collection::vec(any_rule(), 0..5),
        moves in prop::collection::vec((0..7u8, 0..6usize), 0..30),
    ) {
        let mut scenario = Scenario::batch([&[retrying(1)], &others[..]].concat());
        let count = scenario.policy.tasks.len();
        for (kind, task) in moves {
            scenario.go();
            match kind {
                0 | 1 => scenario.see(task % count, Some(TaskEnd::Exited(Exit::Code(kind.into())))),
                2 => drop(scenario.lifecycle.restart(&scenario.policy, Some(task % count), scenario.now)),
                3 => drop(scenario.lifecycle.restart_all(&scenario.policy, scenario.now)),
                4 => drop(scenario.lifecycle.restart(&scenario.policy, None, scenario.now)),
                5 => scenario.lifecycle.restart_unhealthy(&scenario.policy, None, "ping", scenario.now),
                _ => scenario.now = scenario.now + 6 * SECOND,
            }
            prop_assert!(!(scenario.status().is_final() && scenario.lifecycle.has_process()));
            scenario.go();
            let lifecycle = &scenario.lifecycle;
            let is_stuck = !lifecycle.has_process() && lifecycle.next_wake(scenario.now).is_none();
            prop_assert!(!is_stuck || lifecycle.has_finished(), "{lifecycle:#?}");
        }
        let attempts = |scenario: &Scenario| -> Vec<u64> {
            (0..count).filter(|&task| scenario.policy.tasks[task].role != LifecycleRole::Poststop).map(|task| scenario.lifecycle.attempt(task)).collect()
        };
        let before = attempts(&scenario);
        scenario.stop(StopCause::JobStopped);
        for task in (0..count).cycle().take(count * 3) {
            scenario.see(task, Some(TaskEnd::Exited(Exit::Code(0))));
            scenario.go();
        }
        prop_assert!(scenario.status().is_final());
        prop_assert_eq!(attempts(&scenario), before);
    }
}

#[test]
fn a_groups_services_wait_for_all_its_main_tasks_and_go_before_any_delay() {
    let mut scenario = Scenario::batch([task_policy(LifecycleRole::Prestart), retrying(1), retrying(1)]);
    scenario.policy.shutdown_delay = 7 * SECOND;
    let serving = |scenario: &Scenario| {
        [None, Some("a"), Some("b")].map(|task| scenario.lifecycle.serving_since(&scenario.policy, task).is_some())
    };
    scenario.go();
    assert_eq!(serving(&scenario), [false, true, false]);
    scenario.exit('a', 0);
    assert_eq!(serving(&scenario), [true, false, true]);
    scenario.exit('b', 1);
    assert_eq!(serving(&scenario), [true, false, false]);
    assert_eq!(scenario.stop(StopCause::JobStopped), "");
    assert_eq!(serving(&scenario), [false; 3]);
}

#[test]
fn a_restart_for_a_failing_check_uses_an_attempt_even_if_the_task_exits_well() {
    let mut scenario = Scenario::batch([retrying(1)]);
    scenario.go();
    let wedge = |scenario: &mut Scenario| {
        scenario.lifecycle.restart_unhealthy(&scenario.policy, None, "ping", scenario.now);
        assert_eq!([scenario.go(), scenario.exit('a', 0)], ["SIGINT a", ""]);
    };
    wedge(&mut scenario);
    assert_eq!(scenario.wait(), (10, "start a".into()));
    wedge(&mut scenario);
    assert_eq!(scenario.status(), AllocStatus::Failed);
}

#[test]
fn a_drains_deadline_ends_a_poststop_task_once_it_has_had_its_time() {
    for (deadline, ends_at) in [(3, 10), (60, 60)] {
        let mut scenario = Scenario::batch([task_policy(LifecycleRole::Main), task_policy(LifecycleRole::Poststop)]);
        scenario.go();
        scenario.stop(StopCause::Drained);
        assert_eq!(scenario.exit('a', 0), "start b");
        let enforce = |scenario: &mut Scenario| {
            scenario.lifecycle.enforce_drain_deadline(&scenario.policy, Timestamp(0) + deadline * SECOND, scenario.now)
        };
        assert_eq!(enforce(&mut scenario), Some(ends_at * SECOND));
        assert_eq!(scenario.go(), "");
        scenario.now = scenario.now + ends_at * SECOND;
        assert_eq!(enforce(&mut scenario), None);
        assert_eq!(scenario.go(), "SIGINT b");
    }
}
