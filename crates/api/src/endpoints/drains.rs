//! Draining nodes.

use std::collections::BTreeMap;

use axum::response::Response;
use drover_model::acl::Capability;
use drover_model::drain::{DrainDeadline, DrainSpec};
use drover_model::reason::Redact;
use drover_model::{Index, NodeId};
use drover_state::{Command, DrainAction, DrainCommand, State, Table};

use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::drain::{DrainStrategyView, DrainView, LastDrainView};

const META_BYTES_MAX: usize = 16 << 10;
const DATA_NOTES_MAX: usize = 100;

/// What a drain waits for may happen on any node.
pub(super) fn changed(cx: &Context) -> Index {
    [Table::Nodes, Table::Allocs, Table::Volumes]
        .map(|table| cx.state.modified(table))
        .into_iter()
        .max()
        .unwrap_or_default()
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let node = cx.node()?;
    let mut waits = cx.ask_scheduler(|it| it.drain_waits(&cx.state, node.id(), cx.server.now()));
    let all = waits.len();
    waits.retain(|wait| cx.require(Capability::ReadJob, &wait.job.namespace).is_ok());
    let (drain_strategy, last_drain) = (DrainStrategyView::of(node), LastDrainView::of(node));
    let (volumes, disks): (Vec<_>, Vec<_>) =
        drover_scheduler::data_not_arrived(&cx.state, node).partition(|claim| claim.volume().is_some());
    let (disks_not_arrived, volumes_not_arrived) = (disks.len(), volumes.len());
    cx.json(DrainView {
        drain_strategy,
        last_drain,
        hidden: all - waits.len(),
        waits: waits.redacted(&cx.caller),
        disks_not_arrived,
        volumes_not_arrived,
    })
}

pub(super) async fn update(cx: Context) -> Result<Response> {
    let (order, meta): (_, BTreeMap<String, String>) = cx.fields().await?.read(|fields| {
        fields.name("NodeID", &cx.subject)?;
        Ok((order(fields)?, fields.take("Meta")?))
    })?;
    let node = cx.node()?;
    let kept = node.draining().into_iter().flat_map(|drain| &drain.meta).filter(|(key, _)| !meta.contains_key(*key));
    if kept.chain(&meta).map(|(key, value)| key.len() + value.len()).sum::<usize>() > META_BYTES_MAX {
        return Err(Error::invalid(format_args!("a drain's meta is over the limit of {} KiB", META_BYTES_MAX >> 10)));
    }
    if matches!(order, DrainAction::Start(spec) if spec.move_volumes)
        && node.info.format() < drover_model::Format::Three
    {
        return Err(Error::invalid(format_args!("node {} must be upgraded to move its volumes", node.info.name)));
    }
    let is_start = matches!(order, DrainAction::Start(_));
    let accessor = cx.caller.token.as_ref().map(|token| token.accessor);
    // Worked out beforehand, since work that can move may be gone by the time of the answer.
    let warnings = match order {
        DrainAction::Start(spec) => data_staying(&cx, node.id(), spec.move_volumes).join("\n"),
        DrainAction::Cancel { .. } => String::new(),
    };
    let receipt = |state: &State| {
        let mut receipt = super::nodes::receipt(state.index());
        receipt["Warnings"] = warnings.into();
        cx.json(receipt)
    };
    let answer = cx.write(Command::Drain(DrainCommand { node: node.id(), order, accessor, meta }), receipt).await?;
    // Nomad's command line waits for the node to change after this index, and an idle node's drain ends as it begins.
    let is_over = cx.server.watch().borrow().node(node.id()).is_none_or(|node| node.draining().is_none());
    Ok(if is_over && is_start { with_index(answer, cx.state.index()) } else { answer })
}

/// A line for each piece of data that does not leave `node` with its work.
fn data_staying(cx: &Context, node: NodeId, moves_volumes: bool) -> Vec<String> {
    let notes = drover_scheduler::data_staying_on(&cx.state, node, moves_volumes, cx.server.now());
    let seen = notes.iter().filter(|(job, _)| cx.require(Capability::ReadJob, &job.namespace).is_ok());
    let mut lines: Vec<_> = seen.take(DATA_NOTES_MAX).map(|(_, note)| note.to_string()).collect();
    let untold = notes.len() - lines.len();
    lines.extend((untold > 0).then(|| format!("{untold} more allocations have data that stays on the node.")));
    lines
}

fn order(fields: &mut Fields) -> Result<DrainAction> {
    // Nomad's command line sets it when it starts a drain too, where it means nothing.
    let make_eligible = fields.take("MarkEligible")?;
    // An empty one asks for a drain too, with no deadline.
    match fields.optional::<Fields>("DrainSpec")? {
        None => Ok(DrainAction::Cancel { make_eligible }),
        Some(spec) => spec.read(|spec| {
            let deadline = DrainDeadline::from_nanos(spec.take("Deadline")?);
            let ignore_system = spec.take("IgnoreSystemJobs")?;
            Ok(DrainAction::Start(DrainSpec { deadline, ignore_system, move_volumes: spec.take("MoveVolumes")? }))
        }),
    }
}
