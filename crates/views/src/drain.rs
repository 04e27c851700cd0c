//! A node's drain.

use drover_model::node::Node;
use drover_model::node::drain::DrainStage;
use drover_wire::Time;
use drover_wire::drain::{DrainStatus, DrainStrategy, LastDrain};

/// `None` unless the node is draining.
pub fn strategy(node: &Node) -> Option<DrainStrategy> {
    let drain = node.draining()?;
    Some(DrainStrategy {
        deadline: drain.spec.deadline.nanos(),
        ignore_system_jobs: drain.spec.ignore_system,
        move_volumes: drain.spec.move_volumes,
        force_deadline: drain.force_deadline.map(Time),
        started_at: Time(drain.started),
    })
}

pub fn last(node: &Node) -> Option<LastDrain> {
    let drain = node.drain.as_deref()?;
    Some(LastDrain {
        status: match drain.stage {
            DrainStage::Work | DrainStage::System => DrainStatus::Draining,
            DrainStage::Complete => DrainStatus::Complete,
            DrainStage::Canceled => DrainStatus::Canceled,
        },
        started_at: Time(drain.started),
        updated_at: Time(drain.updated),
        accessor_id: drain.accessor,
        meta: drain.meta.clone(),
    })
}
