//! drover's catalog of services, with their health.

use drover_model::acl::Capability::ReadJob;
use drover_model::service::{Endpoint, Health};
use maud::html;

use crate::census::Instances;
use crate::condition::of_health;
use crate::frame::Section;
use crate::link::Link;
use crate::parts::{
    Badge, Count, Icon, Masthead, Paged, ROWS, Tone, counted, empty, filter, job_link, meter, namespace_tag, no_match,
    node_link, prose, table,
};
use crate::{Page, PageContext};

const HEALTHS: [Health; 4] = [Health::Passing, Health::Pending, Health::Warning, Health::Failing];

fn badge(instances: Instances) -> Badge {
    let ailing = instances.with(Health::Warning) + instances.with(Health::Failing);
    match (instances.with(Health::Passing), ailing) {
        _ if instances.all() == 0 => Badge(Tone::Idle, "no instances"),
        (0, 0) => Badge(Tone::Busy, "pending"),
        (0, _) => Badge(Tone::Bad, "unavailable"),
        (_, 0) => Badge(Tone::Good, "healthy"),
        _ => Badge(Tone::Wary, "degraded"),
    }
}

pub(super) fn address(Endpoint { address, port, .. }: &Endpoint) -> String {
    match port {
        0 => address.clone(),
        _ if address.contains(':') => format!("[{address}]:{port}"),
        _ => format!("{address}:{port}"),
    }
}

pub fn list(visit: &PageContext) -> Page {
    let (allowed, seeks) = (visit.namespaces(ReadJob), visit.seeks());
    let all =
        visit.among(&allowed).into_iter().flat_map(|it| visit.state.service_names(it).map(move |name| (it, name)));
    let page = Paged::new(visit, all.filter(|(_, name)| seeks(name)), ROWS);
    let rows = html! {
        @for &(namespace, name) in &page.items {
            @let instances = visit.census.instances(namespace, name);
            tr {
                td {
                    a.name href=(Link::to("/ui/services").then(name).in_namespace(namespace)) { (name) }
                    (namespace_tag(namespace))
                }
                td { (badge(instances)) }
                td.minor {
                    @if let Some(first) = visit.state.instances_like(namespace, name).next() { (job_link(&first.job)) }
                }
                td {
                    div.gauge {
                        (meter(instances.all(), &HEALTHS.map(|health| (of_health(health).0, instances.with(health)))))
                        span { (Count(instances.with(Health::Passing))) "/" (Count(instances.all())) }
                    }
                }
            }
        }
    };
    let body = html! {
        (Masthead {
            actions: filter(visit, "services", &allowed, &[]),
            ..Masthead::new("Services", "Only healthy instances are handed out.")
        })
        section {
            @if !page.items.is_empty() {
                (table(&["Name", "Status", "~Job", "Healthy"], rows))
            } @else if !visit.sought().is_empty() {
                (no_match())
            } @else {
                (empty(
                    Icon::SERVICES,
                    "No services yet",
                    "A `service` block with `provider = \"nomad\"` lists its task here, and in DNS. Those in Consul are not shown.",
                    "",
                ))
            }
            (page.pager)
        }
    };
    Page::new(Section::Services, "Services", body)
}

pub fn show(visit: &PageContext, namespace: &str, name: &str) -> Page {
    let instances = visit.census.instances(namespace, name);
    let is_passing = |health| health == Health::Passing;
    let those = |wanted: bool| {
        let count =
            if wanted { instances.with(Health::Passing) } else { instances.all() - instances.with(Health::Passing) };
        let all = visit.state.instances_like(namespace, name);
        all.filter(move |it| is_passing(it.registration.health()) == wanted).take(count as usize)
    };
    let page = Paged::new(visit, those(false).chain(those(true)), ROWS);
    let rows = html! {
        @for instance in &page.items {
            @let service = &instance.registration;
            tr {
                td {
                    a.mono href=(Link::alloc(instance.alloc)) { (address(&service.endpoint)) }
                    @for ailment in service.unhealthy_reasons() { small { (prose(ailment)) } }
                }
                td { (of_health(service.health())) }
                td.minor { (job_link(&instance.job)) }
                td.minor { (node_link(visit, instance.node)) }
                td.minor { @for tag in &service.endpoint.tags { span.tag { (tag) } " " } }
            }
        }
    };
    let about = format!(
        "{} of {} healthy.",
        Count(instances.with(Health::Passing)),
        counted(instances.all(), "instance", "instances")
    );
    let body = html! {
        (Masthead {
            crumbs: &[("Services", Link::to("/ui/services"))],
            badge: Some(badge(instances)),
            ..Masthead::new(name, about)
        })
        section {
            @if !page.items.is_empty() { (table(&["Address", "Health", "~Job", "~Node", "~Tags"], rows)) }
            (page.pager)
        }
    };
    Page::new(Section::Services, name, body)
}
