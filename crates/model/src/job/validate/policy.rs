//! Restart, reschedule, update, migrate and disconnect policies.

use crate::job::problem::Problems;
use crate::job::{
    DEFAULT_KILL_TIMEOUT_MAX, DelayFunction, FieldPath, Group, Job, Migrate, Nanos, Reschedule, Restart, RestartMode,
    Severity, Update,
};

/// With less, a task that fails at once could be restarted without pause.
const MIN_RESTART_INTERVAL: Nanos = Nanos::from_secs(5);
const CANARIES_MAX: u32 = 50_000;
const MIN_RESCHEDULE_DELAY: Nanos = Nanos::from_secs(5);
const MIN_RESCHEDULE_INTERVAL: Nanos = Nanos::from_secs(15);

pub(super) fn check(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    check_restart(&group.restart, &path.field("RestartPolicy"), Severity::Error, problems);
    for (path, task) in path.each("Tasks", &group.tasks).filter(|(_, task)| task.restart != group.restart) {
        // Only warn: Nomad does not check a task's own policy, so job files with this mistake are in use.
        check_restart(&task.restart, &path.field("RestartPolicy"), Severity::Warning, problems);
    }

    for (path, _) in path.each("Tasks", &group.tasks).filter(|(_, task)| *task.kill_timeout > DEFAULT_KILL_TIMEOUT_MAX)
    {
        let limit = Nanos(DEFAULT_KILL_TIMEOUT_MAX);
        let message = format_args!("a node cuts `kill_timeout` to {limit}, unless it has a longer `max_kill_timeout`");
        problems.warning(path.field("KillTimeout"), message);
    }

    let at = written_at(&job.reschedule, "Reschedule", &group.reschedule, path.field("ReschedulePolicy"));
    if group.reschedule.is_enabled() && job.kind.is_system() {
        problems.error(at, format_args!("a {} job runs on every node, so it takes no `reschedule`", job.kind));
    } else if group.reschedule.is_enabled() {
        check_reschedule(&group.reschedule, &at, problems);
    }

    let at = update_path(job, group, path);
    if job.kind.is_batch() && group.update.max_parallel > 0 {
        problems.error(at, format_args!("a {} job is not rolled out, so it takes no `update`", job.kind));
    } else if group.update.max_parallel > 0 {
        check_update(&group.update, &at, problems);
        check_canaries(job, group, &at.field("Canary"), problems);
        check_kill_timeouts(group, path, problems);
    } else if !job.kind.is_batch() && group.update.canary > 0 {
        problems
            .error(at.field("Canary"), "with `max_parallel = 0` all copies are replaced at once, without a `canary`");
    }

    let at = written_at(&job.migrate, "Migrate", &group.migrate, path.field("Migrate"));
    if job.kind.is_batch() && group.migrate != Migrate::default() {
        problems.error(at, format_args!("a {} job finishes where it is, so it takes no `migrate`", job.kind));
    } else {
        check_health_times(group.migrate.min_healthy_time, group.migrate.healthy_deadline, &at, problems);
    }

    problems.require(
        group.disconnect.lost_after.is_none() || group.disconnect.stop_on_client_after.is_none(),
        path.field("Disconnect"),
        "a group can have `lost_after` or `stop_on_client_after`, not both",
    );
}

pub(super) fn update_path(job: &Job, group: &Group, path: &FieldPath) -> FieldPath {
    written_at(&job.update, "Update", &group.update, path.field("Update"))
}

/// The path of the job's block if the group inherits it unchanged, so that a mistake is reported once, where it is.
fn written_at<T: PartialEq>(of_job: &Option<T>, field: &str, of_group: &T, in_group: FieldPath) -> FieldPath {
    if of_job.as_ref() == Some(of_group) { FieldPath::root().field(field) } else { in_group }
}

