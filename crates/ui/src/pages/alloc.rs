//! An allocation: what has happened to it, and the widgets that look into it.

use std::cmp::Reverse;

use drover_model::acl::Capability::{self, AllocExec, AllocLifecycle, AllocNodeExec, ReadFs, ReadJob, ReadLogs};
use drover_model::alloc::Alloc;
use drover_model::event::TaskEventKind;
use drover_model::job::Task;
use drover_model::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::reason::AllocCondition;
use maud::{Markup, html};
use serde_json::json;

use crate::condition::{of_alloc, of_health};
use crate::frame::Section;
use crate::link::Link;
use crate::parts::{
    Action, Badge, Icon, Masthead, Tone, counted, cpu, empty, facts, memory, node_link, panel, prose, views, when,
    when_exactly,
};
use crate::{Page, PageContext};

/// How much of the end of a log is shown at first.
const LOG_BYTES: u32 = 200_000;
const EVENTS_MAX: usize = 100;

/// Its name, the last segment of its address, and what it takes.
type Tab = (&'static str, &'static str, Capability);

const OVERVIEW: Tab = ("Overview", "", ReadJob);
const LOGS: Tab = ("Logs", "logs", ReadLogs);
const FILES: Tab = ("Files", "fs", ReadFs);
const TERMINAL: Tab = ("Terminal", "exec", AllocExec);

fn page(visit: &PageContext, alloc: &Alloc, shown: Tab, body: Markup) -> Page {
    let (name, link) = (alloc.name(), Link::alloc(alloc.id));
    let masthead = Masthead {
        crumbs: &[("Jobs", Link::to("/ui/jobs")), (&alloc.job.id, Link::job(&alloc.job))],
        title: &name,
        badge: Some(of_alloc(alloc)),
        about: html! {
            span.mono { (alloc.id.short()) }
            " · on " (node_link(visit, alloc.node)) " · placed " (when(alloc.created.at, visit.now))
        },
        actions: html! { @if alloc.is_live() && visit.may(AllocLifecycle, &alloc.job.namespace) { (actions(alloc)) } },
    };
    let tabs = [OVERVIEW, LOGS, FILES, TERMINAL].into_iter().filter(|tab| visit.may(tab.2, &alloc.job.namespace));
    let tabs =
        tabs.map(|tab| (tab.0, if tab == OVERVIEW { link.clone() } else { link.clone().then(tab.1) }, tab == shown));
    Page::new(Section::Jobs, &name, html! { (masthead) (views("tabs", tabs)) (body) })
}

fn actions(alloc: &Alloc) -> Markup {
    let name = alloc.name();
    let restart = Action::put("Restart", Link::api("/v1/client/allocation").then(alloc.id).then("restart"), json!({}))
        .asking(format!("Restart {name}?"), "Its running tasks are restarted where they are.")
        .saying(format!("{name} is restarting."));
    let stop = Action::put("Stop", Link::api("/v1/allocation").then(alloc.id).then("stop"), json!({}))
        .asking(format!("Stop {name}?"), "This allocation ends, and the copy is placed anew.")
        .saying(format!("{name} is stopping."));
    html! { @if alloc.progress.status == AllocStatus::Running { (restart) } (stop.grave()) }
}

fn tasks<'a>(visit: &PageContext<'a>, alloc: &Alloc) -> &'a [Task] {
    let group = visit.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    group.map_or(&[], |group| &group.tasks)
}

pub fn overview(visit: &PageContext, alloc: &Alloc) -> Page {
    let standing = alloc.is_live().then(|| drover_scheduler::reported(alloc));
    let trouble = standing.filter(|it| !matches!(it, AllocCondition::Running { .. } | AllocCondition::Starting));
    let body = html! {
        @if let Some(standing) = trouble {
            div #concern.card {
                div.concern.(of_alloc(alloc).0) { b { "What stands in the way" } p { "It " (prose(standing)) } }
            }
        }
        @if alloc.progress.status == AllocStatus::Running { (charts(alloc)) }
        div #details.columns {
            (panel("Timeline", timeline(visit, alloc)))
            div.stack {
                @if !alloc.progress.tasks.is_empty() {
                    (panel("Tasks", facts(alloc.progress.tasks.iter().map(|it| (&*it.name, task(visit, it))))))
                }
                @if !alloc.progress.services.is_empty() { (panel("Services and checks", checks(visit, alloc))) }
                (panel("About", about(visit, alloc)))
            }
        }
    };
    page(visit, alloc, OVERVIEW, body)
}

