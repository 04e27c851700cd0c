//! HCL's shorthands: what a job file can say that the API's JSON says another way.

use drover_hcl::{Block, Body, Diagnostic, Name};
use drover_model::job::schema::{Field, Shape};
use drover_model::job::{FieldPath, MAX_TASKS};
use serde_json::{Map, Value as Json};

use crate::report::Report;

/// Operators that may stand in place of `value`, as in `regexp = "a.*"`. `distinct_property` replaces `attribute`.
const OPERATORS: [&str; 8] = [
    "distinct_hosts",
    "distinct_property",
    "regexp",
    "version",
    "semver",
    "set_contains",
    "set_contains_all",
    "set_contains_any",
];

/// Tokens that older versions of Nomad took in a job. They are never stored.
const RETIRED_TOKENS: [&str; 2] = ["vault_token", "consul_token"];

/// The most text in an inherited `vault` block, or in inherited `secret` blocks, since every task gets a copy.
const MAX_SHARED_BYTES: usize = 16 << 10;

/// The names that a block of this kind takes besides those of its schema.
pub(super) fn names(kind: &str) -> &'static [&'static str] {
    match kind {
        "job" => &["task", "vault", "secret"],
        "group" => &["vault", "secret"],
        "constraint" | "affinity" => &OPERATORS,
        _ => &[],
    }
}

/// Rewrites a block's shorthands. Returns the fields that they imply, which the block's own override.
pub(super) fn expand(block: &mut Block, path: &FieldPath, report: &mut Report) -> Map<String, Json> {
    let implied = match block.kind.text.as_str() {
        "job" => expand_job(block, report),
        "constraint" | "affinity" => expand_operator(&mut block.body, path, report),
        "scaling" => block.labels.pop().map(|resource| ("Type", format!("vertical_{}", resource.text))),
        _ => None,
    };
    implied.map(|(field, text)| (field.to_owned(), text.into())).into_iter().collect()
}

/// Adds the fields that record that another field was written explicitly.
pub(super) fn complete(kind: &str, object: &mut Map<String, Json>) {
    if kind == "disconnect" && object.get("Replace") == Some(&Json::Bool(true)) {
        object.insert("ReplaceWriter".into(), true.into());
    }
    if kind == "update" && object.contains_key("Stagger") {
        object.insert("ExplicitStagger".into(), true.into());
    }
}

