//! The recent runs of a periodic or parameterized job.

use drover_model::JobKey;
use drover_model::launch::{Launch, Outcome, Run};
use drover_state::JobRecord;
use maud::{Markup, html};

use crate::PageContext;
use crate::link::Link;
use crate::parts::{Badge, Count, Icon, Tone, empty, prose, span, table, when, when_exactly};

fn launches(record: &JobRecord) -> impl DoubleEndedIterator<Item = &Launch> {
    record.launches.iter().flat_map(|launches| &launches.recent)
}

fn badge(launch: &Launch) -> Badge {
    match (launch.outcome(), launch.run()) {
        (Some(Outcome::Succeeded), _) => Badge(Tone::Good, "succeeded"),
        (Some(Outcome::Failed), _) => Badge(Tone::Bad, "failed"),
        (Some(Outcome::TimedOut), _) => Badge(Tone::Bad, "timed out"),
        (Some(Outcome::Interrupted), _) => Badge(Tone::Warning, "interrupted"),
        (Some(Outcome::Skipped), _) => Badge(Tone::Idle, "skipped"),
        (None, Some(Run { started: Some(_), .. })) => Badge(Tone::Busy, "running"),
        (None, _) => Badge(Tone::Busy, "pending"),
    }
}

/// The link to a launch's job; `None` once that is collected, since the history outlasts it.
fn link(cx: &PageContext, parent: &JobRecord, launch: &Launch) -> Option<Link> {
    let job = JobKey::new(&parent.job().namespace, &launch.run()?.id);
    cx.state.job(&job).map(|_| Link::job(&job))
}

/// A strip with a mark for each launch, the latest on the right.
pub(in crate::pages) fn strip(cx: &PageContext, record: &JobRecord) -> Markup {
    html! {
        div.runs {
            @for launch in launches(record).rev() {
                @let Badge(tone, word) = badge(launch);
                a.(tone) href=[link(cx, record, launch)] tabindex="-1"
                    title={ (word) ", " (span(cx.now.since(launch.at()))) " ago" } {}
            }
        }
    }
}

pub(super) fn recent(cx: &PageContext, record: &JobRecord) -> Markup {
    let next = record.next_launch().map(|at| html! { "The next is due " (when(at, cx.now)) "." });
    let Some(children) =
        record.launches.as_ref().filter(|launches| !launches.recent.is_empty()).map(|launches| launches.children)
    else {
        let help = match record.job().parameterized {
            Some(_) => "Each dispatch starts one, from here or with `drover job dispatch`.",
            None => "Its schedule starts them.",
        };
        return empty(Icon::JOBS, "No runs yet", help, html! { @if let Some(next) = next { p { (next) } } });
    };
    let rows = html! {
        @for launch in launches(record) {
            tr {
                td {
                    @match link(cx, record, launch) {
                        Some(link) => a.link href=(link) { (when_exactly(launch.at(), cx.now)) },
                        None => (when_exactly(launch.at(), cx.now)),
                    }
                }
                td { (badge(launch)) }
                td.minor.figure {
                    @if let Some(Run { started: Some(started), ended, .. }) = launch.run() {
                        (span(ended.unwrap_or(cx.now).since(*started)))
                    }
                }
                td.minor { (prose(launch.note())) }
            }
        }
    };
    html! {
        section #runs {
            div.card.padded {
                header {
                    h2 { "Recent runs" }
                    small {
                        (Count(children.running)) " running, " (Count(children.pending)) " pending. "
                        @if let Some(next) = next { (next) }
                    }
                }
                (strip(cx, record))
            }
            (table(&["Launched", "Outcome", "~Took", "~Why"], rows))
        }
    }
}