fn charts(alloc: &Alloc) -> Markup {
    let grant = &alloc.resources;
    let measures =
        [("CPU", "cpu", grant.cpu.0, cpu(grant.cpu)), ("Memory", "memory", grant.memory.0 << 20, memory(grant.memory))];
    html! {
        section #charts.charts data-widget="charts"
            data-url=(Link::api("/v1/client/allocation").then(alloc.id).then("stats")) {
            @for (name, measure, granted, words) in measures {
                figure.card.padded data-measure=(measure) data-granted=(granted) {
                    figcaption {
                        h2 { (name) } output aria-live="off" { "…" } @if granted > 0 { small { "of " (words) } }
                    }
                    svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true" {
                        path {} polygon {} polyline {}
                    }
                }
            }
            p.refusal {}
        }
    }
}

fn tone(what: &TaskEventKind) -> Tone {
    match what {
        TaskEventKind::Started => Tone::Good,
        TaskEventKind::Terminated(exit) if exit.is_success() => Tone::Good,
        TaskEventKind::Terminated(_) | TaskEventKind::DriverFailed(_) | TaskEventKind::Unhealthy { .. } => Tone::Bad,
        _ if what.fails_task() => Tone::Bad,
        TaskEventKind::Held(_) | TaskEventKind::AwaitsInputs(_) | TaskEventKind::Restarting { .. } => Tone::Wary,
        _ => Tone::Idle,
    }
}

/// The latest first.
fn timeline(visit: &PageContext, alloc: &Alloc) -> Markup {
    let of_tasks =
        alloc.progress.tasks.iter().flat_map(|task| task.events.iter().rev().map(move |event| (task, event)));
    let mut events: Vec<_> = of_tasks.collect();
    events.sort_by_key(|(_, event)| Reverse(event.at));
    let moment = |at| when_exactly(at, visit.now);
    html! {
        ol.timeline {
            @if let Some(next) = alloc.next {
                li.idle { "Replaced by " a.link href=(Link::alloc(next)) { (next.short()) } }
            }
            @if let Some(cause) = alloc.stop { li.idle { "Stopped, since " (cause) } }
            @for (task, event) in events.into_iter().take(EVENTS_MAX) {
                li.(tone(&event.kind)) { (prose(&event.kind)) small { (task.name) " · " (moment(event.at)) } }
            }
            li.busy {
                "Placed on " (node_link(visit, alloc.node))
                @if let Some(previous) = alloc.previous {
                    ", in place of " a.link href=(Link::alloc(previous)) { (previous.short()) }
                }
                small { (moment(alloc.created.at)) }
            }
        }
    }
}

fn task(visit: &PageContext, task: &TaskState) -> Markup {
    let (badge, since) = match task.phase {
        _ if task.failed => (Badge(Tone::Bad, "failed"), task.finished),
        TaskPhase::Pending => (Badge(Tone::Busy, "pending"), None),
        TaskPhase::Running => (Badge(Tone::Good, "running"), task.started),
        TaskPhase::Dead => (Badge(Tone::Idle, "ended"), task.finished),
    };
    html! {
        (badge) " "
        small {
            @if let Some(at) = since { (when(at, visit.now)) " · " }
            (counted(task.restarts, "restart", "restarts"))
        }
    }
}

fn checks(visit: &PageContext, alloc: &Alloc) -> Markup {
    html! {
        ol.timeline {
            @for service in &alloc.progress.services {
                li.(of_health(service.health()).0) {
                    b { (service.name) } " " span.mono.soft { (super::services::address(&service.endpoint)) }
                    @if let Some(fault) = &service.fault { small { "Not registered: " (fault) } }
                    @for check in &service.checks {
                        small {
                            (check.name) " is " (check.health) ", since " (when(check.since, visit.now))
                            @if !check.output.is_empty() { ": " (check.output) }
                        }
                    }
                }
            }
        }
    }
}

