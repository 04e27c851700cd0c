//! What registering a job would do.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::acl::Capability;
use drover_model::job::diff;
use drover_model::{Index, Job};
use drover_scheduler::Updates;
use drover_state::NewVersion;
use drover_views as views;
use drover_views::alloc::Parts;
use drover_wire::Time;
use drover_wire::submit::{GroupUpdates, JobPlan, PlanAnnotations, PlanRequest};

use super::launches::first_launch;
use super::submitted::{JobFields, Submitted};
use super::template_inputs;
use crate::auth::admission;
use crate::context::Context;
use crate::error::Result;
use crate::http::answer::Json;
use crate::route::input::{Body, Unchecked};

pub(super) async fn plan(cx: Context, request: Unchecked<Body<PlanRequest>>) -> Result<Json<JobPlan>> {
    let (cx, plan) = make_plan(cx, request).await?;
    cx.json(plan)
}

/// Hands the context back, beside the plan.
pub(crate) async fn make_plan(cx: Context, request: Unchecked<Body<PlanRequest>>) -> Result<(Context, JobPlan)> {
    let (cx, (job, mut plan)) = cx.on_worker(|cx| preview(cx, request)).await?;
    plan.missing_inputs = template_inputs::missing(&cx, &job).await?;
    let warnings = [&plan.warnings].into_iter().chain(&plan.paths_left).chain(&plan.missing_inputs);
    plan.warnings = Vec::from_iter(warnings.map(String::as_str).filter(|lines| !lines.is_empty())).join("\n");
    Ok((cx, plan))
}

/// The job, and its plan with only the job's own warnings.
fn preview(cx: &Context, request: Unchecked<Body<PlanRequest>>) -> Result<(Arc<Job>, JobPlan)> {
    let (submitted, (with_diff, redeploy)) = Submitted::runnable(cx, request, |Body(request)| {
        let PlanRequest { job, submission, namespace, diff, redeploy, policy_override: _ } = request;
        (JobFields { job, submission, namespace }, (diff, redeploy))
    })?;
    let warnings = submitted.warnings().join("\n");
    let job = Arc::new(submitted.job);
    admission::admit(&cx.caller, &cx.state, &NewVersion::Submitted(job.clone()))?;
    let stored = cx.state.job(&job.key());
    let now = cx.server.now();
    let preview = cx.ask_scheduler(|scheduler| scheduler.preview(&cx.state, &job, submitted.source, redeploy, now))?;

    let mut diff = with_diff.then(|| diff(stored.map(|stored| &**stored.job()), &job));
    for group in diff.iter_mut().flat_map(|diff| &mut diff.groups) {
        group.updates = preview.groups.get(&*group.own.name).map(diff_updates).unwrap_or_default();
    }
    let preempted =
        preview.preempted.iter().filter(|alloc| cx.caller.may_in(&alloc.job.namespace, Capability::ReadJob));
    let annotations = PlanAnnotations {
        desired_tg_updates: preview
            .groups
            .iter()
            .map(|(group, updates)| (group.to_string(), group_updates(updates)))
            .collect(),
        preempted_allocs: preempted.map(|alloc| views::alloc::stub(&cx.state, alloc, Parts::NONE)).collect(),
    };
    let plan = JobPlan {
        job_modify_index: stored.map_or(Index(0), |stored| stored.current.submitted.index),
        diff,
        annotations,
        failures: views::eval::placement_failures(&preview.unplaced, &cx.caller),
        warnings,
        missing_inputs: Vec::new(),
        paths_left: preview.paths_left.iter().map(ToString::to_string).collect(),
        after: drover_scheduler::unmet(&cx.state, &job, None),
        next_periodic_launch: first_launch(&job, now)?.map(Time),
    };
    Ok((job, plan))
}

fn group_updates(updates: &Updates) -> GroupUpdates {
    let &Updates { place, stop, migrate, in_place, destructive, canary, ignore, preemptions } = updates;
    GroupUpdates {
        place,
        stop,
        migrate,
        in_place_update: in_place,
        destructive_update: destructive,
        canary,
        ignore,
        preemptions,
    }
}

/// The same counts, under the names that a group's diff has for them.
fn diff_updates(updates: &Updates) -> BTreeMap<String, u64> {
    let counts = [
        ("create", updates.place),
        ("destroy", updates.stop),
        ("migrate", updates.migrate),
        ("in-place update", updates.in_place),
        ("create/destroy update", updates.destructive),
        ("canary", updates.canary),
        ("ignore", updates.ignore),
    ];
    counts.into_iter().filter(|&(_, count)| count > 0).map(|(name, count)| (name.into(), count.into())).collect()
}
