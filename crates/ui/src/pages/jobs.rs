//! The list of jobs and units.

use drover_model::JobKey;
use drover_model::acl::Capability::{ListJobs, ReadJob};
use maud::{Markup, html};

use super::{editor, job};
use crate::condition::{AllocCounts, Class};
use crate::layout::Section;
use crate::parts::{Count, Icon, PageHeader, Paged, ROWS, empty, filter, job_link, no_match, table, views, when};
use crate::{Page, PageContext};

/// Each filter's value of the `show` parameter, its label, and the classes that it shows.
const FILTERS: [(&str, &str, &[Class]); 4] = [
    ("", "All", &Class::ALL),
    ("attention", "Attention", &[Class::Attention]),
    ("active", "Active", &[Class::Active]),
    ("ended", "Ended", &[Class::Ended]),
];

pub fn list(cx: &PageContext) -> Page {
    let jobs = &cx.summary.jobs;
    let allowed = cx.namespaces(ListJobs);
    let matches_search = cx.matches_search();
    let namespaces = cx.selected_namespaces(&allowed);
    let count =
        |namespaces, classes: &[Class]| classes.iter().map(|&class| jobs.count(namespaces, class)).sum::<usize>();
    let (shown, _, classes) =
        FILTERS.into_iter().find(|&(value, ..)| cx.parameter("show") == Some(value)).unwrap_or(FILTERS[0]);
    let listed = classes.iter().flat_map(|&class| jobs.of(&namespaces, class)).map(|(_, job)| job);
    let page = Paged::new(cx, listed.filter(|job| matches_search(&job.id)), ROWS);
    let choices = FILTERS.map(|(value, name, classes)| {
        (html! { (name) " " small { (Count(count(&namespaces, classes))) } }, cx.with("show", value), value == shown)
    });
    let body = html! {
        (PageHeader {
            actions: editor::button(cx),
            ..PageHeader::new("Jobs", "Services, batch work and units. Those in trouble come first.")
        })
        @if allowed.is_empty() {
            (empty(Icon::LOCK, "Not yours to see", "Your token has `list-jobs` in no namespace.", ""))
        } @else if count(&allowed, &Class::ALL) == 0 {
            (empty(
                Icon::JOBS,
                "No jobs yet",
                "Start from an example here, or use `drover job run FILE`.",
                editor::button(cx),
            ))
        } @else {
            section {
                header { (views("choices", choices)) (filter(cx, "jobs", &allowed, &["show"])) }
                @if page.items.is_empty() { (no_match()) } @else { (rows(cx, &page.items)) }
                (page.pager)
            }
        }
    };
    Page::new(Section::Jobs, "Jobs", body)
}

pub(super) fn rows(cx: &PageContext, jobs: &[&JobKey]) -> Markup {
    let rows = html! {
        @for (key, record) in jobs.iter().filter_map(|&key| Some((key, cx.state.job(key)?))) {
            tr {
                td { (job_link(key)) }
                td { (cx.summary.jobs.condition(key).badge(record)) }
                td.minor { (job::kind(record)) }
                td {
                    @if !record.current.is_parent() {
                        @let counts = AllocCounts::of_job(record);
                        @if counts.wanted > 0 {
                            div.gauge {
                                (job::bar(counts)) span {
                                    (Count(counts.running + counts.complete)) "/" (Count(counts.wanted))
                                }
                            }
                        }
                    } @else if cx.may(ReadJob, &key.namespace) {
                        (job::runs::strip(cx, record))
                    }
                }
                td.minor { (when(record.current.submitted.at, cx.now)) }
            }
        }
    };
    table(&["Name", "Status", "~Type", "Copies or runs", "~Submitted"], rows)
}
