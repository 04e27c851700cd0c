//! A job's versions, each with what it changed.

use drover_model::acl::Capability::SubmitJob;
use drover_model::job;
use drover_model::version::JobVersion;
use drover_state::JobRecord;
use maud::html;
use serde_json::json;

use super::{Tab, actions, page, rollout};
use crate::parts::{Action, Paged, diff, when};
use crate::{Page, PageContext};

const VERSIONS: usize = 6;

pub fn show(visit: &PageContext, record: &JobRecord) -> Page {
    let (state, current) = (visit.state, &record.current);
    let earlier = state.history(record).skip(1).map(Some).chain([None]);
    let versions = Paged::new(visit, state.history(record).zip(earlier), VERSIONS);
    let may_revert =
        visit.may(SubmitJob, &current.job.namespace) && current.job.unit.is_none() && current.origin.is_none();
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
                            @if let Some(it) = state.deployment_for(version.revision()) { (rollout::badge(it)) }
                            small {
                                (when(version.submitted.at, visit.now))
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
    page(visit, record, Tab::Versions, body)
}

fn revert(current: &JobVersion, to: &JobVersion) -> Action {
    let (job, number) = (current.job.key(), to.number);
    let body = json!({ "JobVersion": number, "EnforcePriorVersion": current.number });
    Action::put("Revert", actions::api(&job).then("revert"), body)
        .asking(
            format!("Revert {job} to version {number}?"),
            "What that version said is submitted again, as a new one.",
        )
        .saying(format!("{job} goes back to version {number}."))
}
