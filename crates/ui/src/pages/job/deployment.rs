//! How far the rollout of a job's version has got.

use drover_model::acl::Capability::SubmitJob;
use drover_model::deployment::{Deployment, DeploymentPhase};
use drover_model::reason::Redact;
use drover_state::JobRecord;
use maud::{Markup, html};
use serde_json::json;

use crate::PageContext;
use crate::link::Link;
use crate::parts::{Action, Badge, Tone, meter, prose, when};

const GROUPS_MAX: usize = 50;

pub(super) fn badge(rollout: &Deployment) -> Badge {
    match rollout.phase {
        DeploymentPhase::Running => Badge(Tone::Busy, "rolling out"),
        DeploymentPhase::Paused => Badge(Tone::Warning, "paused"),
        DeploymentPhase::Successful => Badge(Tone::Good, "rolled out"),
        DeploymentPhase::Failed(_) => Badge(Tone::Bad, "rollout failed"),
        DeploymentPhase::Superseded | DeploymentPhase::JobStopped => Badge(Tone::Idle, "cut short"),
    }
}

/// The panel for the current deployment; empty once that has succeeded or was cancelled.
pub(super) fn progress(cx: &PageContext, record: &JobRecord) -> Markup {
    let rollout = cx.state.deployment_for(record.current.revision());
    let Some(rollout) = rollout.filter(|rollout| rollout.is_active() || rollout.failure().is_some()) else {
        return html! {};
    };
    html! {
        section #rollout.card.padded.group-bars {
            header {
                div.row { h2 { "Version " (rollout.version) } (badge(rollout)) }
                @if rollout.is_active() && cx.may(SubmitJob, &rollout.job.namespace) {
                    div.row { (actions(rollout)) }
                }
            }
            @for (name, group) in rollout.groups.iter().take(GROUPS_MAX) {
                @let pending = group.placed.saturating_sub(group.healthy + group.unhealthy);
                (meter(
                    group.desired_total,
                    &[(Tone::Good, group.healthy), (Tone::Busy, pending), (Tone::Bad, group.unhealthy)],
                ))
                small {
                    b { (name) } ": " (group)
                    @if let Some(deadline) = group.require_progress_by.filter(|_| rollout.is_active()) {
                        ". Without progress it fails " (when(deadline, cx.now)) "."
                    }
                }
            }
            @if rollout.failure().is_some() { (explanation(cx, rollout)) }
        }
    }
}

pub(super) fn explanation(cx: &PageContext, rollout: &Deployment) -> Markup {
    let rollout = rollout.clone().redacted(cx.viewer);
    html! { @for line in rollout.to_string().lines() { p { (prose(line)) } } }
}

fn actions(rollout: &Deployment) -> Markup {
    let version = rollout.version;
    let is_paused = rollout.phase == DeploymentPhase::Paused;
    let url = |verb| Link::api("/v1/deployment").then(verb).then(rollout.id).in_namespace(&rollout.job.namespace);
    let promote = Action::put("Promote", url("promote"), json!({ "All": true }))
        .confirming(
            format!("Promote version {version}?"),
            "The canaries are accepted, and the other copies are replaced.",
        )
        .with_notice(format!("Version {version} is promoted."));
    let pause = if is_paused {
        Action::put("Resume", url("pause"), json!({ "Pause": false }))
            .confirming("Resume the rollout?", "Copies are replaced again.")
    } else {
        Action::put("Pause", url("pause"), json!({ "Pause": true }))
            .confirming("Pause the rollout?", "No more copies are replaced until it is resumed.")
    };
    let fail = Action::put("Fail", url("fail"), json!({})).confirming(
        "Fail the rollout?",
        "No more copies are replaced. With `auto_revert`, the job goes back to its last stable version.",
    );
    html! {
        @if rollout.groups.values().any(|group| group.is_canarying()) { (promote.main()) }
        (pause)
        (fail.destructive())
    }
}
