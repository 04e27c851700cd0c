//! Finding things by any part of their name.

use std::collections::{BTreeMap, BinaryHeap};

use drover_model::Job;
use drover_model::acl::{Capability, Resource};
use drover_model::job::Service;
use drover_wire::search::{FuzzyMatch, FuzzySearchRequest, FuzzySearchResults};

use super::{prefix, scope};
use crate::context::Context;
use crate::endpoints::jobs::{self, allocs};
use crate::endpoints::{nodes, variables};
use crate::error::{Error, Result};
use crate::http::READS;
use crate::http::answer::Json;
use crate::route::input::LooseBody;

const TEXT_CHARS_MIN: usize = 2;
const MATCHES_MAX: usize = 100;

type Finder = fn(&Context, &mut Search) -> Result<()>;

const CONTEXTS: [(&str, Finder); 7] = [
    ("jobs", |cx, search| {
        let listed = scope(cx, Capability::ListJobs)?;
        for (key, record) in jobs::read::with_prefix(&cx.state, &listed, "") {
            let job = record.job();
            search.offer("jobs", &job.name, || owned(&[&job.namespace, &job.id]));
            if cx.caller.may_in(&key.namespace, Capability::ReadJob) {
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
        for node in nodes::records::with_prefix(&cx.state, "") {
            search.offer("nodes", &node.info.name, || vec![node.id().to_string()]);
        }
        Ok(())
    }),
    ("node_pools", |cx, search| {
        for pool in nodes::visible_pools(cx, "") {
            search.offer("node_pools", &pool.name, || owned(&[&pool.name]));
        }
        Ok(())
    }),
    ("namespaces", |cx, search| {
        let known = cx.state.namespaces().filter(|namespace| cx.caller.knows_namespace(&namespace.name));
        for namespace in known {
            search.offer("namespaces", &namespace.name, Vec::new);
        }
        Ok(())
    }),
    ("vars", |cx, search| {
        for (key, _) in variables::visible(cx, "") {
            search.offer("vars", &key.path, || owned(&[&key.namespace, &key.path]));
        }
        Ok(())
    }),
    // These are CSI's, of which there are none.
    ("plugins", |_, _| Ok(())),
];

/// What has no name is found by the start of its id.
const NAMELESS: [&str; 2] = ["evals", "deployment"];

/// Sorts the closest first: where the text stands earliest, and then the shortest name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    distance: (usize, usize),
    name: String,
    scope: Vec<String>,
}

struct Search {
    /// What is searched for, in lower case.
    text: String,
    /// The closest of each kind, and one more to show that there are more.
    found: BTreeMap<&'static str, BinaryHeap<Match>>,
}

fn owned(names: &[&str]) -> Vec<String> {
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
            self.offer("groups", &group.name, || owned(&in_group[..2]));
            self.offer_services(&group.services, &in_group);
            for task in &group.tasks {
                let in_task: [&str; 4] = [&job.namespace, &job.id, &group.name, &task.name];
                self.offer("tasks", &task.name, || owned(&in_group));
                self.offer_services(&task.services, &in_task);
                for (kind, key) in [("images", "image"), ("commands", "command"), ("classes", "class")] {
                    if let Some(value) = task.config.get(key).and_then(|value| value.as_str()) {
                        self.offer(kind, value, || owned(&in_task));
                    }
                }
            }
        }
    }

    fn offer_services(&mut self, services: &[Service], scope: &[&str]) {
        for name in services.iter().filter_map(|service| service.name.as_ref()) {
            self.offer("services", name, || owned(scope));
        }
    }
}

pub(super) async fn search(
    cx: Context,
    LooseBody(request): LooseBody<FuzzySearchRequest>,
) -> Result<Json<FuzzySearchResults>> {
    if request.text.chars().count() < TEXT_CHARS_MIN {
        return Err(Error::invalid(format_args!("`Text` needs at least {TEXT_CHARS_MIN} characters")));
    }
    READS.run(move || Ok(cx.json(results(&cx, &request.text, &request.context)?)?.with_index(cx.state.index()))).await
}

fn results(cx: &Context, text: &str, context: &str) -> Result<FuzzySearchResults> {
    let mut search = Search { text: text.to_lowercase(), found: BTreeMap::new() };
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

    let mut results = FuzzySearchResults::default();
    for (kind, found) in search.found {
        results.truncations.insert(kind.to_owned(), found.len() > MATCHES_MAX);
        let closest = found.into_sorted_vec().into_iter().take(MATCHES_MAX);
        results
            .matches
            .insert(kind.to_owned(), closest.map(|found| FuzzyMatch { id: found.name, scope: found.scope }).collect());
    }
    if context == "all" {
        for kind in NAMELESS {
            let Ok((ids, has_more)) = prefix::by_prefix(cx, kind, text) else { continue };
            results.truncations.insert(kind.to_owned(), has_more);
            results
                .matches
                .insert(kind.to_owned(), ids.into_iter().map(|id| FuzzyMatch { id, scope: Vec::new() }).collect());
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_matches_are_kept_whatever_their_order_and_case() {
        let mut search = Search { text: "py".into(), found: BTreeMap::new() };
        for number in 0..2 * MATCHES_MAX {
            search.offer("jobs", &format!("happy-{number}"), Vec::new);
        }
        for name in ["spying", "rust", "Python", "py"] {
            search.offer("jobs", name, Vec::new);
        }
        let found = search.found.remove("jobs").unwrap().into_sorted_vec();
        assert_eq!(
            Vec::from_iter(found.iter().take(4).map(|found| &found.name)),
            ["py", "Python", "spying", "happy-0"]
        );
        assert_eq!(found.len(), MATCHES_MAX + 1);
    }
}
