//! What the next agent must know of a task's container.

use drover_driver::{TaskEnd, TaskStatus};
use drover_model::Timestamp;
use drover_model::alloc::event::{Exit, TaskEventKind};
use drover_supervisor::{LogPosition, Logs};
use serde::{Deserialize, Serialize};

use crate::image::ImageName;
use crate::store::Record;

/// The latest attempt of a task that got as far as a container. Its key is the task's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ContainerRecord {
    pub attempt: u64,
    pub id: String,
    /// The id of the pause container, if the task joins its group's network.
    #[serde(rename = "anchor")]
    pub pause_id: Option<String>,
    pub image: ImageName,
    pub tty: bool,
    pub advertise_ipv6: bool,
    pub logs: Option<Logs>,
    /// The boot of the machine in which the container was made.
    #[serde(rename = "boot")]
    pub boot_id: String,
    /// Whether the sources of its mounts are pinned. Pins go with the agent, so the next one cannot start the container.
    pub is_pinned: bool,
    pub started: Option<Timestamp>,
    pub ended: Option<(Timestamp, Outcome)>,
    /// Whether the supervisor stopped or refused the container at its deadline.
    #[serde(default)]
    pub is_expired: bool,
    /// Where stdout and stderr begin in the task's files, while a relay carries them. Otherwise the agent copies them
    /// from Docker's log, as it does for a container that release 0.2 started.
    #[serde(default)]
    pub relayed_from: Option<[Option<LogPosition>; 2]>,
}

impl Record for ContainerRecord {
    const PREFIX: &str = "task/";
}

/// How an attempt ended.
pub(crate) type Outcome = Result<Exit, StartFailure>;

/// Why a container did not start, in the words of the task's event. They are redacted already.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum StartFailure {
    /// Another attempt may fare better.
    #[serde(rename = "Passing")]
    Transient(String),
    #[serde(rename = "Lasting")]
    Permanent(String),
}

impl StartFailure {
    pub(crate) fn new(is_permanent: bool, reason: String) -> Self {
        if is_permanent { Self::Permanent(reason) } else { Self::Transient(reason) }
    }
}

impl From<StartFailure> for TaskEnd {
    fn from(failure: StartFailure) -> Self {
        match failure {
            StartFailure::Transient(reason) => Self::NotStarted(reason),
            StartFailure::Permanent(reason) => Self::Unrecoverable(TaskEventKind::DriverFailed(reason)),
        }
    }
}

impl ContainerRecord {
    pub(crate) fn status(&self) -> TaskStatus {
        let end = |outcome: Outcome| match outcome {
            _ if self.is_expired => TaskEnd::Expired(outcome.ok()),
            Ok(exit) => TaskEnd::Exited(exit),
            Err(failure) => failure.into(),
        };
        let ended = self.ended.clone().map(|(at, outcome)| (at, end(outcome)));
        TaskStatus { attempt: self.attempt, started: self.started, ended, log_error: None, limit_error: None }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_of_release_0_2_is_read() {
        let stored = json!({
            "attempt": 1, "id": "c", "anchor": "p", "image": "redis:7", "tty": false, "advertise_ipv6": false,
            "logs": null, "boot": "b", "is_pinned": false, "started": null, "ended": [7, { "Err": { "Passing": "no" } }],
        });
        let record: ContainerRecord = serde_json::from_value(stored).unwrap();
        assert_eq!((record.pause_id.as_deref(), &*record.boot_id), (Some("p"), "b"));
        assert_eq!(record.status(), TaskStatus::failed(1, Timestamp(7), TaskEnd::NotStarted("no".into())));
    }
}
