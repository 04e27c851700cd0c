//! A node's drain.

use std::collections::BTreeMap;

use drover_model::AccessorId;
use drover_model::drain::{Drain, DrainStage};
use drover_model::node::Node;
use drover_model::reason::DrainWait;
use serde::Serialize;

use super::{Text, Time};
use crate::form::Described;

/// How Go writes a moment that is not set.
const NO_TIME: &str = "0001-01-01T00:00:00Z";

/// The terms of a drain that is under way.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct DrainStrategyView {
    /// In nanoseconds. Zero is none, and less is at once.
    deadline: i64,
    ignore_system_jobs: bool,
    move_volumes: bool,
    force_deadline: String,
    started_at: Time,
}

impl DrainStrategyView {
    pub(crate) fn of(node: &Node) -> Option<Self> {
        let drain = node.draining()?;
        let ends = drain.ends.and_then(|ends| jiff::Timestamp::from_nanosecond(ends.0.into()).ok());
        Some(Self {
            deadline: drain.spec.deadline.nanos(),
            ignore_system_jobs: drain.spec.ignore_system,
            move_volumes: drain.spec.move_volumes,
            force_deadline: ends.map_or_else(|| NO_TIME.into(), |ends| ends.to_string()),
            started_at: Time(drain.started),
        })
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct LastDrainView<'a> {
    status: &'static str,
    started_at: Time,
    updated_at: Time,
    #[serde(rename = "AccessorID")]
    accessor: Text<AccessorId>,
    meta: &'a BTreeMap<String, String>,
}

impl<'a> LastDrainView<'a> {
    pub(crate) fn of(node: &'a Node) -> Option<Self> {
        let Drain { stage, started, updated, accessor, meta, .. } = node.drain.as_deref()?;
        let status = match stage {
            DrainStage::Work | DrainStage::System => "draining",
            DrainStage::Complete => "complete",
            DrainStage::Canceled => "canceled",
        };
        Some(Self { status, started_at: Time(*started), updated_at: Time(*updated), accessor: Text(*accessor), meta })
    }
}

/// How a node's drain stands.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct DrainView<'a> {
    pub drain_strategy: Option<DrainStrategyView>,
    pub last_drain: Option<LastDrainView<'a>>,
    pub waits: Vec<DrainWait>,
    /// How many more allocations it waits for, in namespaces that the caller may not read.
    pub hidden: usize,
    /// How many migrating disks are still only on this node, although their allocations have stopped.
    pub disks_not_arrived: usize,
    /// The same for claimed volumes, in a drain that is to move them.
    pub volumes_not_arrived: usize,
}
