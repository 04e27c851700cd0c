//! drover's catalog of services, with their health.

use drover_model::acl::Capability::ReadJob;
use drover_model::alloc::service::{Endpoint, Health};
use maud::html;

use crate::condition::of_health;
use crate::layout::Section;
use crate::link::Link;
use crate::parts::{
    Badge, Count, Icon, PageHeader, Paged, ROWS, Tone, counted, empty, filter, job_link, meter, namespace_tag,
    no_match, node_link, prose, table,
};
use crate::summary::Instances;
use crate::{Page, PageContext};

const HEALTHS: [Health; 4] = [Health::Passing, Health::Pending, Health::Warning, Health::Failing];

fn badge(instances: Instances) -> Badge {
    let unhealthy = instances.with(Health::Warning) + instances.with(Health::Failing);
    match (instances.with(Health::Passing), unhealthy) {
        _ if instances.all() == 0 => Badge(Tone::Idle, "no instances"),
        (0, 0) => Badge(Tone::Busy, "pending"),
        (0, _) => Badge(Tone::Bad, "unavailable"),
        (_, 0) => Badge(Tone::Good, "healthy"),
        _ => Badge(Tone::Warning, "degraded"),
    }
}

pub(super) fn address(Endpoint { address, port, .. }: &Endpoint) -> String {
    match port {
        0 => address.clone(),
        _ if address.contains(':') => format!("[{address}]:{port}"),
        _ => format!("{address}:{port}"),
    }
}

pub fn list(cx: &PageContext) -> Page {
    let allowed = cx.namespaces(ReadJob);
    let matches_search = cx.matches_search();
    let all = cx
        .selected_namespaces(&allowed)
        .into_iter()
        .flat_map(|namespace| cx.state.service_names(namespace).map(move |name| (namespace, name)));
    let page = Paged::new(cx, all.filter(|(_, name)| matches_search(name)), ROWS);
    let rows = html! {
        @for &(namespace, name) in &page.items {
            @let instances = cx.summary.instances(namespace, name);
            tr {
                td {
                    a.name href=(Link::to("/ui/services").then(name).in_namespace(namespace)) { (name) }
                    (namespace_tag(namespace))
                }
                td { (badge(instances)) }
                td.minor {
                    @if let Some(first) = cx.state.instances_like(namespace, name).next() { (job_link(&first.job)) }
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
        (PageHeader {
            actions: filter(cx, "services", &allowed, &[]),
            ..PageHeader::new("Services", "Only healthy instances are handed out.")
        })
        section {
            @if !page.items.is_empty() {
                (table(&["Name", "Status", "~Job", "Healthy"], rows))
            } @else if !cx.search_text().is_empty() {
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

pub fn show(cx: &PageContext, namespace: &str, name: &str) -> Page {
    let instances = cx.summary.instances(namespace, name);
    let is_passing = |health| health == Health::Passing;
    let by_passing = |wanted: bool| {
        let count =
            if wanted { instances.with(Health::Passing) } else { instances.all() - instances.with(Health::Passing) };
        let all = cx.state.instances_like(namespace, name);
        all.filter(move |instance| is_passing(instance.registration.health()) == wanted).take(count as usize)
    };
    let page = Paged::new(cx, by_passing(false).chain(by_passing(true)), ROWS);
    let rows = html! {
        @for instance in &page.items {
            @let service = &instance.registration;
            tr {
                td {
                    a.mono href=(Link::alloc(instance.alloc)) { (address(&service.endpoint)) }
                    @for reason in service.unhealthy_reasons() { small { (prose(reason)) } }
                }
                td { (of_health(service.health())) }
                td.minor { (job_link(&instance.job)) }
                td.minor { (node_link(cx, instance.node)) }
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
        (PageHeader {
            crumbs: &[("Services", Link::to("/ui/services"))],
            badge: Some(badge(instances)),
            ..PageHeader::new(name, about)
        })
        section {
            @if !page.items.is_empty() { (table(&["Address", "Health", "~Job", "~Node", "~Tags"], rows)) }
            (page.pager)
        }
    };
    Page::new(Section::Services, name, body)
}
