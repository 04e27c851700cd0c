//! An allocation's pages: its overview, logs, files and terminal.

use std::cmp::Reverse;

use drover_model::acl::Capability::{self, AllocExec, AllocLifecycle, AllocNodeExec, ReadFs, ReadJob, ReadLogs};
use drover_model::alloc::Alloc;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::job::Task;
use drover_model::reason::AllocCondition;
use maud::{Markup, html};
use serde_json::json;

use crate::condition::{of_alloc, of_health};
use crate::layout::Section;
use crate::link::Link;
use crate::parts::{
    Action, Badge, Icon, PageHeader, Tone, counted, cpu, empty, facts, memory, node_link, panel, prose, views, when,
    when_exactly,
};
use crate::{Page, PageContext};

/// How much of the end of a log is shown at first.
const LOG_BYTES: u32 = 200_000;
const EVENTS_MAX: usize = 100;

#[derive(Clone, Copy, PartialEq)]
struct Tab {
    name: &'static str,
    /// The last segment of the tab's address.
    segment: &'static str,
    needs: Capability,
}

const OVERVIEW: Tab = Tab { name: "Overview", segment: "", needs: ReadJob };
const LOGS: Tab = Tab { name: "Logs", segment: "logs", needs: ReadLogs };
const FILES: Tab = Tab { name: "Files", segment: "fs", needs: ReadFs };
const TERMINAL: Tab = Tab { name: "Terminal", segment: "exec", needs: AllocExec };

fn page(cx: &PageContext, alloc: &Alloc, shown: Tab, body: Markup) -> Page {
    let name = alloc.name();
    let link = Link::alloc(alloc.id);
    let header = PageHeader {
        crumbs: &[("Jobs", Link::to("/ui/jobs")), (&alloc.job.id, Link::job(&alloc.job))],
        title: &name,
        badge: Some(of_alloc(alloc)),
        about: html! {
            span.mono { (alloc.id.short()) }
            " · on " (node_link(cx, alloc.node)) " · placed " (when(alloc.created.at, cx.now))
        },
        actions: html! { @if alloc.is_live() && cx.may(AllocLifecycle, &alloc.job.namespace) { (actions(alloc)) } },
    };
    let tabs = [OVERVIEW, LOGS, FILES, TERMINAL].into_iter().filter(|tab| cx.may(tab.needs, &alloc.job.namespace));
    let tabs = tabs.map(|tab| {
        (tab.name, if tab == OVERVIEW { link.clone() } else { link.clone().then(tab.segment) }, tab == shown)
    });
    Page::new(Section::Jobs, &name, html! { (header) (views("tabs", tabs)) (body) })
}

fn actions(alloc: &Alloc) -> Markup {
    let name = alloc.name();
    let restart = Action::put("Restart", Link::api("/v1/client/allocation").then(alloc.id).then("restart"), json!({}))
        .confirming(format!("Restart {name}?"), "Its running tasks are restarted where they are.")
        .with_notice(format!("{name} is restarting."));
    let stop = Action::put("Stop", Link::api("/v1/allocation").then(alloc.id).then("stop"), json!({}))
        .confirming(format!("Stop {name}?"), "This allocation ends, and the copy is placed anew.")
        .with_notice(format!("{name} is stopping."));
    html! { @if alloc.progress.status == AllocStatus::Running { (restart) } (stop.destructive()) }
}

fn tasks<'a>(cx: &PageContext<'a>, alloc: &Alloc) -> &'a [Task] {
    let group = cx.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    group.map_or(&[], |group| &group.tasks)
}

