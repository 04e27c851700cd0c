//! Draining nodes.

use drover_model::acl::Capability;
use drover_model::node::drain::{DrainDeadline, DrainSpec};
use drover_model::reason::Redact;
use drover_model::{Format, Index, NodeId};
use drover_state::{Command, DrainAction, DrainCommand, Table};
use drover_views as views;
use drover_wire as wire;
use drover_wire::drain::{DrainProgress, DrainRequest};
use drover_wire::node::NodeReceipt;

use super::records::receipt;
use crate::context::Context;
use crate::endpoints::fields::{check_matches_path, total_bytes};
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::Body;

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

pub(super) fn read(cx: &Context) -> Result<Json<DrainProgress>> {
    let node = cx.node()?;
    let waits = cx.ask_scheduler(|scheduler| scheduler.drain_waits(&cx.state, node.id(), cx.server.now()));
    let (visible, hidden): (Vec<_>, Vec<_>) =
        waits.into_iter().partition(|wait| cx.caller.may_in(&wait.job.namespace, Capability::ReadJob));
    let (volumes, disks): (Vec<_>, Vec<_>) =
        drover_scheduler::data_not_arrived(&cx.state, node).partition(|claim| claim.volume().is_some());
    cx.json(DrainProgress {
        drain_strategy: views::drain::strategy(node),
        last_drain: views::drain::last(node),
        waits: visible.redacted(&cx.caller),
        hidden: hidden.len(),
        disks_not_arrived: disks.len(),
        volumes_not_arrived: volumes.len(),
    })
}

pub(super) async fn update(cx: Context, Body(request): Body<DrainRequest>) -> Result<Json<NodeReceipt>> {
    let DrainRequest { node_id, drain_spec, mark_eligible, meta } = request;
    check_matches_path("NodeID", node_id.as_deref(), &cx.subject)?;
    let node = cx.node()?;
    let kept_meta =
        node.draining().into_iter().flat_map(|drain| &drain.meta).filter(|(key, _)| !meta.contains_key(*key));
    if total_bytes(kept_meta.chain(&meta)) > META_BYTES_MAX {
        return Err(Error::invalid(format_args!("a drain's meta is over the limit of {} KiB", META_BYTES_MAX >> 10)));
    }
    let (action, warnings) = match drain_spec {
        None => (DrainAction::Cancel { make_eligible: mark_eligible }, Vec::new()),
        Some(spec) if spec.move_volumes && node.info.format() < Format::Three => {
            return Err(Error::invalid(format_args!("node {} must be upgraded to move its volumes", node.info.name)));
        }
        Some(wire::drain::DrainSpec { deadline, ignore_system_jobs, move_volumes }) => {
            let spec = DrainSpec {
                deadline: DrainDeadline::from_nanos(deadline),
                ignore_system: ignore_system_jobs,
                move_volumes,
            };
            // Work the warnings out beforehand: work that can move may be gone by the time of the answer.
            (DrainAction::Start(spec), data_staying(&cx, node.id(), move_volumes))
        }
    };
    let accessor = cx.caller.token.as_ref().map(|token| token.accessor);
    let command = Command::Drain(DrainCommand { node: node.id(), action, accessor, meta });
    let answer = cx
        .write(command, |state| cx.json(NodeReceipt { warnings: Some(warnings.join("\n")), ..receipt(state) }))
        .await?;
    // Nomad's command line waits for the node to change after this index, and an idle node's drain ends as it begins.
    let is_over = cx.server.watch().borrow().node(node.id()).is_none_or(|node| node.draining().is_none());
    Ok(if is_over && drain_spec.is_some() { answer.with_index(cx.state.index()) } else { answer })
}

/// A line for each piece of data that does not leave `node` with its work.
fn data_staying(cx: &Context, node: NodeId, moves_volumes: bool) -> Vec<String> {
    let notes = drover_scheduler::data_staying_on(&cx.state, node, moves_volumes, cx.server.now());
    let visible = notes.iter().filter(|(job, _)| cx.caller.may_in(&job.namespace, Capability::ReadJob));
    let mut lines: Vec<_> = visible.take(DATA_NOTES_MAX).map(|(_, note)| note.to_string()).collect();
    let omitted = notes.len() - lines.len();
    if omitted > 0 {
        lines.push(format!("{omitted} more allocations have data that stays on the node."));
    }
    lines
}
