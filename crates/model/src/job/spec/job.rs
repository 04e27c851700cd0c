//! The `job` block.

use drover_derive::spec;

use super::{
    Affinity, After, Constraint, Group, Migrate, Multiregion, Parameterized, Periodic, Reschedule, Spread, Task, Texts,
    Unit, Update,
};
use crate::job::FieldPath;
use crate::{DEFAULT_NAMESPACE, DEFAULT_POOL, JobKey};

/// The region of a job or agent that names none.
pub const DEFAULT_REGION: &str = "global";

/// What the user asked for, with defaults filled in and inherited blocks merged into the groups and tasks.
///
/// A `Job` holds nothing that a server adds, so two jobs are equal exactly when nothing was edited.
#[spec(root, dropped = [
    "Stop", "ParentID", "Dispatched", "DispatchIdempotencyToken", "Payload", "Status", "StatusDescription", "Outcome",
    "WaitsFor", "NextLaunch", "LatestLaunch",
    "Stable", "Version", "VersionTag", "SubmitTime", "CreateIndex", "ModifyIndex", "JobModifyIndex", "NomadTokenID",
    "Submitter", "ConsulNamespace", "VaultNamespace", "ConsulToken", "VaultToken",
])]
pub struct Job {
    #[spec(label, json = "ID")]
    pub id: String,
    pub name: String,
    #[spec(default = DEFAULT_NAMESPACE.into())]
    pub namespace: String,
    /// `None` means the region of the cluster that the job is submitted to.
    #[spec(in_place)]
    pub region: Option<String>,
    #[spec(hcl = "type", json = "Type")]
    pub kind: JobKind,
    #[spec(default = 50, zero_is_unset, in_place)]
    pub priority: u32,
    #[spec(in_place)]
    pub all_at_once: bool,
    /// Names or globs.
    #[spec(default = vec!["*".into()], in_place)]
    pub datacenters: Vec<String>,
    #[spec(default = DEFAULT_POOL.into(), in_place)]
    pub node_pool: String,
    #[spec(hcl = "constraint", in_place)]
    pub constraints: Vec<Constraint>,
    #[spec(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    #[spec(hcl = "spread")]
    pub spreads: Vec<Spread>,
    #[spec(run_time)]
    pub meta: Texts,
    #[spec(hcl = "group", json = "TaskGroups")]
    pub groups: Vec<Group>,
    /// Kept only to be shown: it has been merged into each group's.
    #[spec(in_place)]
    pub update: Option<Update>,
    /// Kept only to be shown: it has been merged into each group's.
    #[spec(in_place)]
    pub migrate: Option<Migrate>,
    /// Kept only to be shown: it has been merged into each group's.
    #[spec(in_place)]
    pub reschedule: Option<Reschedule>,
    #[spec(in_place)]
    pub periodic: Option<Periodic>,
    #[spec(json = "ParameterizedJob", in_place)]
    pub parameterized: Option<Parameterized>,
    #[spec(in_place)]
    pub after: Vec<After>,
    #[spec(in_place)]
    pub multiregion: Option<Multiregion>,
    #[spec(json = "UI", in_place)]
    pub ui: Option<Ui>,
    /// Set in a job that was made from a unit file.
    #[spec(json_only)]
    pub unit: Option<Unit>,
}

/// A job's `type`.
#[spec]
pub enum JobKind {
    Service,
    Batch,
    System,
    Sysbatch,
}

/// The `ui` block: what the job's web page shows.
#[spec]
pub struct Ui {
    pub description: String,
    #[spec(hcl = "link")]
    pub links: Vec<Link>,
}

/// One `link` of the `ui` block.
#[spec]
pub struct Link {
    pub label: String,
    #[spec(json = "URL")]
    pub url: String,
}

impl JobKind {
    /// Whether the job's tasks are meant to finish.
    pub fn is_batch(self) -> bool {
        matches!(self, Self::Batch | Self::Sysbatch)
    }

    /// Whether the job runs once on every node that matches.
    pub fn is_system(self) -> bool {
        matches!(self, Self::System | Self::Sysbatch)
    }
}

impl Job {
    pub fn key(&self) -> JobKey {
        JobKey::new(&self.namespace, &self.id)
    }

    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// The job's meta, overridden by the group's and then by the task's, before `${...}` is filled in.
    ///
    /// Every key that a dispatch may give is present, if only as an empty text.
    pub fn meta_of(&self, group: &Group, task: &Task) -> Texts {
        let blanks = self.parameterized.iter().flat_map(Parameterized::keys).map(|key| (key.clone(), String::new()));
        let written = self.meta.iter().chain(&group.meta).chain(&task.meta);
        blanks.chain(written.map(|(key, value)| (key.clone(), value.clone()))).collect()
    }

    /// Every constraint on the group at this position: the job's, its own, then its tasks'.
    pub fn constraints_of(&self, group: usize) -> Vec<(FieldPath, &Constraint)> {
        self.rules_of(group, "Constraints", &self.constraints, |group| &group.constraints, |task| &task.constraints)
    }

    /// Every affinity of the group at this position: the job's, its own, then its tasks'.
    pub fn affinities_of(&self, group: usize) -> Vec<(FieldPath, &Affinity)> {
        self.rules_of(group, "Affinities", &self.affinities, |group| &group.affinities, |task| &task.affinities)
    }

    fn rules_of<'a, T>(
        &'a self,
        position: usize,
        list: &str,
        of_job: &'a [T],
        of_group: fn(&Group) -> &[T],
        of_task: fn(&Task) -> &[T],
    ) -> Vec<(FieldPath, &'a T)> {
        let mut rules: Vec<_> = FieldPath::root().each(list, of_job).collect();
        if let Some(group) = self.groups.get(position) {
            let path = FieldPath::group(position);
            rules.extend(path.each(list, of_group(group)));
            rules.extend(path.each("Tasks", &group.tasks).flat_map(|(path, task)| path.each(list, of_task(task))));
        }
        rules
    }
}
