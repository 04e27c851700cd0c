//! The rules of ARCHITECTURE.md that a machine can check: what each crate may not depend on, how large it may be, and
//! that its modules have layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use quote::ToTokens;
use serde_json::Value;
use syn::{Item, ItemMod, UseTree};

use crate::support::Output;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const LINES_MAX: usize = 10_000;
/// The most top-level modules that may all depend on each other.
const CYCLE_MAX: usize = 3;

/// Libraries for async I/O.
const IO: &[&str] = &["axum", "hyper", "tokio"];
const SERVER: &[&str] = &["api", "scheduler", "server", "state"];
const DRIVERS: &[&str] = &["driver-docker", "driver-exec", "driver-systemd"];
/// What the node's hooks are built on. Each has one concern outside the agent.
const INTEGRATIONS: &[&str] = &["artifact", "consul", "network", "storage", "vault"];
const READERS: &[&str] = &["hcl", "jobspec", "template", "unit"];
const NODE: &[&str] = &["hooks", "node"];
const COMMAND_FAMILIES: &[&str] = &["doctor", "fleetctl", "import"];

/// Some crates, and what none of them may depend on, directly or through another crate of the workspace.
const FORBIDDEN: &[(&[&str], &[&[&str]])] = &[
    (&["model"], &[IO, SERVER, READERS, &["protocol", "settings", "wire"]]),
    (READERS, &[IO, SERVER, NODE, &["protocol"]]),
    (&["state"], &[IO, READERS, &["scheduler"]]),
    (&["scheduler"], &[IO, READERS, &["openraft"]]),
    (&["protocol"], &[SERVER, NODE]),
    (&["server"], &[DRIVERS, NODE, &["api", "axum", "wire"]]),
    (&["wire"], &[IO, SERVER, NODE, &["client", "protocol"]]),
    (&["filter", "policy", "ui"], &[IO, &["api", "server"]]),
    (&["audit", "logfile", "metrics", "views"], &[&["api"]]),
    (&["client"], &[SERVER, NODE, &["clap", "protocol", "supervisor"]]),
    (&["cli"], &[SERVER, NODE, &["protocol", "supervisor"]]),
    (&["command", "terminal"], &[COMMAND_FAMILIES, &["cli"]]),
    (COMMAND_FAMILIES, &[SERVER, NODE]),
    (&["supervisor"], &[SERVER, NODE, &["model", "protocol"]]),
    (&["driver"], &[SERVER, DRIVERS, NODE, &["jobspec"]]),
    (DRIVERS, &[SERVER, DRIVERS, NODE]),
    (INTEGRATIONS, &[SERVER, DRIVERS, INTEGRATIONS, NODE]),
    (NODE, &[SERVER, DRIVERS, &["node", "openraft", "wire"]]),
];

/// What each crate, or each module, depends on.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// All that can be reached from `start` in one step or more.
fn reachable<'a>(graph: &'a Graph, start: &str) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::new();
    let mut pending = Vec::from_iter(&graph[start]);
    while let Some(name) = pending.pop() {
        if found.insert(name.as_str()) {
            pending.extend(graph.get(name).into_iter().flatten());
        }
    }
    found
}

/// The workspace's crates, without the prefix `drover-`, each with its dependencies apart from those for tests.
fn crate_graph() -> Graph {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).current_dir(ROOT);
    let metadata: Value = serde_json::from_str(&Output::of(&mut cargo).ok()).unwrap();
    let name = |package: &Value| package["name"].as_str().unwrap().trim_start_matches("drover-").to_owned();
    let dependencies = |package: &Value| {
        let all = package["dependencies"].as_array().unwrap().iter();
        all.filter(|dependency| dependency["kind"].is_null()).map(name).collect()
    };
    metadata["packages"].as_array().unwrap().iter().map(|package| (name(package), dependencies(package))).collect()
}

/// One file of a crate, without its tests.
struct Module {
    /// From the crate's root, whose own path is empty.
    path: Vec<String>,
    lines: usize,
    items: Vec<Item>,
}

fn is_for_tests(module: &ItemMod) -> bool {
    module.attrs.iter().any(|attribute| attribute.to_token_stream().to_string().replace(' ', "") == "#[cfg(test)]")
}

fn module_file(src: &Path, path: &[String]) -> PathBuf {
    let dir = src.join(path.join("/"));
    let candidates = [dir.with_extension("rs"), dir.join("mod.rs"), dir.join("lib.rs"), dir.join("main.rs")];
    candidates.into_iter().find(|file| file.is_file()).unwrap_or_else(|| panic!("no file for {}", dir.display()))
}

