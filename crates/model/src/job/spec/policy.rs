//! What happens to an allocation when it fails, is updated, has to migrate or loses its servers.

use drover_derive::spec;

use super::JobKind;
use crate::job::Nanos;

const DAY: Nanos = Nanos::from_secs(24 * 3600);

/// The `restart` block: starting a failed task again on the same node.
#[spec]
pub struct Restart {
    #[spec(default = 2)]
    pub attempts: u32,
    #[spec(default = "30m")]
    pub interval: Nanos,
    #[spec(default = "15s")]
    pub delay: Nanos,
    pub mode: RestartMode,
    pub render_templates: bool,
}

/// What follows when the attempts of an interval are used up.
#[spec]
pub enum RestartMode {
    Fail,
    Delay,
}

/// The `reschedule` block: replacing a failed allocation.
#[spec]
pub struct Reschedule {
    pub attempts: u32,
    pub interval: Nanos,
    #[spec(default = "30s")]
    pub delay: Nanos,
    pub delay_function: DelayFunction,
    #[spec(default = "1h")]
    pub max_delay: Nanos,
    #[spec(default = true)]
    pub unlimited: bool,
}

/// How the delay grows between reschedules.
#[spec]
pub enum DelayFunction {
    Exponential,
    Constant,
    Fibonacci,
}

/// The default of a node's `max_kill_timeout`. Other work may be waiting for what a stopping task holds.
pub const DEFAULT_KILL_TIMEOUT_MAX: std::time::Duration = std::time::Duration::from_secs(3600);

/// The `update` block: rolling out a new version.
#[spec]
pub struct Update {
    /// Zero replaces every allocation at once. Always zero for batch jobs.
    #[spec(default = 1)]
    pub max_parallel: u32,
    #[spec(default = "30s", zero_is_unset)]
    pub stagger: Nanos,
    /// Whether the author of a system job wrote a `stagger` that equals the default. Only then does that one count.
    #[spec(json_only, since = 3, servers_only)]
    pub explicit_stagger: bool,
    pub health_check: HealthCheck,
    #[spec(default = "10s")]
    pub min_healthy_time: Nanos,
    #[spec(default = "5m", zero_is_unset)]
    pub healthy_deadline: Nanos,
    /// Zero fails the deployment at its first unhealthy allocation.
    #[spec(default = "10m")]
    pub progress_deadline: Nanos,
    pub canary: u32,
    pub auto_revert: bool,
    pub auto_promote: bool,
}

impl Update {
    /// How long one step's allocations must be healthy before the next step. A system job may say so with the older
    /// `stagger`.
    pub fn step_time(&self, is_system: bool) -> Nanos {
        let is_staggered = is_system && (self.explicit_stagger || self.stagger != Self::default().stagger);
        if is_staggered { self.min_healthy_time.max(self.stagger) } else { self.min_healthy_time }
    }
}

/// The `migrate` block: moving allocations off a draining node.
#[spec]
pub struct Migrate {
    #[spec(default = 1)]
    pub max_parallel: u32,
    pub health_check: HealthCheck,
    #[spec(default = "10s")]
    pub min_healthy_time: Nanos,
    #[spec(default = "5m")]
    pub healthy_deadline: Nanos,
    /// Whether to keep the old allocation until the new one is healthy.
    pub overlap: bool,
}

/// What makes a new allocation healthy.
#[spec]
pub enum HealthCheck {
    /// The tasks run, and their checks, if any, pass.
    Checks,
    /// The tasks run.
    TaskStates,
    /// A user says so.
    Manual,
}

/// The `disconnect` block: what happens to allocations on a node that has lost its servers.
#[spec]
pub struct Disconnect {
    /// How long the allocations count as unknown, and may come back, before they are lost.
    #[spec(zero_is_unset)]
    pub lost_after: Option<Nanos>,
    /// How long the node keeps the allocations running.
    #[spec(zero_is_unset)]
    pub stop_on_client_after: Option<Nanos>,
    #[spec(default = true)]
    pub replace: bool,
    /// Whether the author wrote `replace = true`, in a group with volumes. Only then is a volume's single writer
    /// replaced while it may still be running.
    #[spec(json_only, since = 3, servers_only)]
    pub replace_writer: bool,
    pub reconcile: Reconcile,
}

/// Which allocation is kept when the original reconnects.
#[spec]
pub enum Reconcile {
    BestScore,
    KeepOriginal,
    KeepReplacement,
    LongestRunning,
}

impl Restart {
    pub fn default_for(kind: JobKind) -> Self {
        if kind.is_batch() { Self { attempts: 3, interval: DAY, ..Self::default() } } else { Self::default() }
    }
}

impl Reschedule {
    pub fn default_for(kind: JobKind) -> Self {
        let never = Self {
            delay: Nanos::from_secs(5),
            delay_function: DelayFunction::Constant,
            max_delay: Nanos::ZERO,
            unlimited: false,
            ..Self::default()
        };
        match kind {
            JobKind::Service => Self::default(),
            JobKind::Batch => Self { attempts: 1, interval: DAY, ..never },
            JobKind::System | JobKind::Sysbatch => never,
        }
    }

    /// Whether a failed allocation can be replaced at all.
    pub fn is_enabled(&self) -> bool {
        self.unlimited || self.attempts > 0
    }
}
