//! A job or unit: its overview, and what its other tabs share.

mod actions;
mod rollout;
pub(super) mod runs;
pub mod versions;
pub mod why;

use drover_model::job::{Group, Periodic};
use drover_model::{Job, Mhz, Mib};
use drover_state::JobRecord;
use maud::{Markup, html};

use super::copies::{self, Of};
use crate::condition::{Class, Condition, Copies, is_troubled};
use crate::frame::Section;
use crate::link::{self, Link};
use crate::parts::{Count, Masthead, Tone, cpu, facts, file, memory, meter, panel, views, when};
use crate::{Page, PageContext};

const GROUPS_MAX: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum Tab {
    Overview,
    Why,
    Versions,
    Source,
}

fn page(visit: &PageContext, record: &JobRecord, shown: Tab, body: Markup) -> Page {
    let (version, key) = (&record.current, record.job().key());
    let mut crumbs = vec![("Jobs", Link::to("/ui/jobs"))];
    crumbs.push((&key.namespace, Link::to("/ui/jobs").with("namespace", &key.namespace)));
    crumbs.extend(version.origin.iter().map(|origin| (&*origin.parent.id, Link::job(&origin.parent))));
    let masthead = Masthead {
        crumbs: &crumbs,
        title: &key.id,
        badge: Some(visit.census.jobs.condition(&key).badge(record)),
        about: html! {
            (kind(record)) " · version " (version.number) " · submitted " (when(version.submitted.at, visit.now))
            @if let Some(submitter) = &version.submitter { " by " (submitter) }
        },
        actions: actions::of_job(visit, record),
    };
    let tabs = [
        ("Overview", Link::job(&key), shown == Tab::Overview),
        ("Why", Link::job(&key).then("why"), shown == Tab::Why),
        ("Versions", Link::job(&key).then("versions"), shown == Tab::Versions),
        ("Source", Link::job(&key).then("definition"), shown == Tab::Source),
    ];
    Page::new(Section::Jobs, &*key.id, html! { (masthead) (views("tabs", tabs)) (body) })
}

pub(super) fn kind(record: &JobRecord) -> String {
    let job = record.job();
    match job.unit {
        Some(_) if job.kind.is_system() => "global unit".into(),
        Some(_) => "unit".into(),
        None if record.current.is_parent() => format!("{} {}", record.current.role(), job.kind),
        None => job.kind.to_string(),
    }
}

fn shares(copies: Copies) -> [(Tone, u32, &'static str); 5] {
    [
        (Tone::Good, copies.running, "running"),
        (Tone::Idle, copies.complete, "complete"),
        (Tone::Busy, copies.starting, "starting"),
        (Tone::Bad, copies.unknown, "out of touch"),
        (Tone::Wary, copies.unplaced, "without a node"),
    ]
}

pub(super) fn bar(copies: Copies) -> Markup {
    meter(copies.wanted, &shares(copies).map(|(tone, count, _)| (tone, count)))
}

pub fn overview(visit: &PageContext, record: &JobRecord) -> Page {
    let (job, key) = (record.job(), record.job().key());
    let condition = visit.census.jobs.condition(&key);
    // A rollout speaks for itself.
    let is_explained =
        !condition.is_of_rollout() && (condition.class() == Class::Attention || condition == Condition::Queued);
    let others = visit.state.allocs_of_job(&key).map(|alloc| &**alloc).filter(|alloc| !is_troubled(alloc));
    let allocs = visit.census.jobs.troubled(visit.state, &key).chain(others).filter(|alloc| record.owns(alloc));
    let body = html! {
        @if is_explained {
            div #concern.card {
                div.concern.(condition.badge(record).0) {
                    b { "What stands in the way" }
                    p { (why::in_brief(visit, record)) }
                    a.button.next href=(Link::job(&key).then("why")) { "See why" }
                }
            }
        }
        (rollout::progress(visit, record))
        @if record.current.is_parent() { (runs::recent(visit, record)) } @else {
            div #groups.columns { @for each in job.groups.iter().take(GROUPS_MAX) { (group(visit, record, each)) } }
        }
        @if let Some(list) = copies::list(visit, Of::Job, allocs) { section #copies { h2 { "Copies" } (list) } }
        div #details.columns {
            (about(job))
            @if !job.meta.is_empty() { (panel("Meta", facts(&job.meta))) }
        }
    };
    page(visit, record, Tab::Overview, body)
}

fn group(visit: &PageContext, record: &JobRecord, group: &Group) -> Markup {
    let copies = Copies::of(record, |name| name == group.name);
    let resources = || group.tasks.iter().map(|task| &task.resources);
    let (all_cpu, all_memory) =
        (resources().map(|it| it.cpu).sum::<Mhz>(), resources().map(|it| it.memory).sum::<Mib>());
    html! {
        div.card.padded.group-bars {
            header {
                h2 {
                    (group.name) " " small { (Count(copies.running + copies.complete)) " of " (Count(copies.wanted)) }
                }
                (actions::scale(visit, record, group))
            }
            (bar(copies))
            ul.legend {
                @for (tone, count, word) in shares(copies) { @if count > 0 { li.(tone) { (Count(count)) " " (word) } } }
            }
            @if record.job().unit.is_none() {
                small {
                    @for task in &group.tasks { (task.name) " (" (task.driver) ") · " }
                    (cpu(all_cpu)) " and " (memory(all_memory)) " for each copy"
                }
            }
        }
    }
}

fn about(job: &Job) -> Markup {
    let schedule = |it: &Periodic| {
        let lines: Vec<_> = it.cron.iter().chain(&it.crons).map(String::as_str).collect();
        format!("{} ({})", lines.join("; "), if it.enabled { &it.time_zone } else { "disabled" })
    };
    let known = [
        ("Name", job.name.clone()),
        ("Priority", job.priority.to_string()),
        ("Datacenters", job.datacenters.join(", ")),
        ("Node pool", job.node_pool.clone()),
        ("Schedule", job.periodic.iter().map(schedule).collect()),
        ("After", job.after.iter().map(|it| format!("{} ({})", it.name, it.state)).collect::<Vec<_>>().join(", ")),
    ];
    let body = html! {
        @if let Some(ui) = &job.ui {
            p { (ui.description) }
            div.row {
                @for it in &ui.links {
                    @if let Some(url) = link::outside(&it.url) { a.button href=(url) rel="noreferrer" { (it.label) } }
                }
            }
        }
        (facts(known.into_iter().filter(|(_, value)| !value.is_empty())))
    };
    panel("About", body)
}

/// The file that the job came from, or else the job as JSON.
pub(super) fn text(record: &JobRecord) -> (String, bool) {
    match record.current.source.as_ref().filter(|source| !source.text.is_empty()) {
        Some(source) => (source.text.clone(), true),
        None => (serde_json::to_string_pretty(record.job()).unwrap_or_default(), false),
    }
}

pub fn source(visit: &PageContext, record: &JobRecord) -> Page {
    let (text, is_its_file) = text(record);
    let values = record.current.source.iter().filter(|it| !it.variable_flags.is_empty() || !it.variables.is_empty());
    let body = html! {
        @if !is_its_file { p.soft { "This job came without its file, so here it is as the API has it." } }
        div.card { (file(&text)) }
        @for source in values {
            details.card.padded {
                summary { "The values of its variables" } (facts(&source.variable_flags)) pre { (source.variables) }
            }
        }
    };
    page(visit, record, Tab::Source, body)
}
