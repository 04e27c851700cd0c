//! A parent job's launches.

use drover_model::launch::Launch;
use drover_state::JobRecord;
use drover_wire as wire;
use drover_wire::launch::Launches;

/// `None` for a job that launches no others.
pub fn recent(record: &JobRecord) -> Option<Launches> {
    let launches = record.launches.as_ref()?.recent.iter().map(one).collect();
    Some(Launches { next_launch: record.next_launch(), launches })
}

pub(crate) fn one(launch: &Launch) -> wire::launch::Launch {
    let run = launch.run();
    wire::launch::Launch {
        job_id: run.map(|run| run.id.to_string()),
        time: launch.at(),
        count: if let Launch::Skipped(skipped) = launch { skipped.count } else { 1 },
        status: launch.status(),
        outcome: launch.outcome(),
        start_time: run.and_then(|run| run.started),
        end_time: run.and_then(|run| run.ended),
        cause: launch.note(),
    }
}
