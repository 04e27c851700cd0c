//! drover's own catalog, and the checks of allocations.

use std::collections::{BTreeMap, BTreeSet};

use axum::response::Response;
use drover_model::Index;
use drover_model::alloc::Alloc;
use drover_model::service::{Health, Registration};
use drover_protocol::call::{Call, Reply};
use drover_protocol::secret::digest;
use drover_state::{Command, Instance, Table};
use serde_json::json;

use super::calls::{ask_alloc, unexpected};
use crate::caller::EVERY_NAMESPACE;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::query::filtered;
use crate::views::service::{CheckView, InstanceView};

pub(super) fn changed(cx: &Context) -> Index {
    match cx.namespace() {
        EVERY_NAMESPACE => cx.state.modified(Table::Services),
        namespace => cx.state.service_modified(namespace, &cx.subject),
    }
}

/// Every name, healthy or not, with the tags of all its instances.
pub(super) fn list(cx: &Context) -> Result<Response> {
    let visible = cx.state.instances().filter(|instance| cx.scope.covers(&instance.job.namespace));
    let mut namespaces = BTreeMap::<_, BTreeMap<_, BTreeSet<_>>>::new();
    for Instance { job, registration, .. } in cx.filter(visible, |it| InstanceView::new(&cx.state, it), |_| ())? {
        let names = namespaces.entry(&job.namespace).or_default();
        names.entry(&registration.name).or_default().extend(&registration.endpoint.tags);
    }
    let namespaces = namespaces.into_iter().map(|(namespace, names)| {
        let names: Vec<_> = names.into_iter().map(|(name, tags)| json!({"ServiceName": name, "Tags": tags})).collect();
        json!({"Namespace": namespace, "Services": names})
    });
    cx.json(namespaces.collect::<Vec<_>>()).map(filtered)
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let any_health = match cx.text("health") {
        None | Some("passing") => false,
        Some("any") => true,
        Some(other) => return Err(Error::invalid(format_args!("`health={other}`: expected passing or any"))),
    };
    let namespaces = cx.state.namespaces().filter(|namespace| cx.scope.covers(&namespace.name));
    let all = namespaces.flat_map(|namespace| cx.state.instances_of(&namespace.name, &cx.subject));
    let wanted = all.filter(|instance| any_health || instance.registration.health() == Health::Passing);
    let Some(choice) = cx.text("choose") else { return show(cx, wanted) };
    let choice = choice.split_once('|').and_then(|(count, key)| Some((count.trim().parse().ok()?, key)));
    let (count, key) = choice.ok_or_else(|| Error::invalid("`choose`: expected NUMBER|KEY"))?;
    let mut wanted = cx.filter(wanted, |it| InstanceView::new(&cx.state, it), |_| ())?;
    // Rendezvous hashing: an instance that comes or goes moves only the keys that it wins.
    wanted.sort_by_cached_key(|instance| digest(format!("{key}\0{}", instance.registration.id).as_bytes()));
    show(cx, wanted.into_iter().take(count))
}

pub(super) fn of_job(cx: &Context) -> Result<Response> {
    let job = cx.record()?.job().key();
    show(cx, cx.state.instances().filter(|instance| instance.job == job))
}

pub(super) fn of_alloc(cx: &Context) -> Result<Response> {
    let alloc = cx.alloc()?.id;
    show(cx, cx.state.instances().filter(|instance| instance.alloc == alloc))
}

fn show<'a>(cx: &'a Context, instances: impl Iterator<Item = &'a Instance>) -> Result<Response> {
    cx.page(instances, |instance| instance.registration.id.clone(), |&instance| InstanceView::new(&cx.state, instance))
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    let (name, id) = cx.subject.split_once('/').unwrap_or_default();
    cx.apply(Command::DeleteInstance { namespace: cx.namespace().into(), name: name.into(), id: id.into() }).await
}

/// As last reported, so that it needs no word from the node.
pub(super) fn reported_checks(cx: &Context) -> Result<Response> {
    let alloc = cx.alloc()?;
    show_checks(cx, alloc, &alloc.progress.services)
}

pub(super) async fn checks(cx: Context) -> Result<Response> {
    let alloc = cx.alloc()?;
    match ask_alloc(&cx, Call::Checks { alloc: alloc.id }).await? {
        Reply::Checks(services) => show_checks(&cx, alloc, &services),
        _ => Err(unexpected()),
    }
}

fn show_checks(cx: &Context, alloc: &Alloc, services: &[Registration]) -> Result<Response> {
    let checks = services.iter().flat_map(|service| service.checks.iter().map(move |check| (service, check)));
    let views = checks.map(|(service, check)| (&check.id, CheckView::new(alloc, service, check)));
    cx.json(views.collect::<BTreeMap<_, _>>())
}
