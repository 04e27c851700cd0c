//! What must be done to a running task because its templates or credentials have changed.

use std::time::Duration;

use drover_model::job::{ChangeMode, ChangeScript, Signal, Template};
use futures_util::future::BoxFuture;
use tokio::time::Instant;

/// Any number of changes, merged so that they cause at most one restart.
#[derive(Default)]
pub struct Changes {
    /// When the last change was written. A task that has started since needs none of this.
    pub at: Option<Instant>,
    /// Why the task must restart. A restart makes the signals and scripts needless.
    pub restart: Option<String>,
    /// How long the restart may wait for its turn, if it is for a secret that is about to expire.
    pub restart_within: Option<Duration>,
    pub signals: Vec<Signal>,
    pub scripts: Vec<ChangeScript>,
    /// Leases to revoke once the rest has been applied.
    pub unused_leases: Vec<Lease>,
}

impl Changes {
    /// What a `change_mode` asks for now. `why` is the reason for a restart.
    pub(crate) fn new(mode: ChangeMode, signal: Option<Signal>, why: String, restart_within: Option<Duration>) -> Self {
        let changes = Self { at: Some(Instant::now()), ..Self::default() };
        match mode {
            ChangeMode::Restart => Self { restart: Some(why), restart_within, ..changes },
            ChangeMode::Signal => Self { signals: signal.into_iter().collect(), ..changes },
            ChangeMode::Script | ChangeMode::Noop => changes,
        }
    }

    pub(crate) fn of_template(template: &Template, restart_within: Option<Duration>) -> Self {
        let why = format!("the template {:?} has changed", template.destination);
        let script = template.change_script.iter().filter(|_| template.change_mode == ChangeMode::Script);
        Self {
            scripts: script.cloned().collect(),
            ..Self::new(template.change_mode, template.change_signal, why, restart_within)
        }
    }

    pub fn merge(&mut self, mut later: Self) {
        later.signals.retain(|signal| !self.signals.contains(signal));
        later.scripts.retain(|script| !self.scripts.contains(script));
        self.at = later.at.or(self.at);
        self.restart = self.restart.take().or(later.restart);
        self.restart_within = self.restart_within.into_iter().chain(later.restart_within).min();
        self.signals.extend(later.signals);
        self.scripts.extend(later.scripts);
        self.unused_leases.extend(later.unused_leases);
    }
}

/// A Vault lease that no template uses any more, though the task's process still may. It is renewed until it is revoked.
/// Dropping it leaves the lease for the next agent.
pub struct Lease(pub(crate) BoxFuture<'static, ()>);

impl Lease {
    pub async fn revoke(self) {
        self.0.await;
    }
}
