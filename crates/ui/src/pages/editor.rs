//! The job editor, and the plan that it shows.

use std::collections::BTreeMap;

use drover_model::acl::Capability::SubmitJob;
use drover_model::job::JobDiff;
use drover_model::reason::Unplaced;
use drover_model::{DEFAULT_NAMESPACE, Index, JobKey};
use drover_state::JobRecord;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use super::job;
use crate::layout::Section;
use crate::link::Link;
use crate::parts::{Action, Count, Icon, PageHeader, Tone, diff, empty, prose};
use crate::{Page, PageContext};

const EXAMPLE: &str = include_str!("../../assets/example.nomad.hcl");
/// The prefix of a form field that stands for a `-var` flag.
pub const FLAG_PREFIX: &str = "var.";

pub(super) fn button(cx: &PageContext) -> Markup {
    html! { @if !cx.namespaces(SubmitJob).is_empty() { a.button.main href="/ui/run" { "Run a job" } } }
}

/// The editor, with an example job.
pub fn new(cx: &PageContext) -> Page {
    let about = "Write or paste a job file, in HCL or JSON. Nothing changes until you have seen the plan.";
    let header = PageHeader { crumbs: &[("Jobs", Link::to("/ui/jobs"))], ..PageHeader::new("Run a job", about) };
    let editor = editor(&cx.namespaces(SubmitJob), EXAMPLE, &BTreeMap::new(), "");
    Page::new(Section::Jobs, "Run a job", html! { (header) (editor) })
}

/// The editor, with a job's source.
pub fn edit(record: &JobRecord) -> Page {
    let key = record.job().key();
    let source = record.current.source.as_deref().cloned().unwrap_or_default();
    let title = format!("Edit {}", key.id);
    let crumbs = [("Jobs", Link::to("/ui/jobs")), (&*key.id, Link::job(&key))];
    let header =
        PageHeader { crumbs: &crumbs, ..PageHeader::new(&title, "Nothing changes until you have seen the plan.") };
    let editor = editor(&[&key.namespace], &job::text(record).0, &source.variable_flags, &source.variables);
    Page::new(Section::Jobs, &title, html! { (header) (editor) })
}

fn editor(namespaces: &[&str], text: &str, flags: &BTreeMap<String, String>, variables: &str) -> Markup {
    html! {
        div #editor.columns data-widget="editor" {
            form.stack action="/ui/plan" method="post" {
                div.card.editor {
                    pre.numbers aria-hidden="true" {}
                    // A browser drops the first line break of a text area.
                    textarea name="source" aria-label="The job's file" wrap="off"
                        spellcheck="false" autocapitalize="off" {
                        "\n" (text)
                    }
                }
                details open[!flags.is_empty() || !variables.is_empty()] {
                    summary { "Variables" }
                    div.stack {
                        @for (name, value) in flags {
                            label.field { (name) textarea.mono name={ (FLAG_PREFIX) (name) } rows="1" { "\n" (value) } }
                        }
                        textarea.mono name="variables" aria-label="Values of variables" rows="3"
                            placeholder="name = \"value\"" {
                            "\n" (variables)
                        }
                    }
                }
                p.refusal role="alert" {}
                div.row.at-hand {
                    button.main type="submit" { "Plan" }
                    select name="namespace" aria-label="Namespace" hidden[namespaces.len() == 1] {
                        @for &name in namespaces { option selected[name == DEFAULT_NAMESPACE] { (name) } }
                    }
                    small { "Ctrl+Enter" }
                }
            }
            div #plan.stack tabindex="-1" {
                (empty(
                    Icon::JOBS,
                    "The plan appears here",
                    "It says what would change, and whether every copy has a node to go to.",
                    "",
                ))
            }
        }
    }
}

/// What this page needs of the API's plan.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Plan {
    diff: JobDiff,
    annotations: Annotations,
    unplaced: Vec<Unplaced>,
    warnings: String,
    job_modify_index: Index,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "DesiredTGUpdates")]
    groups: BTreeMap<String, GroupUpdates>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GroupUpdates {
    preemptions: u64,
}

/// The HTML of a plan, with the button that submits `request` unless the job has changed since.
pub fn plan(job: &JobKey, plan: &Plan, mut request: Value) -> String {
    request["EnforceIndex"] = true.into();
    request["JobModifyIndex"] = plan.job_modify_index.0.into();
    let run = Action::put("Run", Link::api("/v1/jobs").in_namespace(&job.namespace), request).going_to(Link::job(job));
    let is_new = plan.job_modify_index == Index(0);
    let preemptions: u64 = plan.annotations.groups.values().map(|updates| updates.preemptions).sum();
    let fragment = html! {
        section.card.padded {
            h2 { @if is_new { "Create " } @else { "Update " } (job) "?" }
            ul.legend {
                @for group in &plan.diff.groups {
                    @for (update, &count) in &group.updates {
                        @let (tone, words) = describe_update(update);
                        li.(tone) { (group.own.name) ": " (Count(count)) " " (words) }
                    }
                }
                @if preemptions > 0 { li.(Tone::Bad) { "Other jobs: " (Count(preemptions)) " to preempt" } }
            }
            @for warning in plan.warnings.lines() { p.advice.wary { span { (prose(warning)) } } }
            @for unplaced in &plan.unplaced {
                div.stack {
                    p {
                        b { "Not every copy of " (unplaced.group) " has a node." }
                        " If you run it, they wait until one fits."
                    }
                    (job::why::shortage(unplaced))
                }
            }
            (run.without_dialog())
        }
        @if !is_new { div.card { (diff(&plan.diff)) } }
    };
    fragment.into_string()
}

fn describe_update(update: &str) -> (Tone, &str) {
    match update {
        "create" => (Tone::Good, "to start"),
        "destroy" => (Tone::Bad, "to stop"),
        "migrate" => (Tone::Warning, "to move"),
        "in-place update" => (Tone::Busy, "to update in place"),
        "create/destroy update" => (Tone::Warning, "to replace"),
        "ignore" => (Tone::Idle, "left alone"),
        other => (Tone::Busy, other),
    }
}

/// The HTML that is shown in place of a plan. `report` is the rendered diagnostics.
pub fn errors(report: &str) -> String {
    html! { div.card { div.concern.bad { h2 { "The job cannot be run as it is" } } pre.text { (report) } } }
        .into_string()
}
