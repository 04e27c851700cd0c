//! What can be done to a job.

use drover_model::JobKey;
use drover_model::acl::Capability::{AllocLifecycle, DispatchJob, ScaleJob, SubmitJob};
use drover_model::job::{Group, Parameterized, PayloadRule, UnitState};
use drover_state::{JobRecord, JobStatus};
use maud::{Markup, html};
use serde_json::json;

use crate::PageContext;
use crate::link::Link;
use crate::parts::Action;

pub(super) fn api(job: &JobKey) -> Link {
    Link::api("/v1/job").of_job(job)
}

pub(super) fn of_job(cx: &PageContext, record: &JobRecord) -> Markup {
    let version = &record.current;
    let job = record.job();
    let key = record.job().key();
    let may = |capability| cx.may(capability, &key.namespace);
    let is_launchable = version.is_parent() && !version.stopped;
    let is_running = record.status() == JobStatus::Running && !version.stopped && !version.is_parent();
    html! {
        @if let Some(unit) = &job.unit {
            @if may(SubmitJob) { (switch_unit(&key, unit.state == UnitState::Launched && !version.stopped)) }
        } @else {
            @if let Some(rules) = job.parameterized.as_ref().filter(|_| is_launchable && version.origin.is_none()) {
                @if may(DispatchJob) { (dispatch(&key, rules)) }
            } @else if is_launchable && may(SubmitJob) {
                (force(&key))
            }
            @if may(SubmitJob) && version.origin.is_none() {
                a.button href=(Link::job(&key).then("edit")) { "Edit" }
                @if version.stopped { (start(&key)) }
            }
            @if is_running && may(AllocLifecycle) { (restart(&key)) }
            @if may(SubmitJob) { @if version.stopped { (purge(&key)) } @else { (stop(&key)) } }
        }
    }
}

fn stop(job: &JobKey) -> Action {
    Action::delete("Stop", api(job))
        .confirming(format!("Stop {job}?"), "All of its copies are stopped. The job is kept, and can be started again.")
        .with_notice(format!("{job} is stopping."))
}

fn purge(job: &JobKey) -> Action {
    Action::delete("Purge", api(job).with("purge", true))
        .confirming(format!("Purge {job}?"), "The job and all of its versions are forgotten. This cannot be undone.")
        .going_to(Link::to("/ui/jobs"))
}

fn start(job: &JobKey) -> Action {
    Action::put("Start", api(job).then("start"), json!({}))
        .confirming(format!("Start {job}?"), "It runs again as it was before it was stopped.")
        .with_notice(format!("{job} is starting."))
        .main()
}

fn restart(job: &JobKey) -> Action {
    let consequence = "Its copies restart in place, each once the last is back and passes its checks. \
        Closing this leaves the rest as they are.";
    Action::restart_in_turn(api(job).then("allocations"))
        .confirming(format!("Restart {job}?"), consequence)
        .with_notice(format!("{job} has restarted."))
}

fn force(job: &JobKey) -> Action {
    Action::put("Run now", api(job).then("periodic").then("force"), json!({}))
        .confirming(format!("Run {job} now?"), "This run is in addition to those of its schedule.")
        .with_notice(format!("A run of {job} was started."))
        .main()
}

fn dispatch(job: &JobKey, rules: &Parameterized) -> Action {
    let keys =
        rules.meta_required.iter().map(|key| (key, true)).chain(rules.meta_optional.iter().map(|key| (key, false)));
    let fields = html! {
        @for (key, is_required) in keys {
            label.field {
                span { (key) @if !is_required { small { " optional" } } }
                input name={ "Meta." (key) } required[is_required];
            }
        }
        @if rules.payload != PayloadRule::Forbidden {
            label.field {
                "Payload" textarea.mono name="Payload" rows="4" data-base64
                    required[rules.payload == PayloadRule::Required] {}
            }
        }
    };
    Action::put("Dispatch", api(job).then("dispatch"), json!({}))
        .confirming(format!("Dispatch {job}?"), "One run is started, with these values.")
        .with_fields(fields)
        .with_notice(format!("A run of {job} was dispatched."))
        .main()
}

fn switch_unit(unit: &JobKey, is_launched: bool) -> Action {
    let url = Link::api("/fleet/v1/units").of_job(unit);
    if is_launched {
        Action::put("Stop", url, json!({ "desiredState": UnitState::Loaded }))
            .confirming(format!("Stop {unit}?"), "It stays loaded on its machine.")
            .destructive()
    } else {
        Action::put("Start", url, json!({ "desiredState": UnitState::Launched }))
            .confirming(format!("Start {unit}?"), "It is placed, if it has no machine yet, and launched.")
            .main()
    }
}

pub(super) fn scale(cx: &PageContext, record: &JobRecord, group: &Group) -> Markup {
    let job = record.job();
    let version = &record.current;
    let is_scalable = job.unit.is_none() && !job.kind.is_system() && !version.stopped && version.origin.is_none();
    let is_allowed = [ScaleJob, SubmitJob].into_iter().any(|capability| cx.may(capability, &job.namespace));
    let count =
        html! { label.field { "Copies" input name="Count" type="number" min="0" value=(group.count) required; } };
    let action = Action::put("Scale", api(&job.key()).then("scale"), json!({ "Target": { "Group": group.name } }))
        .confirming(
            format!("Scale {} of {}?", group.name, job.key()),
            "This makes a new version, and leaves the job's file as it is.",
        )
        .with_fields(count)
        .with_notice(format!("{} is being scaled.", group.name));
    html! { @if is_scalable && is_allowed { (action) } }
}
