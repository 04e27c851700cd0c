//! Fills in the `${...}` of a container's `config`, and keeps what was filled in out of messages.

use drover_model::job::interpolate::{self, Scope};
use drover_model::job::{DockerConfig, Settings};
use serde_json::Value;

/// The keys whose values a shell, or some other program that knows `${...}`, may go on to read.
const READ_FURTHER: [&str; 4] = ["args", "entrypoint", "labels", "logging"];
/// A shorter text is no secret, and would be found inside other words.
const SECRET_BYTES_MIN: usize = 4;

/// Each text that filling in has changed, and how the job writes it.
#[derive(Clone, Default)]
pub(super) struct Wording(Vec<(String, String)>);

impl Wording {
    /// Docker quotes what it was given, and that may hold a secret.
    pub(super) fn as_written(&self, message: &str) -> String {
        self.0.iter().fold(message.to_owned(), |message, (filled, written)| message.replace(filled, written))
    }
}

pub(super) fn config(written: &Settings, scope: &mut Scope<'_>) -> Result<(DockerConfig, Wording), String> {
    let (mut config, mut wording) = (Settings::new(), Wording::default());
    for (key, value) in written {
        let mut fill = |text: &str| {
            let filled = if READ_FURTHER.contains(&key.as_str()) { scope.fill(text) } else { scope.fill_strict(text) }?;
            if filled != text && filled.len() >= SECRET_BYTES_MIN {
                wording.0.push((filled.clone(), text.to_owned()));
            }
            Ok(filled)
        };
        config.insert(key.clone(), texts(value, &mut fill).map_err(|error| format!("{key}: {error}"))?);
    }
    match DockerConfig::read(&config) {
        Ok(config) => Ok((config, wording)),
        Err(problems) => Err(problems.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")),
    }
}

type Filled<T> = Result<T, interpolate::Error>;

fn texts(value: &Value, fill: &mut impl FnMut(&str) -> Filled<String>) -> Filled<Value> {
    match value {
        Value::String(text) => fill(text).map(Value::from),
        Value::Array(items) => items.iter().map(|item| texts(item, fill)).collect(),
        Value::Object(entries) => entries.iter().map(|(key, entry)| Ok((fill(key)?, texts(entry, fill)?))).collect(),
        other => Ok(other.clone()),
    }
}