/// The field that a block goes to, where one name in HCL stands for two in JSON.
pub(super) fn route(block: &Block, field: &'static Field, parent: Shape) -> &'static Field {
    let value_of = |name| {
        block.body.attributes.iter().find(|attribute| attribute.name.text == name).map(|attribute| &attribute.value)
    };
    let is_static = || value_of("static").is_some_and(|port| port.integer::<i64>().is_ok_and(|port| port != 0));
    let is_named = || {
        value_of("name")
            .and_then(|name| name.text().ok())
            .is_some_and(|name| !["", "default"].contains(&&*name.plain()))
    };
    let other = match field.json {
        "DynamicPorts" if is_static() => "ReservedPorts",
        "Identities" if !is_named() => "Identity",
        _ => return field,
    };
    parent.fields().iter().find(|field| field.json == other).unwrap_or(field)
}

fn expand_job(job: &mut Block, report: &mut Report) -> Option<(&'static str, String)> {
    let body = &mut job.body;
    let tokens = body.attributes.extract_if(.., |attribute| RETIRED_TOKENS.contains(&&*attribute.name.text));
    report.extend(tokens.map(|attribute| {
        Diagnostic::warning(attribute.name.span, format!("`{}` is retired and not used", attribute.name.text))
    }));

    // A task outside any group becomes a group of its own, placed before the others.
    let ungrouped: Vec<_> = body.blocks.extract_if(.., |block| block.kind.text == "task").map(into_group).collect();
    body.blocks.splice(..0, ungrouped);
    inherit_vault(body, report);
    inherit_secrets(body, report);
    // An `id` attribute overrides the label, which then is still the name.
    job.labels.first().map(|label| ("Name", label.text.clone()))
}

fn into_group(task: Block) -> Block {
    let kind = Name { text: "group".into(), span: task.kind.span };
    let labels = task.labels.clone();
    Block { kind, labels, body: Body { attributes: Vec::new(), span: task.body.span, blocks: vec![task] } }
}

/// Gives each task without a `vault` block that of its group, or else of the job.
fn inherit_vault(job: &mut Body, report: &mut Report) {
    let of_job = take_vault(job, report);
    let mut tasks = 0;
    for group in job.blocks.iter_mut().filter(|block| block.kind.text == "group") {
        let of_group = take_vault(&mut group.body, report);
        let Some(vault) = of_group.as_ref().or(of_job.as_ref()) else { continue };
        for task in group.body.blocks.iter_mut().filter(|block| block.kind.text == "task") {
            let mut names = task
                .body
                .blocks
                .iter()
                .map(|block| &block.kind)
                .chain(task.body.attributes.iter().map(|attribute| &attribute.name));
            if names.any(|name| name.text == "vault") {
                continue;
            }
            tasks += 1;
            if tasks > MAX_TASKS {
                return report
                    .extend([Diagnostic::error(task.kind.span, format!("a job can have at most {MAX_TASKS} tasks"))]);
            }
            task.body.blocks.push(vault.clone());
        }
    }
}

fn take_vault(body: &mut Body, report: &mut Report) -> Option<Block> {
    let mut vaults = body.blocks.extract_if(.., |block| block.kind.text == "vault");
    let first = vaults.next()?;
    report.extend(vaults.map(|second| {
        Diagnostic::error(second.kind.span, "there can be only one `vault` here")
            .also(first.kind.span, "the first is here")
    }));
    if !first.body.blocks.is_empty() || size(&first) > MAX_SHARED_BYTES {
        let message = format!("a shared `vault` block holds only settings, of up to {MAX_SHARED_BYTES} bytes");
        report.extend([Diagnostic::error(first.kind.span, message)]);
        return None;
    }
    Some(first)
}

/// Gives each task the `secret` blocks of its job and its group.
fn inherit_secrets(job: &mut Body, report: &mut Report) {
    let of_job = take_secrets(job, report);
    let mut tasks_left = MAX_TASKS;
    for group in job.blocks.iter_mut().filter(|block| block.kind.text == "group") {
        let of_group = take_secrets(&mut group.body, report);
        // Stop copying at the limit: validation refuses a job with more tasks.
        for task in group.body.blocks.iter_mut().filter(|block| block.kind.text == "task").take(tasks_left) {
            task.body.blocks.extend(of_job.iter().chain(&of_group).cloned());
            tasks_left -= 1;
        }
    }
}

fn take_secrets(body: &mut Body, report: &mut Report) -> Vec<Block> {
    let secrets: Vec<_> = body.blocks.extract_if(.., |block| block.kind.text == "secret").collect();
    if secrets.iter().map(size).sum::<usize>() <= MAX_SHARED_BYTES {
        return secrets;
    }
    let message = format!("shared `secret` blocks may come to {MAX_SHARED_BYTES} bytes");
    report.extend([Diagnostic::error(secrets[0].kind.span, message)]);
    Vec::new()
}

fn size(block: &Block) -> usize {
    let of_attribute = |attribute: &drover_hcl::Attribute| {
        attribute.name.text.len() + attribute.value.to_json(drover_hcl::Text::plain).to_string().len()
    };
    let names = block.labels.iter().chain([&block.kind]).map(|name| name.text.len());
    names.chain(block.body.attributes.iter().map(of_attribute)).chain(block.body.blocks.iter().map(size)).sum()
}

/// Rewrites `regexp = "a.*"` and the like to `operator` and `value`.
fn expand_operator(body: &mut Body, path: &FieldPath, report: &mut Report) -> Option<(&'static str, String)> {
    let position = body
        .attributes
        .iter()
        .position(|attribute| OPERATORS.contains(&&*attribute.name.text) && !attribute.value.is_absent())?;
    let mut short = body.attributes.remove(position);
    let long = if short.name.text == "distinct_property" { "attribute" } else { "value" };
    let operator = std::mem::replace(&mut short.name.text, long.to_owned());
    let says_the_same =
        |attribute: &drover_hcl::Attribute| attribute.value.text().is_ok_and(|text| text.plain() == operator);
    let conflicts = body.attributes.extract_if(.., |attribute| {
        let name = &*attribute.name.text;
        name == long || name == "operator" || OPERATORS.contains(&name)
    });
    for conflict in conflicts.filter(|attribute| !attribute.value.is_absent() && !says_the_same(attribute)) {
        let message = format!("`{}` cannot be used together with `{operator}`", conflict.name.text);
        let error = Diagnostic::error(conflict.name.span, message).also(short.name.span, "this sets the operator too");
        report.fail(path, error.help("give each rule a block of its own"));
    }
    body.attributes.push(short);
    Some(("Operand", operator))
}
