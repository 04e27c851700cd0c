//! Finding things by the start of their id.

use std::collections::BTreeMap;

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use serde_json::json;

use super::{allocs, deployments, evals, jobs, nodes, pools, variables};
use crate::caller::Scope;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::load::READS;

const MATCHES_MAX: usize = 20;

type Finder = fn(&Context, &str) -> Result<Vec<String>>;

const CONTEXTS: [(&str, Finder); 11] = [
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
    ("vars", |cx, prefix| Ok(some(variables::visible(cx, prefix).map(|(key, _)| &key.path)))),
    ("host_volumes", |cx, prefix| {
        let scope = scope(cx, Capability::HostVolumeRead)?;
        let state = cx.state.with_volume_records();
        let visible = state.volumes(..).filter(|volume| volume.namespace().is_some_and(|it| scope.covers(it)));
        Ok(some(visible.map(|volume| volume.id.to_string()).filter(|id| id.starts_with(prefix))))
    }),
    // These two are CSI's, of which there are none.
    ("volumes", |_, _| Ok(Vec::new())),
    ("plugins", |_, _| Ok(Vec::new())),
];

pub(super) fn scope(cx: &Context, capability: Capability) -> Result<Scope> {
    cx.caller.scope(&cx.state, capability, cx.namespace())
}

/// One more than is shown, to tell whether there are more.
fn some(found: impl Iterator<Item: ToString>) -> Vec<String> {
    found.take(MATCHES_MAX + 1).map(|id| id.to_string()).collect()
}

/// The first ids of one kind, and whether there are more.
pub(super) fn by_prefix(cx: &Context, context: &str, prefix: &str) -> Result<(Vec<String>, bool)> {
    let known = CONTEXTS.iter().find(|(name, _)| *name == context);
    let (_, find) = known.ok_or_else(|| Error::unsupported(format_args!("searching in {context:?}")))?;
    let mut ids = find(cx, prefix)?;
    let has_more = ids.len() > MATCHES_MAX;
    ids.truncate(MATCHES_MAX);
    Ok((ids, has_more))
}

pub(super) async fn search(cx: Context) -> Result<Response> {
    // Nomad's clients send all their query options in this body too, so the other fields are left alone.
    let mut fields = cx.fields().await?;
    let (prefix, context): (String, String) = (fields.take("Prefix")?, fields.required("Context")?);
    READS
        .run(move || {
            let found: Vec<_> = match context.as_str() {
                "all" => {
                    CONTEXTS.iter().filter_map(|&(name, _)| Some((name, by_prefix(&cx, name, &prefix).ok()?))).collect()
                }
                name => vec![(name, by_prefix(&cx, name, &prefix)?)],
            };
            let (matches, truncations): (BTreeMap<_, _>, BTreeMap<_, _>) =
                found.into_iter().map(|(name, (ids, has_more))| ((name, ids), (name, has_more))).unzip();
            Ok(with_index(cx.json(json!({ "Matches": matches, "Truncations": truncations }))?, cx.state.index()))
        })
        .await
}
