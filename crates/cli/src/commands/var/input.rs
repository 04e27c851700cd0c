//! A variable as `var put` and `var lock` are given it: a path, a file, and items.

use std::path::Path;

use anyhow::{Context as _, Result, anyhow, ensure};
use drover_client::Client;
use drover_command::{Context, key_and_value, read_spec, read_text};
use drover_hcl::{Body, Diagnostic};
use drover_model::job::Texts;

/// A variable that is to be written.
#[derive(Default)]
pub struct VariableInput {
    /// Empty unless the file names one.
    namespace: String,
    pub path: String,
    /// From a file that `var get` wrote, and otherwise 0.
    pub(super) modify_index: u64,
    pub items: Texts,
}

impl VariableInput {
    /// Reads a command's arguments. No message quotes a word after the path, since a mistyped item may be a secret.
    pub fn read(cx: &Context, words: &[String]) -> Result<Self> {
        let readers =
            words.iter().filter(|word| *word == "-" || word.split_once('=').is_some_and(|(_, value)| value == "-"));
        ensure!(readers.count() <= 1, "standard input can be read only once");
        let mut words = words.iter().peekable();
        let path = words.next_if(|word| file_named(word).is_none() && !word.contains('='));
        let file = words.next_if(|word| file_named(word).is_some()).and_then(|word| file_named(word));
        let mut variable = file.map(|file| read_spec(cx, file, from_body)).transpose()?.unwrap_or_default();
        if let Some(path) = path.filter(|path| **path != variable.path) {
            variable.path = path.clone();
            variable.modify_index = 0;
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
                    anyhow!("item {key:?} names no readable file of UTF-8 text ({cause}): write \\@ for a plain @")
                })?,
                None => value.strip_prefix("\\@").map_or(value.clone(), |rest| format!("@{rest}")),
            };
            variable.items.insert(key, value);
        }
        Ok(variable)
    }

    /// A client in the variable's namespace.
    pub fn client(&self, cx: &Context) -> Result<Client> {
        let client = cx.client()?;
        Ok(if self.namespace.is_empty() { client } else { client.in_namespace(&self.namespace) })
    }
}

fn file_named(word: &str) -> Option<&Path> {
    word.strip_prefix('@').or((word == "-").then_some(word)).map(Path::new)
}

fn from_body(body: &Body) -> Result<VariableInput, Diagnostic> {
    let unknown = |name: &drover_hcl::Name| {
        let error = Diagnostic::error(name.span, "a variable has only `path`, `namespace` and `items`");
        error.suggest(&name.text, ["path", "namespace", "items"])
    };
    let mut variable = VariableInput::default();
    let mut blocks = body.blocks.clone();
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