/// An allocation's timeline, tasks and services.
pub fn overview(cx: &PageContext, alloc: &Alloc) -> Page {
    let condition = alloc.is_live().then(|| drover_scheduler::reported(alloc));
    let trouble =
        condition.filter(|condition| !matches!(condition, AllocCondition::Running { .. } | AllocCondition::Starting));
    let body = html! {
        @if let Some(condition) = trouble {
            div #concern.card {
                div.concern.(of_alloc(alloc).0) { b { "What stands in the way" } p { "It " (prose(condition)) } }
            }
        }
        @if alloc.progress.status == AllocStatus::Running { (charts(alloc)) }
        div #details.columns {
            (panel("Timeline", timeline(cx, alloc)))
            div.stack {
                @if !alloc.progress.tasks.is_empty() {
                    (panel("Tasks", facts(alloc.progress.tasks.iter().map(|state| (&*state.name, task(cx, state))))))
                }
                @if !alloc.progress.services.is_empty() { (panel("Services and checks", checks(cx, alloc))) }
                (panel("About", about(cx, alloc)))
            }
        }
    };
    page(cx, alloc, OVERVIEW, body)
}

fn charts(alloc: &Alloc) -> Markup {
    let resources = &alloc.resources;
    let measures = [
        ("CPU", "cpu", resources.cpu.0, cpu(resources.cpu)),
        ("Memory", "memory", resources.memory.0 << 20, memory(resources.memory)),
    ];
    html! {
        section #charts.charts data-widget="charts"
            data-url=(Link::api("/v1/client/allocation").then(alloc.id).then("stats")) {
            @for (name, measure, reserved, words) in measures {
                figure.card.padded data-measure=(measure) data-reserved=(reserved) {
                    figcaption {
                        h2 { (name) } output aria-live="off" { "…" } @if reserved > 0 { small { "of " (words) } }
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

fn tone(kind: &TaskEventKind) -> Tone {
    match kind {
        TaskEventKind::Started => Tone::Good,
        TaskEventKind::Terminated(exit) if exit.is_success() => Tone::Good,
        TaskEventKind::Terminated(_) | TaskEventKind::DriverFailed(_) | TaskEventKind::Unhealthy { .. } => Tone::Bad,
        _ if kind.fails_task() => Tone::Bad,
        TaskEventKind::StartBlocked(_) | TaskEventKind::AwaitsInputs(_) | TaskEventKind::Restarting { .. } => {
            Tone::Warning
        }
        _ => Tone::Idle,
    }
}

/// The allocation's events, the latest first.
fn timeline(cx: &PageContext, alloc: &Alloc) -> Markup {
    let of_tasks =
        alloc.progress.tasks.iter().flat_map(|task| task.events.iter().rev().map(move |event| (task, event)));
    let mut events: Vec<_> = of_tasks.collect();
    events.sort_by_key(|(_, event)| Reverse(event.at));
    let moment = |at| when_exactly(at, cx.now);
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
                "Placed on " (node_link(cx, alloc.node))
                @if let Some(previous) = alloc.previous {
                    ", in place of " a.link href=(Link::alloc(previous)) { (previous.short()) }
                }
                small { (moment(alloc.created.at)) }
            }
        }
    }
}

fn task(cx: &PageContext, task: &TaskState) -> Markup {
    let (badge, since) = match task.phase {
        _ if task.failed => (Badge(Tone::Bad, "failed"), task.finished),
        TaskPhase::Pending => (Badge(Tone::Busy, "pending"), None),
        TaskPhase::Running => (Badge(Tone::Good, "running"), task.started),
        TaskPhase::Dead => (Badge(Tone::Idle, "ended"), task.finished),
    };
    html! {
        (badge) " "
        small {
            @if let Some(at) = since { (when(at, cx.now)) " · " }
            (counted(task.restarts, "restart", "restarts"))
        }
    }
}

fn checks(cx: &PageContext, alloc: &Alloc) -> Markup {
    html! {
        ol.timeline {
            @for service in &alloc.progress.services {
                li.(of_health(service.health()).0) {
                    b { (service.name) } " " span.mono.soft { (super::services::address(&service.endpoint)) }
                    @if let Some(fault) = &service.error { small { "Not registered: " (fault) } }
                    @for check in &service.checks {
                        small {
                            (check.name) " is " (check.health) ", since " (when(check.since, cx.now))
                            @if !check.output.is_empty() { ": " (check.output) }
                        }
                    }
                }
            }
        }
    }
}

fn about(cx: &PageContext, alloc: &Alloc) -> Markup {
    let resources = &alloc.resources;
    let known = [
        ("ID".to_owned(), alloc.id.to_string()),
        (
            "Version".to_owned(),
            cx.state.version(alloc.revision).map(|version| version.number.to_string()).unwrap_or_default(),
        ),
        (
            "Reserved".to_owned(),
            format!("{}, {} memory, {} disk", cpu(resources.cpu), memory(resources.memory), memory(resources.disk)),
        ),
    ];
    let ports = resources
        .ports
        .iter()
        .map(|port| (format!("Port {}", port.label), std::net::SocketAddr::new(port.ip, port.number).to_string()));
    facts(known.into_iter().chain(ports))
}

/// The page that follows a task's output.
pub fn logs(cx: &PageContext, alloc: &Alloc) -> Page {
    let tasks = tasks(cx, alloc);
    let main = tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| task.name.as_str());
    let task = cx.parameter("task").or(main).unwrap_or_default();
    let stream = cx.parameter("type").unwrap_or("stdout");
    let is_journal = alloc.progress.unit().is_some_and(|unit| unit.under_systemd);
    let url = if is_journal {
        Link::api("/fleet/v1/journal").then(alloc.id).with("lines", 1000)
    } else {
        (Link::api("/v1/client/fs/logs").then(alloc.id).with("task", task).with("type", stream))
            .with("origin", "end")
            .with("offset", LOG_BYTES)
            .with("plain", true)
    };
    let body = html! {
        // The id differs for a unit's journal, so that the widget restarts with the new address once that is known.
        div.card.console id=(if is_journal { "journal" } else { "logs" }) data-widget="logs"
            data-url=(url.with("follow", true)) {
            header {
                div.row {
                    @if tasks.len() > 1 {
                        (views(
                            "choices",
                            tasks.iter().map(|choice| (&choice.name, cx.with("task", &choice.name), choice.name == task)),
                        ))
                    }
                    @if !is_journal {
                        (views("choices", ["stdout", "stderr"].map(|choice| (choice, cx.with("type", choice), choice == stream))))
                    }
                }
                div.row { output {} input type="search" placeholder="Search the log" aria-label="Search the log"; }
            }
            div.output tabindex="0" role="log" aria-live="off" aria-label="Output" {}
        }
    };
    page(cx, alloc, LOGS, body)
}

/// The page that browses an allocation's directory.
pub fn files(cx: &PageContext, alloc: &Alloc) -> Page {
    let parts: Vec<_> = cx.parameter("path").unwrap_or_default().split('/').filter(|part| !part.is_empty()).collect();
    let path = |depth: usize| format!("/{}", parts[..depth].join("/"));
    let body = html! {
        section {
            nav.crumbs aria-label="Folders" {
                @for (depth, name) in ["Its folder"].iter().chain(&parts).enumerate() {
                    a href=(cx.with("path", path(depth))) { (name) }
                }
            }
            div #files.card data-widget="files" data-alloc=(alloc.id) data-path=(path(parts.len())) {
                p.note { "Asking the node…" }
            }
        }
    };
    page(cx, alloc, FILES, body)
}

/// The page that runs a command in a task.
pub fn terminal(cx: &PageContext, alloc: &Alloc) -> Page {
    let is_allowed = |task: &&Task| task.capabilities().is_isolated() || cx.may(AllocNodeExec, &alloc.job.namespace);
    let tasks: Vec<_> = tasks(cx, alloc).iter().filter(is_allowed).collect();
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
    page(cx, alloc, TERMINAL, body)
}
