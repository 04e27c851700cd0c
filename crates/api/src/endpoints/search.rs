//! Finding things by the start of their id.

use std::collections::BTreeMap;

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use serde_json::json;

use super::{allocs, deployments, evals, jobs, nodes, pools};
use crate::answer::off_thread;
use crate::caller::Scope;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};

const MATCHES_MAX: usize = 20;

type Finder = fn(&Context, &str) -> Result<Vec<String>>;

const CONTEXTS: [(&str, Finder); 7] = [
    ("jobs", |cx, prefix| {
        Ok(some(jobs::with_prefix(&cx.state, &scope(cx, Capability::ListJobs)?, prefix).map(|(key, _)| &key.id)))
    }),
    ("allocs", |cx, prefix| {
        let scope = scope(cx, Capability::ReadJob)?;
        Ok(some(
            allocs::with_prefix(&cx.state, prefix)
                .filter(|alloc| scope.covers(&alloc.job.namespace))
                .map(|alloc| alloc.id),
        ))
    }),
    ("evals", |cx, prefix| {
        let scope = scope(cx, Capability::ReadJob)?;
        Ok(some(
            evals::with_prefix(&cx.state, prefix).filter(|eval| scope.covers(&eval.job.namespace)).map(|eval| eval.id),
        ))
    }),
    ("deployment", |cx, prefix| {
        let (scope, found) = (scope(cx, Capability::ReadJob)?, deployments::with_prefix(&cx.state, prefix));
        Ok(some(found.filter(|deployment| scope.covers(&deployment.job.namespace)).map(|deployment| deployment.id)))
    }),
    ("nodes", |cx, prefix| {
        cx.caller.require(Capability::Read, &Resource::Node, "")?;
        Ok(some(nodes::with_prefix(&cx.state, prefix).map(|node| node.id())))
    }),
    ("node_pools", |cx, prefix| Ok(some(pools::visible(cx, prefix).map(|pool| &pool.name)))),
    ("namespaces", |cx, prefix| {
        let names = cx.state.namespaces().map(|namespace| &namespace.name);
        Ok(some(names.filter(|name| name.starts_with(prefix) && cx.caller.knows_namespace(name))))
    }),
];

fn scope(cx: &Context, capability: Capability) -> Result<Scope> {
    cx.caller.scope(&cx.state, capability, cx.namespace())
}

/// One more than is shown, to tell whether there are more.
fn some(found: impl Iterator<Item: ToString>) -> Vec<String> {
    found.take(MATCHES_MAX + 1).map(|id| id.to_string()).collect()
}

pub(super) async fn search(cx: Context) -> Result<Response> {
    // Nomad's clients send all their query options in this body too, so the other fields are left alone.
    let mut fields = cx.fields().await?;
    let (prefix, context): (String, String) = (fields.take("Prefix")?, fields.required("Context")?);
    off_thread(move || {
        let mut matches: BTreeMap<_, _> = match CONTEXTS.iter().find(|(name, _)| *name == context) {
            Some((name, find)) => [(*name, find(&cx, &prefix)?)].into(),
            None if context == "all" => {
                CONTEXTS.iter().filter_map(|(name, find)| Some((*name, find(&cx, &prefix).ok()?))).collect()
            }
            None => return Err(Error::unsupported(format_args!("searching in {context:?}"))),
        };
        let truncations: BTreeMap<_, _> =
            matches.iter().map(|(&name, found)| (name, found.len() > MATCHES_MAX)).collect();
        matches.values_mut().for_each(|found| found.truncate(MATCHES_MAX));
        Ok(with_index(cx.json(json!({ "Matches": matches, "Truncations": truncations }))?, cx.state.index()))
    })
    .await
}
