//! What an allocation's tasks use, in Nomad's shape.

use std::time::SystemTime;

use axum::response::Response;
use drover_model::Timestamp;
use drover_protocol::call::{Call, Reply, TaskStats};
use serde_json::{Map, Value, json};

use super::calls::{ask_alloc, unexpected};
use crate::context::Context;
use crate::error::Result;

pub(super) async fn read(cx: Context) -> Result<Response> {
    let Reply::Stats(mut tasks) = ask_alloc(&cx, Call::Stats { alloc: cx.id()? }).await? else {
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
    cx.json(json!({ "ResourceUsage": usage(&all), "Tasks": tasks, "Timestamp": now }))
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
