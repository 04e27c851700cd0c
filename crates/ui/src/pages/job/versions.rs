//! A job's versions, each with what it changed.

use drover_model::acl::Capability::SubmitJob;
use drover_model::job;
use drover_model::version::JobVersion;
use drover_state::JobRecord;
use maud::html;
use serde_json::json;

use super::{Tab, actions, deployment, page};
use crate::parts::{Action, Paged, diff, when};
use crate::{Page, PageContext};

const VERSIONS_PER_PAGE: usize = 6;

pub fn show(cx: &PageContext, record: &JobRecord) -> Page {
    let state = cx.state;
    let current = &record.current;
    let earlier = state.history(record).skip(1).map(Some).chain([None]);
    let versions = Paged::new(cx, state.history(record).zip(earlier), VERSIONS_PER_PAGE);
    let may_revert =
        cx.may(SubmitJob, &current.job.namespace) && current.job.unit.is_none() && current.origin.is_none();
    let body = html! {
        section {
            @for (version, before) in versions.items {
                article.card id={ "version-" (version.number) } {
                    header {
                        div.row {
                            h2 { "Version " (version.number) }
                            @if version.number == current.number { span.tag { "current" } }
                            @if record.is_stable(version.revision()) { span.tag { "stable" } }
                            @if let Some(tag) = record.tags.get(&version.revision()) {
                                span.tag title=(tag.description) { (tag.name) }
                            }
                            @if let Some(deployment) = state.deployment_for(version.revision()) { (deployment::badge(deployment)) }
                            small {
                                (when(version.submitted.at, cx.now))
                                @if let Some(submitter) = &version.submitter { " by " (submitter) }
                            }
                        }
                        @if may_revert && !version.stopped && version.number != current.number {
                            (revert(current, version))
                        }
                    }
                    @match before {
                        _ if version.stopped => p.note { "The job was stopped." },
                        Some(before) => (diff(&job::diff(Some(&before.job), &version.job))),
                        None if version.number == 0 => p.note { "The first version." },
                        None => p.note { "The versions before it are no longer kept." },
                    }
                }
            }
            (versions.pager)
        }
    };
    page(cx, record, Tab::Versions, body)
}

fn revert(current: &JobVersion, to: &JobVersion) -> Action {
    let job = current.job.key();
    let number = to.number;
    let body = json!({ "JobVersion": number, "EnforcePriorVersion": current.number });
    Action::put("Revert", actions::api(&job).then("revert"), body)
        .confirming(
            format!("Revert {job} to version {number}?"),
            "What that version said is submitted again, as a new one.",
        )
        .with_notice(format!("{job} goes back to version {number}."))
}
