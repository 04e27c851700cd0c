//! A task's `config` block, with its `${...}` filled in.

use std::collections::BTreeMap;
use std::ffi::OsString;

use drover_model::job::Settings;
use drover_model::job::interpolate::{Error, Filled};
use serde_json::Value;

use crate::ConfigError;

/// A task's `config` as it is written, and the filled-in form of each text in it.
///
/// Only the driver knows which fields a shell goes on to read, so the node fills in every text and keeps each failure
/// until the driver asks for that text. A driver decodes [`Self::written`], and passes each field that it uses to
/// [`Self::fill`] or [`Self::fill_strict`].
#[derive(Clone, Default)]
pub struct DriverConfig {
    written: Settings,
    filled: BTreeMap<String, Result<Filled, Error>>,
}

impl DriverConfig {
    /// Calls `fill` for each text that holds a `${`, keys of nested blocks included. The node passes `Scope::fill`.
    pub fn new(written: Settings, mut fill: impl FnMut(&str) -> Result<Filled, Error>) -> Self {
        let mut texts = Vec::new();
        for value in written.values() {
            collect_texts(value, &mut texts);
        }
        // A repeated text is filled each time, so that each copy counts towards the limit on what filling may add.
        let filled = texts.into_iter().filter(|text| text.contains("${")).map(|text| (text.to_owned(), fill(text)));
        Self { filled: filled.collect(), written }
    }

    /// A `config` in which nothing is filled in.
    pub fn literal(written: Settings) -> Self {
        Self { written, filled: BTreeMap::new() }
    }

    /// The block as the job writes it.
    pub fn written(&self) -> &Settings {
        &self.written
    }

    /// Fills in a text of `field` that a shell may go on to read, such as an argument. Unset names stay as they are.
    pub fn fill(&self, field: &str, text: &str) -> Result<Filled, ConfigError> {
        self.lookup(text).map_err(|cause| ConfigError::Unfilled { field: field.to_owned(), cause })
    }

    /// Fills in a text of `field` that no shell reads, such as a path. An unset name is an error.
    pub fn fill_strict(&self, field: &str, text: &str) -> Result<Filled, ConfigError> {
        let filled = self.lookup(text).and_then(Filled::strict);
        filled.map_err(|cause| ConfigError::Unfilled { field: field.to_owned(), cause })
    }

    /// Fills in each of a program's arguments, as [`Self::fill`] does.
    pub fn fill_args(&self, field: &str, args: &[String]) -> Result<Vec<OsString>, ConfigError> {
        args.iter().map(|arg| Ok(self.fill(field, arg)?.into_exposed().into())).collect()
    }

    fn lookup(&self, text: &str) -> Result<Filled, Error> {
        self.filled.get(text).cloned().unwrap_or_else(|| Ok(Filled::literal(text)))
    }
}

fn collect_texts<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => {
            for item in items {
                collect_texts(item, texts);
            }
        }
        Value::Object(entries) => {
            for (key, entry) in entries {
                texts.push(key);
                collect_texts(entry, texts);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use drover_model::Facts;
    use drover_model::job::Texts;
    use drover_model::job::interpolate::{Inputs, Scope};
    use drover_model::node::NodeInfo;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_unset_name_fails_only_a_strict_field_and_a_value_prints_as_written() {
        let node = Facts::new(std::sync::Arc::new(NodeInfo::default()));
        let none = Texts::new();
        let env = Texts::from([("TOKEN".into(), "hunter2".into())]);
        let mut scope =
            Scope::resolve(Inputs { node: &node, inherited: &none, given: &none, meta: &none, env: &env }).unwrap();
        let written = Settings::from([("args".into(), json!(["${TOKEN}", { "${UNSET}": "${meta.missing}" }]))]);
        let config = DriverConfig::new(written, |text| scope.fill(text));

        let token = config.fill_strict("args", "${TOKEN}").unwrap();
        assert_eq!((token.expose(), &*token.to_string()), ("hunter2", "${TOKEN}"));
        assert_eq!(config.fill("args", "${UNSET}").unwrap().expose(), "${UNSET}");
        let unset = config.fill_strict("args", "${UNSET}").unwrap_err().to_string();
        assert!(unset.starts_with("args: ${UNSET} is not set"), "{unset}");
        assert!(config.fill("args", "${meta.missing}").is_err());
    }
}
