//! When, where and how many times a job is launched.

use drover_derive::spec;

use super::{Settings, Texts};

#[spec]
pub struct Periodic {
    #[spec(default = true)]
    pub enabled: bool,
    /// The older way to give a single schedule.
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

#[spec]
pub enum ScheduleSyntax {
    Cron,
}

#[spec]
pub struct Parameterized {
    pub payload: PayloadRule,
    pub meta_required: Vec<String>,
    pub meta_optional: Vec<String>,
    #[spec(zero_is_unset)]
    pub max_concurrent: Option<u32>,
}

#[spec]
pub enum PayloadRule {
    Optional,
    Required,
    Forbidden,
}

/// Another job that this one waits for.
#[spec]
pub struct After {
    #[spec(label)]
    pub name: String,
    pub state: AfterState,
}

#[spec]
pub enum AfterState {
    Healthy,
    Succeeded,
}

/// The hours in which a task runs.
#[spec]
pub struct Schedule {
    pub cron: Option<ScheduleWindow>,
}

#[spec]
pub struct ScheduleWindow {
    pub start: String,
    pub end: String,
    pub timezone: Option<String>,
}

/// Bounds and policy for an autoscaler.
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

#[spec]
pub enum ScalingKind {
    Horizontal,
    VerticalCpu,
    VerticalMem,
}

#[spec]
pub struct Multiregion {
    pub strategy: Option<MultiregionStrategy>,
    #[spec(hcl = "region")]
    pub regions: Vec<Region>,
}

#[spec]
pub struct MultiregionStrategy {
    pub max_parallel: u32,
    pub on_failure: Option<String>,
}

#[spec]
pub struct Region {
    #[spec(label)]
    pub name: String,
    pub count: Option<u32>,
    pub datacenters: Vec<String>,
    pub node_pool: Option<String>,
    pub meta: Texts,
}
