//! What an allocation's tasks use, in Nomad's shape, and what its folder takes.

use std::time::{Duration, SystemTime};

use axum::response::Response;
use drover_model::{Format, Timestamp};
use drover_protocol::call::{Call, Reply, TaskStats};
use serde_json::{Map, Value, json};

use super::calls::{ask_alloc, unexpected};
use crate::context::Context;
use crate::error::Result;

/// The first walk of a folder with very many files is slow, and the other figures do not wait for it.
const DISK_WAIT_MAX: Duration = Duration::from_secs(2);

pub(super) async fn read(cx: Context) -> Result<Response> {
    let (stats, disk) = tokio::join!(ask_alloc(&cx, Call::Stats { alloc: cx.id()? }), ephemeral_disk(&cx));
    let Reply::Stats(mut tasks) = stats? else {
        return Err(unexpected());
    };
    tasks.retain(|name, _| cx.text("task").is_none_or(|wanted| wanted == name));
    let now = Timestamp::from(SystemTime::now());
    let view = |(name, task): (&String, &TaskStats)| {
        let usage = usage(&[*task]);
        (name.clone(), json!({ "ResourceUsage": usage, "Timestamp": now, "Pids": null, "Processes": task.processes }))
    };
    let all: Vec<_> = tasks.values().copied().collect();
    let tasks: Map<_, _> = tasks.iter().map(view).collect();
    cx.json(json!({ "ResourceUsage": usage(&all), "Tasks": tasks, "Timestamp": now, "EphemeralDisk": disk }))
}

/// `None` if the node is too old to tell, or too slow.
async fn ephemeral_disk(cx: &Context) -> Option<Value> {
    let alloc = cx.alloc().ok()?;
    if cx.state.node(alloc.node)?.info.format() < Format::Three {
        return None;
    }
    let reply = tokio::time::timeout(DISK_WAIT_MAX, ask_alloc(cx, Call::Disk { alloc: alloc.id })).await;
    let Ok(Ok(Reply::Disk(disk))) = reply else { return None };
    Some(json!({ "SizeMB": disk.size.0, "UsedBytes": disk.used_bytes, "Exceeded": disk.is_exceeded() }))
}

fn usage(tasks: &[TaskStats]) -> Value {
    let sum = |part: fn(&TaskStats) -> f64| tasks.iter().map(part).fold(0.0, |sum, part| sum + part);
    let (user, system) = (sum(|task| task.user_percent), sum(|task| task.system_percent));
    json!({
        "CpuStats": {
            "Measured": ["System Mode", "User Mode", "Percent"],
            "Percent": user + system,
            "SystemMode": system,
            "TotalTicks": sum(|task| task.mhz),
            "UserMode": user,
        },
        "MemoryStats": { "Measured": ["RSS"], "RSS": tasks.iter().map(|task| task.resident_bytes).sum::<u64>() },
    })
}