fn about(visit: &PageContext, alloc: &Alloc) -> Markup {
    let grant = &alloc.resources;
    let known = [
        ("ID".to_owned(), alloc.id.to_string()),
        ("Version".to_owned(), visit.state.version(alloc.revision).map(|it| it.number.to_string()).unwrap_or_default()),
        (
            "Reserved".to_owned(),
            format!("{}, {} memory, {} disk", cpu(grant.cpu), memory(grant.memory), memory(grant.disk)),
        ),
    ];
    let ports = grant
        .ports
        .iter()
        .map(|it| (format!("Port {}", it.label), std::net::SocketAddr::new(it.ip, it.number).to_string()));
    facts(known.into_iter().chain(ports))
}

pub fn logs(visit: &PageContext, alloc: &Alloc) -> Page {
    let tasks = tasks(visit, alloc);
    let main = tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| task.name.as_str());
    let (task, stream) =
        (visit.parameter("task").or(main).unwrap_or_default(), visit.parameter("type").unwrap_or("stdout"));
    let is_journal = alloc.progress.unit().is_some_and(|unit| unit.under_systemd);
    let url = match is_journal {
        true => Link::api("/fleet/v1/journal").then(alloc.id).with("lines", 1000),
        false => (Link::api("/v1/client/fs/logs").then(alloc.id).with("task", task).with("type", stream))
            .with("origin", "end")
            .with("offset", LOG_BYTES)
            .with("plain", true),
    };
    let body = html! {
        // A unit's journal is another address, so the widget starts afresh when that is known.
        div.card.console id=(if is_journal { "journal" } else { "logs" }) data-widget="logs"
            data-url=(url.with("follow", true)) {
            header {
                div.row {
                    @if tasks.len() > 1 {
                        (views(
                            "choices",
                            tasks.iter().map(|it| (&it.name, visit.with("task", &it.name), it.name == task)),
                        ))
                    }
                    @if !is_journal {
                        (views("choices", ["stdout", "stderr"].map(|it| (it, visit.with("type", it), it == stream))))
                    }
                }
                div.row { output {} input type="search" placeholder="Search the log" aria-label="Search the log"; }
            }
            div.output tabindex="0" role="log" aria-live="off" aria-label="Output" {}
        }
    };
    page(visit, alloc, LOGS, body)
}

pub fn files(visit: &PageContext, alloc: &Alloc) -> Page {
    let parts: Vec<_> =
        visit.parameter("path").unwrap_or_default().split('/').filter(|part| !part.is_empty()).collect();
    let path = |depth: usize| format!("/{}", parts[..depth].join("/"));
    let body = html! {
        section {
            nav.crumbs aria-label="Folders" {
                @for (depth, name) in ["Its folder"].iter().chain(&parts).enumerate() {
                    a href=(visit.with("path", path(depth))) { (name) }
                }
            }
            div #files.card data-widget="files" data-alloc=(alloc.id) data-path=(path(parts.len())) {
                p.note { "Asking the node…" }
            }
        }
    };
    page(visit, alloc, FILES, body)
}

pub fn terminal(visit: &PageContext, alloc: &Alloc) -> Page {
    let is_allowed = |task: &&Task| task.driver != "raw_exec" || visit.may(AllocNodeExec, &alloc.job.namespace);
    let tasks: Vec<_> = tasks(visit, alloc).iter().filter(is_allowed).collect();
    let body = html! {
        @if tasks.is_empty() {
            (empty(
                Icon::LOCK,
                "Not allowed",
                "A command in a `raw_exec` task sees the node's own files, so it takes `alloc-node-exec`.",
                "",
            ))
        } @else {
            div #terminal.card.console data-widget="terminal"
                data-url=(Link::api("/v1/client/allocation").then(alloc.id).then("exec")) {
                header {
                    form.row {
                        select name="task" aria-label="Task" {
                            @for task in tasks { option value=(task.name) { (task.name) } }
                        }
                        input.mono name="command" value="/bin/sh" aria-label="Command" autocapitalize="off" required;
                        button.main type="submit" { "Connect" }
                    }
                    output { "Not connected" }
                }
                div.output {
                    div.past {} div.present {} textarea aria-label="Terminal" autocapitalize="off" spellcheck="false" {}
                }
            }
        }
    };
    page(visit, alloc, TERMINAL, body)
}
