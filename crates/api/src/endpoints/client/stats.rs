//! What an allocation's tasks use, and what its directory takes.

use std::time::{Duration, SystemTime};

use drover_model::{Format, Timestamp};
use drover_protocol::call::{Call, Reply};
use drover_views::usage::resource_usage;
use drover_wire::usage::{AllocStats, AllocStatsQuery, EphemeralDiskStats, TaskStats};
use tokio::time::timeout;

use crate::context::Context;
use crate::endpoints::node_calls::{call_about_alloc, unexpected_reply};
use crate::error::Result;
use crate::http::answer::Json;
use crate::route::input::Query;

/// The first walk of a directory with very many files is slow, and the other figures do not wait for it.
const DISK_WAIT_MAX: Duration = Duration::from_secs(2);

pub(super) async fn read(cx: Context, Query(query): Query<AllocStatsQuery>) -> Result<Json<AllocStats>> {
    let (stats, ephemeral_disk) =
        tokio::join!(call_about_alloc(&cx, Call::Stats { alloc: cx.id()? }), ephemeral_disk(&cx));
    let Reply::Stats(mut tasks) = stats? else { return Err(unexpected_reply()) };
    tasks.retain(|name, _| query.task.as_ref().is_none_or(|wanted| wanted == name));
    let timestamp = Timestamp::from(SystemTime::now());
    let total = resource_usage(tasks.values());
    let tasks = tasks.into_iter().map(|(name, task)| {
        (name, TaskStats { resource_usage: resource_usage([&task]), timestamp, pids: None, processes: task.processes })
    });
    cx.json(AllocStats { resource_usage: total, tasks: tasks.collect(), timestamp, ephemeral_disk })
}

/// `None` if the node is too old to say, or too slow.
async fn ephemeral_disk(cx: &Context) -> Option<EphemeralDiskStats> {
    let alloc = cx.alloc().ok()?;
    if cx.state.node(alloc.node)?.info.format() < Format::Three {
        return None;
    }
    let reply = timeout(DISK_WAIT_MAX, call_about_alloc(cx, Call::Disk { alloc: alloc.id })).await;
    let Ok(Ok(Reply::Disk(disk))) = reply else { return None };
    Some(EphemeralDiskStats { size_mb: disk.size, used_bytes: disk.used_bytes, exceeded: disk.is_exceeded() })
}
