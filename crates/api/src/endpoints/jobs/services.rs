//! drover's own service catalog, and the checks of allocations.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::Index;
use drover_model::alloc::service::Health;
use drover_protocol::call::{Call, Reply};
use drover_protocol::secret::digest;
use drover_state::{Command, Instance, Table};
use drover_views as views;
use drover_wire::service::{Check, HealthFilter, NamespaceServices, ServiceQuery, ServiceRegistration, ServiceStub};

use crate::auth::EVERY_NAMESPACE;
use crate::context::Context;
use crate::endpoints::node_calls::{call_about_alloc, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Filtered, Json, Page};
use crate::route::input::Query;

pub(super) fn changed(cx: &Context) -> Index {
    match cx.namespace() {
        EVERY_NAMESPACE => cx.state.modified(Table::Services),
        namespace => cx.state.service_modified(namespace, &cx.subject),
    }
}

/// Every name, healthy or not, with the tags of all its instances.
pub(super) fn list(cx: &Context) -> Result<Filtered<Vec<NamespaceServices>>> {
    let visible = cx.state.instances().filter(|instance| cx.scope.covers(&instance.job.namespace));
    let mut namespaces = BTreeMap::<_, BTreeMap<_, BTreeSet<_>>>::new();
    for Instance { job, registration, .. } in filter(cx, visible)? {
        let names = namespaces.entry(&job.namespace).or_default();
        names.entry(&registration.name).or_default().extend(&registration.endpoint.tags);
    }
    let namespaces = namespaces.into_iter().map(|(namespace, names)| {
        let services = names
            .into_iter()
            .map(|(name, tags)| ServiceStub { service_name: name.clone(), tags: tags.into_iter().cloned().collect() });
        NamespaceServices { namespace: namespace.clone(), services: services.collect() }
    });
    Ok(cx.json(namespaces.collect())?.filtered())
}

pub(super) fn read(cx: &Context, Query(query): Query<ServiceQuery>) -> Result<Page<ServiceRegistration>> {
    let namespaces = cx.state.namespaces().filter(|namespace| cx.scope.covers(&namespace.name));
    let all = namespaces.flat_map(|namespace| cx.state.instances_of(&namespace.name, &cx.subject));
    let wanted =
        all.filter(|instance| query.health == HealthFilter::Any || instance.registration.health() == Health::Passing);
    let Some(choice) = &query.choose else { return page(cx, wanted) };
    let choice = choice.split_once('|').and_then(|(count, key)| Some((count.trim().parse().ok()?, key)));
    let (count, key) = choice.ok_or_else(|| Error::invalid("`choose`: expected NUMBER|KEY"))?;
    let mut wanted = filter(cx, wanted)?;
    // Rendezvous hashing: an instance that comes or goes moves only the keys that it wins.
    wanted.sort_by_cached_key(|instance| digest(format!("{key}\0{}", instance.registration.id).as_bytes()));
    page(cx, wanted.into_iter().take(count))
}

pub(super) fn of_job(cx: &Context) -> Result<Page<ServiceRegistration>> {
    let job = cx.job()?.job().key();
    page(cx, cx.state.instances().filter(|instance| instance.job == job))
}

pub(super) fn of_alloc(cx: &Context) -> Result<Page<ServiceRegistration>> {
    let alloc = cx.alloc()?.id;
    page(cx, cx.state.instances().filter(|instance| instance.alloc == alloc))
}

fn filter<'a>(cx: &Context, instances: impl Iterator<Item = &'a Instance>) -> Result<Vec<&'a Instance>> {
    cx.filter(instances, |instance| views::service::registration(&cx.state, instance))
}

fn page<'a>(cx: &Context, instances: impl Iterator<Item = &'a Instance>) -> Result<Page<ServiceRegistration>> {
    cx.page(
        instances,
        |instance| instance.registration.id.clone(),
        |instance| views::service::registration(&cx.state, instance),
    )
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    let (name, id) = cx.subject.split_once('/').unwrap_or_default();
    cx.apply(Command::DeleteInstance { namespace: cx.namespace().into(), name: name.into(), id: id.into() }).await
}

/// The checks as the node last reported them, which works while the node is away.
pub(super) fn reported_checks(cx: &Context) -> Result<Json<BTreeMap<String, Check>>> {
    let alloc = cx.alloc()?;
    cx.json(views::service::checks(alloc, &alloc.progress.services))
}

pub(super) async fn checks(cx: Context) -> Result<Json<BTreeMap<String, Check>>> {
    let alloc = cx.alloc()?;
    let Reply::Checks(services) = call_about_alloc(&cx, Call::Checks { alloc: alloc.id }).await? else {
        return Err(unexpected_reply());
    };
    cx.json(views::service::checks(alloc, &services))
}
