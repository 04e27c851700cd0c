//! When, where and how many times a job is launched.

use drover_derive::spec;

use super::{Settings, Texts};

/// The `periodic` block. [`crate::launch::PeriodicSchedule`] is its parsed form.
#[spec]
pub struct Periodic {
    #[spec(default = true)]
    pub enabled: bool,
    /// The deprecated way to give a single schedule.
    #[spec(json = "Spec")]
    pub cron: Option<String>,
    #[spec(json = "Specs")]
    pub crons: Vec<String>,
    #[spec(json_only)]
    pub spec_type: ScheduleSyntax,
    pub prohibit_overlap: bool,
    #[spec(default = "UTC")]
    pub time_zone: String,
}

/// Nomad's `SpecType`, of which there is one.
#[spec]
pub enum ScheduleSyntax {
    Cron,
}

/// The `parameterized` block: what a dispatch must and may bring.
#[spec]
pub struct Parameterized {
    pub payload: PayloadRule,
    pub meta_required: Vec<String>,
    pub meta_optional: Vec<String>,
    /// How many dispatched jobs may run at once. The others queue.
    #[spec(zero_is_unset)]
    pub max_concurrent: Option<u32>,
}

/// Whether a dispatch brings a payload.
#[spec]
pub enum PayloadRule {
    Optional,
    Required,
    Forbidden,
}

/// The `after` block: another job that this one waits for.
#[spec]
pub struct After {
    #[spec(label)]
    pub name: String,
    pub state: AfterState,
}

/// The state that an `after` block waits for.
#[spec]
pub enum AfterState {
    Healthy,
    Succeeded,
}

/// A task's `schedule` block: the hours in which it runs.
#[spec]
pub struct Schedule {
    pub cron: Option<ScheduleWindow>,
}

/// The `cron` block of a task's `schedule`.
#[spec]
pub struct ScheduleWindow {
    pub start: String,
    pub end: String,
    pub timezone: Option<String>,
}

/// The `scaling` block: bounds and a policy for an autoscaler.
#[spec(dropped = ["ID", "Namespace", "Target", "CreateIndex", "ModifyIndex"])]
pub struct Scaling {
    #[spec(json_only, json = "Type")]
    pub kind: ScalingKind,
    pub min: Option<u32>,
    pub max: Option<u32>,
    #[spec(default = true)]
    pub enabled: bool,
    pub policy: Settings,
}

/// What a `scaling` block scales: a group's count, or a task's CPU or memory.
#[spec]
pub enum ScalingKind {
    Horizontal,
    VerticalCpu,
    VerticalMem,
}

/// The `multiregion` block.
#[spec]
pub struct Multiregion {
    pub strategy: Option<MultiregionStrategy>,
    #[spec(hcl = "region")]
    pub regions: Vec<Region>,
}

/// The `strategy` block of `multiregion`.
#[spec]
pub struct MultiregionStrategy {
    pub max_parallel: u32,
    pub on_failure: Option<String>,
}

/// One `region` block of `multiregion`.
#[spec]
pub struct Region {
    #[spec(label)]
    pub name: String,
    pub count: Option<u32>,
    pub datacenters: Vec<String>,
    pub node_pool: Option<String>,
    pub meta: Texts,
}