fn check_restart(restart: &Restart, path: &FieldPath, if_too_many: Severity, problems: &mut Problems) {
    let Restart { attempts, interval, delay, .. } = *restart;
    if interval < MIN_RESTART_INTERVAL {
        problems.error(path.field("Interval"), format_args!("`interval` must be at least {MIN_RESTART_INTERVAL}"));
    } else if delay.saturating_mul(attempts) > *interval {
        problems
            .add(
                if_too_many,
                path.clone(),
                format_args!("{attempts} restarts {delay} apart do not fit in an interval of {interval}"),
            )
            .help("lower `attempts` or `delay`, or raise `interval`");
    }
    if attempts == 0 && restart.mode == RestartMode::Delay {
        problems
            .error(path.field("Mode"), "with no attempts, the mode `delay` would wait for ever")
            .help("to turn restarts off, use `mode = \"fail\"`");
    }
}

fn check_reschedule(reschedule: &Reschedule, path: &FieldPath, problems: &mut Problems) {
    let Reschedule { attempts, interval, delay, max_delay, unlimited, .. } = *reschedule;
    if unlimited && attempts > 0 {
        problems
            .error(path.field("Attempts"), "`attempts` has no meaning while `unlimited` is true")
            .help("add `unlimited = false`, or remove `attempts`");
    }
    problems.require(
        delay >= MIN_RESCHEDULE_DELAY,
        path.field("Delay"),
        format_args!("`delay` must be at least {MIN_RESCHEDULE_DELAY}"),
    );
    problems.require(
        reschedule.delay_function == DelayFunction::Constant || max_delay >= delay,
        path.field("MaxDelay"),
        format_args!("`max_delay` is {max_delay}, less than the first delay of {delay}"),
    );
    if !unlimited && interval < MIN_RESCHEDULE_INTERVAL {
        problems.error(path.field("Interval"), format_args!("`interval` must be at least {MIN_RESCHEDULE_INTERVAL}"));
    } else if !unlimited && delay.saturating_mul(attempts) > *interval {
        problems
            .error(
                path.clone(),
                format_args!("{attempts} attempts {delay} apart do not fit in an interval of {interval}"),
            )
            .help("lower `attempts` or `delay`, or raise `interval`");
    }
}

fn check_update(update: &Update, path: &FieldPath, problems: &mut Problems) {
    let Update { healthy_deadline, progress_deadline, .. } = *update;
    check_health_times(update.min_healthy_time, healthy_deadline, path, problems);
    problems.require(
        progress_deadline.is_zero() || healthy_deadline < progress_deadline,
        path.field("ProgressDeadline"),
        format_args!("`progress_deadline` ({progress_deadline}) must exceed `healthy_deadline` ({healthy_deadline})"),
    );
    problems.require(
        !update.auto_promote || update.canary > 0,
        path.field("AutoPromote"),
        "`auto_promote` needs a `canary`",
    );
}

fn check_canaries(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    let canary = group.update.canary;
    if job.kind.is_system() {
        problems.require(canary <= 100, path.clone(), "in a system job `canary` is a percentage of nodes, up to 100");
    } else {
        problems.require(canary <= CANARIES_MAX, path.clone(), format_args!("`canary` can be at most {CANARIES_MAX}"));
    }
    problems.require(
        canary == 0 || group.volumes.values().all(|volume| !volume.per_alloc),
        path.clone(),
        "a canary would share the `per_alloc` volume of the copy that it runs beside",
    );
}

fn check_kill_timeouts(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let deadline = group.update.progress_deadline;
    for (path, _) in
        path.each("Tasks", &group.tasks).filter(|(_, task)| !deadline.is_zero() && task.kill_timeout > deadline)
    {
        problems
            .error(
                path.field("KillTimeout"),
                format_args!("`kill_timeout` is longer than a rollout waits ({deadline})"),
            )
            .help("raise `progress_deadline` in `update`");
    }
}

fn check_health_times(minimum: Nanos, deadline: Nanos, path: &FieldPath, problems: &mut Problems) {
    problems.require(
        minimum < deadline,
        path.field("MinHealthyTime"),
        format_args!("`min_healthy_time` ({minimum}) must be less than `healthy_deadline` ({deadline})"),
    );
}
