//! Fills in the `${...}` of a container's `config`, and keeps what was filled in out of messages.

use drover_model::job::interpolate::{self, Scope};
use drover_model::job::{DockerConfig, Settings};
use serde_json::Value;

use crate::driver::raw_exec::listed;
use crate::redact::Redactor;

/// The keys whose values a shell, or some other program that knows `${...}`, may go on to read.
const READ_FURTHER: [&str; 4] = ["args", "entrypoint", "labels", "logging"];

/// Docker quotes what it is given, so each text that is filled in goes to the `redactor`.
pub(super) fn config(
    written: &Settings,
    scope: &mut Scope<'_>,
    redactor: &mut Redactor,
) -> Result<DockerConfig, String> {
    let mut config = Settings::new();
    for (key, value) in written {
        let mut fill = |text: &str| {
            let filled = if READ_FURTHER.contains(&key.as_str()) { scope.fill(text) } else { scope.fill_strict(text) }?;
            redactor.add_filled(&filled);
            Ok(filled.into_exposed())
        };
        config.insert(key.clone(), texts(value, &mut fill).map_err(|error| format!("{key}: {error}"))?);
    }
    DockerConfig::read(&config).map_err(|problems| redactor.as_written(&listed(problems)))
}

type Interpolated<T> = Result<T, interpolate::Error>;

fn texts(value: &Value, fill: &mut impl FnMut(&str) -> Interpolated<String>) -> Interpolated<Value> {
    match value {
        Value::String(text) => fill(text).map(Value::from),
        Value::Array(items) => items.iter().map(|item| texts(item, fill)).collect(),
        Value::Object(entries) => entries.iter().map(|(key, entry)| Ok((fill(key)?, texts(entry, fill)?))).collect(),
        other => Ok(other.clone()),
    }
}
