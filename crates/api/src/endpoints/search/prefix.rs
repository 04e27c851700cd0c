//! Finding things by the start of their id.

use drover_model::acl::{Capability, Resource};
use drover_wire::search::{SearchRequest, SearchResults};

use super::scope;
use crate::context::Context;
use crate::endpoints::jobs::{self, allocs, deployments, evals};
use crate::endpoints::{nodes, variables};
use crate::error::{Error, Result};
use crate::http::READS;
use crate::http::answer::Json;
use crate::route::input::LooseBody;

const MATCHES_MAX: usize = 20;

type Finder = fn(&Context, &str) -> Result<Vec<String>>;

const CONTEXTS: [(&str, Finder); 11] = [
    ("jobs", |cx, prefix| {
        Ok(first_ids(
            jobs::read::with_prefix(&cx.state, &scope(cx, Capability::ListJobs)?, prefix).map(|(key, _)| &key.id),
        ))
    }),
    ("allocs", |cx, prefix| {
        let scope = scope(cx, Capability::ReadJob)?;
        Ok(first_ids(
            allocs::with_prefix(&cx.state, prefix)
                .filter(|alloc| scope.covers(&alloc.job.namespace))
                .map(|alloc| alloc.id),
        ))
    }),
    ("evals", |cx, prefix| {
        let scope = scope(cx, Capability::ReadJob)?;
        Ok(first_ids(
            evals::with_prefix(&cx.state, prefix).filter(|eval| scope.covers(&eval.job.namespace)).map(|eval| eval.id),
        ))
    }),
    ("deployment", |cx, prefix| {
        let scope = scope(cx, Capability::ReadJob)?;
        let found = deployments::with_prefix(&cx.state, prefix);
        Ok(first_ids(
            found.filter(|deployment| scope.covers(&deployment.job.namespace)).map(|deployment| deployment.id),
        ))
    }),
    ("nodes", |cx, prefix| {
        cx.caller.require(Capability::Read, &Resource::Node, "")?;
        Ok(first_ids(nodes::records::with_prefix(&cx.state, prefix).map(|node| node.id())))
    }),
    ("node_pools", |cx, prefix| Ok(first_ids(nodes::visible_pools(cx, prefix).map(|pool| &pool.name)))),
    ("namespaces", |cx, prefix| {
        let names = cx.state.namespaces().map(|namespace| &namespace.name);
        Ok(first_ids(names.filter(|name| name.starts_with(prefix) && cx.caller.knows_namespace(name))))
    }),
    ("vars", |cx, prefix| Ok(first_ids(variables::visible(cx, prefix).map(|(key, _)| &key.path)))),
    ("host_volumes", |cx, prefix| {
        let scope = scope(cx, Capability::HostVolumeRead)?;
        let state = cx.state.with_volume_records();
        let visible =
            state.volumes(..).filter(|volume| volume.namespace().is_some_and(|namespace| scope.covers(namespace)));
        Ok(first_ids(visible.map(|volume| volume.id.to_string()).filter(|id| id.starts_with(prefix))))
    }),
    // These two are CSI's, of which there are none.
    ("volumes", |_, _| Ok(Vec::new())),
    ("plugins", |_, _| Ok(Vec::new())),
];

/// Takes one more than is shown, to learn whether there are more.
fn first_ids(found: impl Iterator<Item: ToString>) -> Vec<String> {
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

pub(super) async fn search(cx: Context, LooseBody(request): LooseBody<SearchRequest>) -> Result<Json<SearchResults>> {
    let search = move || {
        let SearchRequest { prefix, context } = &request;
        let found = if context == "all" {
            // Leave out what the caller may not search.
            CONTEXTS.iter().filter_map(|&(name, _)| Some((name, by_prefix(&cx, name, prefix).ok()?))).collect()
        } else {
            vec![(context.as_str(), by_prefix(&cx, context, prefix)?)]
        };
        let mut results = SearchResults::default();
        for (name, (ids, has_more)) in found {
            results.matches.insert(name.to_owned(), ids);
            results.truncations.insert(name.to_owned(), has_more);
        }
        Ok(cx.json(results)?.with_index(cx.state.index()))
    };
    READS.run(search).await
}
