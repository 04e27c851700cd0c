//! `drover var put`, and the files that it reads.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use drover_hcl::{Body, Diagnostic};
use serde_json::json;

use super::{Out, Variable, address};
use crate::{Context, Outcome, key_and_value, read_spec, read_text};

#[derive(Args)]
pub struct Put {
    /// A path, a file as @FILE or -, or both; then items as key=value, key=@FILE or key=-
    #[arg(required = true)]
    words: Vec<String>,
    /// Replace it if it exists
    #[arg(long, conflicts_with = "check_index")]
    force: bool,
    /// Replace it if this is the index of its last change
    #[arg(long, value_name = "INDEX")]
    check_index: Option<u64>,
    #[command(flatten)]
    out: Out,
    /// The format is told from the file itself.
    #[arg(long = "in", hide = true, value_parser = ["hcl", "json"])]
    format: Option<String>,
    #[arg(long, hide = true)]
    verbose: bool,
}

impl Put {
    pub fn run(self, cx: &Context) -> Outcome {
        let Variable { namespace, path, modify_index, items } = gather(cx, &self.words)?;
        let client = if namespace.is_empty() { cx.client()? } else { cx.client()?.in_namespace(&namespace) };
        let expected = (!self.force).then(|| self.check_index.unwrap_or(modify_index));
        if expected == Some(0) && client.get(address(&path)).find::<Variable>().is_ok_and(|found| found.is_some()) {
            bail!("the variable {path} exists: replace all its items with -force or -check-index");
        }
        let stored = client.put(address(&path), json!({ "Items": items })).maybe("cas", expected).value()?;
        match self.out {
            Out { out: None, template: None } => {
                cx.done(format_args!("The variable {path} is stored, at index {}.", stored["ModifyIndex"]))
            }
            out => out.show(cx, stored),
        }
    }
}

fn file_named(word: &str) -> Option<&Path> {
    word.strip_prefix('@').or((word == "-").then_some(word)).map(Path::new)
}

/// No message quotes a word after the path, since a mistyped item may be a secret.
pub fn gather(cx: &Context, words: &[String]) -> Result<Variable> {
    let readers =
        words.iter().filter(|word| *word == "-" || word.split_once('=').is_some_and(|(_, value)| value == "-"));
    ensure!(readers.count() <= 1, "standard input can be read only once");
    let mut words = words.iter().peekable();
    let path = words.next_if(|word| file_named(word).is_none() && !word.contains('='));
    let file = words.next_if(|word| file_named(word).is_some()).and_then(|word| file_named(word));
    let mut variable = file.map(|file| read_spec(cx, file, from_body)).transpose()?.unwrap_or_default();
    if let Some(path) = path.filter(|path| **path != variable.path) {
        (variable.path, variable.modify_index) = (path.clone(), 0);
    }
    if let Some(namespace) = cx.connection.namespace().filter(|namespace| *namespace != variable.namespace) {
        ensure!(
            variable.namespace.is_empty(),
            "the file is for the namespace {:?}, not {namespace:?}",
            variable.namespace
        );
    }
    ensure!(!variable.path.is_empty(), "give the variable's path first");
    for (position, word) in (1..).zip(words) {
        let (key, value) =
            key_and_value(word).ok().with_context(|| format!("item {position} is not written key=value"))?;
        let value = match file_named(&value) {
            // The name is left out, since it may be a secret that starts with an @.
            Some(file) => read_text(file).map_err(|error| {
                let cause = error.root_cause();
                anyhow::anyhow!("item {key:?} names no readable file of UTF-8 text ({cause}): write \\@ for a plain @")
            })?,
            None => value.strip_prefix("\\@").map_or(value.clone(), |rest| format!("@{rest}")),
        };
        variable.items.insert(key, value);
    }
    Ok(variable)
}

fn from_body(body: &Body) -> Result<Variable, Diagnostic> {
    let unknown = |name: &drover_hcl::Name| {
        let mistake = Diagnostic::error(name.span, "a variable has only `path`, `namespace` and `items`");
        mistake.suggest(&name.text, ["path", "namespace", "items"])
    };
    let (mut variable, mut blocks) = (Variable::default(), body.blocks.clone());
    for attribute in body.attributes.iter().filter(|attribute| !attribute.value.is_absent()) {
        match &*attribute.name.text.to_ascii_lowercase().replace('_', "") {
            "path" => variable.path = attribute.value.text()?.plain(),
            "namespace" => variable.namespace = attribute.value.text()?.plain(),
            "modifyindex" => variable.modify_index = attribute.value.integer()?,
            "items" => blocks.extend(attribute.to_blocks(0)?),
            "createindex" | "createtime" | "modifytime" => {}
            _ => return Err(unknown(&attribute.name)),
        }
    }
    for block in blocks {
        if !block.kind.text.eq_ignore_ascii_case("items") || !block.body.blocks.is_empty() {
            return Err(unknown(&block.kind));
        }
        for item in block.body.attributes {
            variable.items.insert(item.name.text, item.value.text()?.plain());
        }
    }
    Ok(variable)
}
