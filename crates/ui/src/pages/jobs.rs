//! The list of jobs and units.

use drover_model::JobKey;
use drover_model::acl::Capability::{ListJobs, ReadJob};
use maud::{Markup, html};

use super::{editor, job};
use crate::condition::{Class, Copies};
use crate::frame::Section;
use crate::parts::{Count, Icon, Masthead, Paged, ROWS, empty, filter, job_link, no_match, table, views, when};
use crate::{Page, PageContext};

/// The value of `show`, its name, and what it shows.
const FILTERS: [(&str, &str, &[Class]); 4] = [
    ("", "All", &Class::ALL),
    ("attention", "Attention", &[Class::Attention]),
    ("active", "Active", &[Class::Active]),
    ("ended", "Ended", &[Class::Ended]),
];

pub fn list(visit: &PageContext) -> Page {
    let (jobs, allowed, seeks) = (&visit.census.jobs, visit.namespaces(ListJobs), visit.seeks());
    let namespaces = visit.among(&allowed);
    let count = |namespaces, classes: &[Class]| classes.iter().map(|&it| jobs.count(namespaces, it)).sum::<usize>();
    let (shown, _, classes) =
        FILTERS.into_iter().find(|it| visit.parameter("show") == Some(it.0)).unwrap_or(FILTERS[0]);
    let listed = classes.iter().flat_map(|&class| jobs.of(&namespaces, class)).map(|(_, job)| job);
    let page = Paged::new(visit, listed.filter(|job| seeks(&job.id)), ROWS);
    let choices = FILTERS.map(|(value, name, classes)| {
        (html! { (name) " " small { (Count(count(&namespaces, classes))) } }, visit.with("show", value), value == shown)
    });
    let body = html! {
        (Masthead {
            actions: editor::button(visit),
            ..Masthead::new("Jobs", "Services, batch work and units. Those in trouble come first.")
        })
        @if allowed.is_empty() {
            (empty(Icon::LOCK, "Not yours to see", "Your token has `list-jobs` in no namespace.", ""))
        } @else if count(&allowed, &Class::ALL) == 0 {
            (empty(
                Icon::JOBS,
                "No jobs yet",
                "Start from an example here, or use `drover job run FILE`.",
                editor::button(visit),
            ))
        } @else {
            section {
                header { (views("choices", choices)) (filter(visit, "jobs", &allowed, &["show"])) }
                @if page.items.is_empty() { (no_match()) } @else { (rows(visit, &page.items)) }
                (page.pager)
            }
        }
    };
    Page::new(Section::Jobs, "Jobs", body)
}

pub(super) fn rows(visit: &PageContext, jobs: &[&JobKey]) -> Markup {
    let rows = html! {
        @for (key, record) in jobs.iter().filter_map(|&key| Some((key, visit.state.job(key)?))) {
            tr {
                td { (job_link(key)) }
                td { (visit.census.jobs.condition(key).badge(record)) }
                td.minor { (job::kind(record)) }
                td {
                    @if !record.current.is_parent() {
                        @let copies = Copies::of_job(record);
                        @if copies.wanted > 0 {
                            div.gauge {
                                (job::bar(copies)) span {
                                    (Count(copies.running + copies.complete)) "/" (Count(copies.wanted))
                                }
                            }
                        }
                    } @else if visit.may(ReadJob, &key.namespace) {
                        (job::runs::strip(visit, record))
                    }
                }
                td.minor { (when(record.current.submitted.at, visit.now)) }
            }
        }
    };
    table(&["Name", "Status", "~Type", "Copies or runs", "~Submitted"], rows)
}
