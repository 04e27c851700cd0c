//! Finding things by any part of their name.

use std::collections::{BTreeMap, BinaryHeap};

use axum::response::Response;
use drover_model::Job;
use drover_model::acl::{Capability, Resource};
use drover_model::job::Service;
use serde::Serialize;
use serde_json::json;

use super::search::{self, scope};
use super::{allocs, jobs, nodes, pools, variables};
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::load::READS;

const TEXT_CHARS_MIN: usize = 2;
const MATCHES_MAX: usize = 100;

type Finder = fn(&Context, &mut Search) -> Result<()>;

const CONTEXTS: [(&str, Finder); 7] = [
    ("jobs", |cx, search| {
        let listed = scope(cx, Capability::ListJobs)?;
        for (key, record) in jobs::with_prefix(&cx.state, &listed, "") {
            let job = record.job();
            search.offer("jobs", &job.name, || texts(&[&job.namespace, &job.id]));
            if cx.caller.may(Capability::ReadJob, &Resource::Namespace, &key.namespace) {
                search.offer_parts(job);
            }
        }
        Ok(())
    }),
    ("allocs", |cx, search| {
        let read = scope(cx, Capability::ReadJob)?;
        for alloc in allocs::with_prefix(&cx.state, "").filter(|alloc| read.covers(&alloc.job.namespace)) {
            search.offer("allocs", &alloc.name(), || vec![alloc.job.namespace.to_string(), alloc.id.to_string()]);
        }
        Ok(())
    }),
    ("nodes", |cx, search| {
        cx.caller.require(Capability::Read, &Resource::Node, "")?;
        for node in nodes::with_prefix(&cx.state, "") {
            search.offer("nodes", &node.info.name, || vec![node.id().to_string()]);
        }
        Ok(())
    }),
    ("node_pools", |cx, search| {
        pools::visible(cx, "").for_each(|pool| search.offer("node_pools", &pool.name, || texts(&[&pool.name])));
        Ok(())
    }),
    ("namespaces", |cx, search| {
        let known = cx.state.namespaces().filter(|namespace| cx.caller.knows_namespace(&namespace.name));
        known.for_each(|namespace| search.offer("namespaces", &namespace.name, Vec::new));
        Ok(())
    }),
    ("vars", |cx, search| {
        for (key, _) in variables::visible(cx, "") {
            search.offer("vars", &key.path, || texts(&[&key.namespace, &key.path]));
        }
        Ok(())
    }),
    // These are CSI's, of which there are none.
    ("plugins", |_, _| Ok(())),
];

/// What has no name is found by the start of its id.
const NAMELESS: [&str; 2] = ["evals", "deployment"];

/// The closest comes first: where the text stands earliest, and then the shortest name.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Match {
    #[serde(skip)]
    distance: (usize, usize),
    #[serde(rename = "ID")]
    name: String,
    /// The names that lead to it.
    #[serde(rename = "Scope", skip_serializing_if = "Vec::is_empty")]
    scope: Vec<String>,
}

struct Search {
    /// In lower case.
    text: String,
    /// The closest of each kind, and one more to tell that there are more.
    found: BTreeMap<&'static str, BinaryHeap<Match>>,
}

fn texts(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

impl Search {
    fn offer(&mut self, kind: &'static str, name: &str, scope: impl FnOnce() -> Vec<String>) {
        let Some(position) = name.to_lowercase().find(&self.text) else { return };
        let found = self.found.entry(kind).or_default();
        found.push(Match { distance: (position, name.len()), name: name.to_owned(), scope: scope() });
        if found.len() > MATCHES_MAX + 1 {
            found.pop();
        }
    }

    fn offer_parts(&mut self, job: &Job) {
        for group in &job.groups {
            let in_group: [&str; 3] = [&job.namespace, &job.id, &group.name];
            self.offer("groups", &group.name, || texts(&in_group[..2]));
            self.offer_services(&group.services, &in_group);
            for task in &group.tasks {
                let in_task: [&str; 4] = [&job.namespace, &job.id, &group.name, &task.name];
                self.offer("tasks", &task.name, || texts(&in_group));
                self.offer_services(&task.services, &in_task);
                for (kind, key) in [("images", "image"), ("commands", "command"), ("classes", "class")] {
                    if let Some(value) = task.config.get(key).and_then(|value| value.as_str()) {
                        self.offer(kind, value, || texts(&in_task));
                    }
                }
            }
        }
    }

    fn offer_services(&mut self, services: &[Service], scope: &[&str]) {
        for name in services.iter().filter_map(|service| service.name.as_ref()) {
            self.offer("services", name, || texts(scope));
        }
    }
}

pub(super) async fn search(cx: Context) -> Result<Response> {
    // As in a search by prefix, the other fields are the client's query options.
    let mut fields = cx.fields().await?;
    let (text, context): (String, String) = (fields.required("Text")?, fields.required("Context")?);
    if text.chars().count() < TEXT_CHARS_MIN {
        return Err(Error::invalid(format_args!("`Text` needs at least {TEXT_CHARS_MIN} characters")));
    }
    READS.run(move || answer(&cx, &text, &context)).await
}

fn answer(cx: &Context, text: &str, context: &str) -> Result<Response> {
    let mut search = Search { text: text.to_lowercase(), found: BTreeMap::new() };
    let (mut matches, mut truncations) = (BTreeMap::new(), BTreeMap::new());
    for (name, find) in CONTEXTS.into_iter().filter(|(name, _)| [*name, "all"].contains(&context)) {
        match find(cx, &mut search) {
            Ok(()) => drop(search.found.entry(name).or_default()),
            Err(refusal) if name == context => return Err(refusal),
            Err(_) => {}
        }
    }
    if search.found.is_empty() {
        return Err(Error::unsupported(format_args!("a fuzzy search in {context:?}")));
    }
    for (kind, found) in search.found {
        truncations.insert(kind, found.len() > MATCHES_MAX);
        matches.insert(kind, json!(Vec::from_iter(found.into_sorted_vec().into_iter().take(MATCHES_MAX))));
    }
    for kind in NAMELESS.into_iter().filter(|_| context == "all") {
        let Ok((ids, has_more)) = search::by_prefix(cx, kind, text) else { continue };
        truncations.insert(kind, has_more);
        matches.insert(kind, ids.iter().map(|id| json!({ "ID": id })).collect());
    }
    Ok(with_index(cx.json(json!({ "Matches": matches, "Truncations": truncations }))?, cx.state.index()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_matches_are_kept_whatever_their_order_and_case() {
        let mut search = Search { text: "py".into(), found: BTreeMap::new() };
        (0..2 * MATCHES_MAX).for_each(|number| search.offer("jobs", &format!("happy-{number}"), Vec::new));
        ["spying", "rust", "Python", "py"].into_iter().for_each(|name| search.offer("jobs", name, Vec::new));
        let found = search.found.remove("jobs").unwrap().into_sorted_vec();
        assert_eq!(Vec::from_iter(found.iter().take(4).map(|it| &it.name)), ["py", "Python", "spying", "happy-0"]);
        assert_eq!(found.len(), MATCHES_MAX + 1);
    }
}
