//! Format versions, which let adjacent releases run together.

use std::fmt;
use std::sync::Arc;

use crate::Job;
use crate::alloc::progress::Progress;
use crate::job::schema::{Reader, Spec};
use crate::job::{Group, HealthCheck};
use crate::node::NodeInfo;

/// The attribute in which a node reports its [`Format`]. A node recorded under format 1 has none.
pub const FORMAT_ATTRIBUTE: &str = "drover.format";

/// A generation of what agents store and send. A release reads its own and every earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    One = 1,
    /// Adds deployments, drains, scaling, launches of batch work and dependencies.
    Two = 2,
    /// Adds volumes and their claims as records of the cluster.
    Three = 3,
}

impl Format {
    pub const NEWEST: Self = Self::Three;

    pub const fn number(self) -> u32 {
        self as u32
    }

    /// The newest format that this release shares with one that reads up to `number`.
    pub const fn up_to(number: u32) -> Self {
        match number {
            ..=1 => Self::One,
            2 => Self::Two,
            3.. => Self::Three,
        }
    }

    /// Format 2 if `is_new`, or else format 1.
    pub fn two_if(is_new: bool) -> Self {
        if is_new { Self::Two } else { Self::One }
    }

    /// Format 3 if `is_new`, or else format 1.
    pub fn three_if(is_new: bool) -> Self {
        if is_new { Self::Three } else { Self::One }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

impl NodeInfo {
    pub fn format(&self) -> Format {
        self.attributes.get(FORMAT_ATTRIBUTE).and_then(|text| text.parse().ok()).map_or(Format::One, Format::up_to)
    }

    /// The description without the fields that are newer than `format`, or `None` if it has none. An older server would
    /// drop those fields, and its state would then differ from the leader's.
    pub fn downgraded(&self, format: Format) -> Option<Self> {
        let is_newer = self.admission.is_some() || self.volumes.values().any(|volume| volume.format() > format);
        if format >= Format::Three || !is_newer {
            return None;
        }
        let mut info = Self { admission: None, ..self.clone() };
        for volume in info.volumes.values_mut() {
            volume.downgrade();
        }
        Some(info)
    }
}

impl Progress {
    /// Removes the fields that are newer than `format`, for the same reason as [`NodeInfo::downgraded`]. A node reports
    /// again in the session that it opens once the format is raised.
    pub fn downgrade(&mut self, format: Format) {
        for task in self.tasks.iter_mut().filter(|_| format < Format::Three) {
            task.stale_templates.clear();
            task.is_image_refused = false;
        }
    }
}

impl Job {
    /// The format that every server must read before this job is stored. Most fields declare theirs with `since`. Those
    /// listed here were decoded by format 1 too, which ignored them.
    pub fn format(&self) -> Format {
        let is_new = |group: &Group| {
            let update = &group.update;
            update.canary > 0
                || update.auto_revert
                || update.health_check == HealthCheck::Manual
                || group.scaling.is_some()
                || group.max_run_duration.is_some()
                || group.tasks.iter().any(|task| task.dispatch_payload.is_some())
                || group.tasks.iter().any(|task| !task.actions.is_empty() || !task.scaling_policies.is_empty())
        };
        self.format_for(Reader::Server)
            .max(self.node_format())
            .max(Format::two_if(self.launches_runs() || !self.after.is_empty() || self.groups.iter().any(is_new)))
    }

    /// The format that a node must read to run this job as it is written.
    pub fn node_format(&self) -> Format {
        // A format-2 node would register a service that has an identity with its own token.
        let mut services = self.groups.iter().flat_map(Group::all_services);
        self.format_for(Reader::Node).max(Format::three_if(services.any(|(_, service)| service.identity.is_some())))
    }

    /// The job as it is sent to a node that reads up to `format`.
    pub fn as_read_by(self: &Arc<Self>, format: Format) -> Arc<Self> {
        if format == Format::NEWEST || self.format_for(Reader::Server) <= format {
            return self.clone();
        }
        let mut job = Self::clone(self);
        job.downgrade(format);
        Arc::new(job)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::alloc::progress::TaskState;

    fn with_volume(volume: serde_json::Value) -> Arc<Job> {
        let group = json!({"Name": "g", "Volumes": {"v": volume}, "Tasks": []});
        Arc::new(Job::from_json(&json!({"ID": "db", "TaskGroups": [group]})).unwrap())
    }

    #[test]
    fn a_nodes_admission_settings_are_stored_only_in_format_3() {
        let info = NodeInfo { admission: Some(Box::default()), ..NodeInfo::default() };
        assert_eq!(info.downgraded(Format::Two), Some(NodeInfo::default()));
        assert_eq!(info.downgraded(Format::Three), None);
    }

    #[test]
    fn stale_templates_are_stored_only_in_format_3() {
        let task = TaskState { stale_templates: vec!["why".into()], ..TaskState::default() };
        let mut progress = Progress { tasks: vec![task.clone()], ..Progress::default() };
        progress.downgrade(Format::Three);
        assert_eq!(progress.tasks, [task]);
        progress.downgrade(Format::Two);
        assert_eq!(progress.tasks, [TaskState::default()]);
    }

    #[test]
    fn a_new_field_is_stored_and_asks_for_its_format_only_when_it_is_set() {
        let plain = with_volume(json!({"Source": "data", "Disposable": false}));
        assert_eq!(plain.format(), Format::One);
        assert!(!json!(plain).to_string().contains("Disposable"));

        let disposable = with_volume(json!({"Source": "data", "Disposable": true}));
        assert_eq!((disposable.format(), disposable.node_format()), (Format::Three, Format::One));
        assert_eq!(disposable.as_read_by(Format::Three), disposable);
        assert_eq!(disposable.as_read_by(Format::Two), plain);
    }
}