/// The module at `path`, and all below it.
fn read_modules(src: &Path, path: Vec<String>) -> Vec<Module> {
    let text = fs::read_to_string(module_file(src, &path)).unwrap();
    let product = text.split_once("#[cfg(test)]\nmod tests {").map_or(&*text, |(product, _)| product);
    let mut items = syn::parse_file(product).unwrap().items;
    items.retain(|item| !matches!(item, Item::Mod(module) if is_for_tests(module)));
    let mut modules = Vec::new();
    for item in &items {
        if let Item::Mod(ItemMod { ident, content: None, .. }) = item {
            modules.extend(read_modules(src, [&path[..], &[ident.to_string()]].concat()));
        }
    }
    modules.push(Module { path, lines: product.lines().count(), items });
    modules
}

fn modules_of(name: &str) -> Vec<Module> {
    let dir = if name == "orchestrator" { ROOT.into() } else { Path::new(ROOT).join("crates").join(name) };
    read_modules(&dir.join("src"), Vec::new())
}

/// `a::{b, c::d}` has the paths `a::b` and `a::c::d`.
fn use_paths(tree: &UseTree) -> Vec<Vec<String>> {
    match tree {
        UseTree::Path(path) => {
            use_paths(&path.tree).into_iter().map(|rest| [vec![path.ident.to_string()], rest].concat()).collect()
        }
        UseTree::Name(name) => vec![vec![name.ident.to_string()]],
        UseTree::Rename(rename) => vec![vec![rename.ident.to_string()]],
        UseTree::Glob(_) => vec![Vec::new()],
        UseTree::Group(group) => group.items.iter().flat_map(use_paths).collect(),
    }
}

impl Module {
    fn imports(&self) -> Vec<Vec<String>> {
        let trees =
            self.items.iter().filter_map(|item| if let Item::Use(import) = item { Some(&import.tree) } else { None });
        trees.flat_map(use_paths).collect()
    }

    /// The names at the crate's root that it uses, by an import or by a path that starts with `crate::`.
    fn root_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for import in self.imports() {
            let climbs = import.iter().take_while(|segment| *segment == "super").count();
            if import[0] == "crate" {
                names.extend(import.get(1).cloned());
            } else if climbs == self.path.len() {
                names.extend(import.get(climbs).cloned());
            }
        }
        for item in &self.items {
            let tokens = item.to_token_stream().to_string();
            let first_word = |rest: &str| rest.chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
            names.extend(tokens.split("crate :: ").skip(1).map(first_word));
        }
        names
    }
}

/// The top-level modules of a crate. A name that the root re-exports counts as the module that it comes from.
fn module_graph(name: &str) -> Graph {
    let mut modules = modules_of(name);
    let root = modules.pop().unwrap();
    let origin = |import: Vec<String>| {
        let module = import.iter().find(|segment| !["crate", "self"].contains(&segment.as_str()))?;
        Some((import.last()?.clone(), module.clone()))
    };
    let origins: BTreeMap<_, _> = root.imports().into_iter().filter_map(origin).collect();
    let mut graph = Graph::new();
    for module in modules {
        let used = module.root_names().into_iter().map(|name| origins.get(&name).cloned().unwrap_or(name));
        graph.entry(module.path[0].clone()).or_default().extend(used);
    }
    graph
}

#[test]
fn no_crate_depends_on_what_it_must_not_know() {
    let graph = crate_graph();
    let mut violations = Vec::new();
    for (crates, forbidden) in FORBIDDEN {
        for name in *crates {
            assert!(graph.contains_key(*name), "there is no crate {name}");
            let known = reachable(&graph, name);
            let wrong = forbidden.concat().into_iter().filter(|other| known.contains(other));
            violations.extend(wrong.map(|other| format!("{name} depends on {other}")));
        }
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn no_crate_but_the_model_is_too_large() {
    let lines = |name: &str| modules_of(name).iter().map(|module| module.lines).sum::<usize>();
    let sizes = crate_graph().into_keys().filter(|name| name != "model").map(|name| (lines(&name), name));
    assert_eq!(Vec::from_iter(sizes.filter(|(lines, _)| *lines > LINES_MAX)), []);
}

#[test]
fn the_modules_of_node_and_api_form_no_large_cycle() {
    for name in ["node", "api"] {
        let graph = module_graph(name);
        assert!(graph.values().flatten().any(|used| graph.contains_key(used)), "no import of {name} was understood");
        for module in graph.keys() {
            let leads_back = |other: &&str| graph.contains_key(*other) && reachable(&graph, other).contains(&**module);
            let cycle = Vec::from_iter(reachable(&graph, module).into_iter().filter(leads_back));
            assert!(
                cycle.len() <= CYCLE_MAX,
                "these modules of {name} all depend on each other: {cycle:?}\n{graph:#?}"
            );
        }
    }
}
