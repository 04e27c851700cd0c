//! Fills in the `${...}` of a container's `config`.

use drover_driver::{ConfigError, DriverConfig, Redactor};
use drover_model::job::Settings;
use serde_json::Value;

/// The keys whose values a shell, or some other program that knows `${...}`, may go on to read.
const LENIENT_KEYS: [&str; 4] = ["args", "entrypoint", "labels", "logging"];

/// Each text that is filled in is added to the `redactor`, because Docker quotes what it is given.
pub(super) fn fill(config: &DriverConfig, redactor: &mut Redactor) -> Result<Settings, ConfigError> {
    fill_keys(config, redactor, |_| true)
}

/// Leaves out the keys that are not wanted.
pub(super) fn fill_keys(
    config: &DriverConfig,
    redactor: &mut Redactor,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Settings, ConfigError> {
    let mut settings = Settings::new();
    for (key, value) in config.written().iter().filter(|(key, _)| is_wanted(key)) {
        let is_lenient = LENIENT_KEYS.contains(&key.as_str());
        let mut fill_text = |text: &str| {
            let filled = if is_lenient { config.fill(key, text) } else { config.fill_strict(key, text) }?;
            redactor.add_filled(&filled);
            Ok(filled.into_exposed())
        };
        settings.insert(key.clone(), map_texts(value, &mut fill_text)?);
    }
    Ok(settings)
}

fn map_texts(value: &Value, map: &mut impl FnMut(&str) -> Result<String, ConfigError>) -> Result<Value, ConfigError> {
    match value {
        Value::String(text) => map(text).map(Value::from),
        Value::Array(items) => items.iter().map(|item| map_texts(item, map)).collect(),
        Value::Object(entries) => entries.iter().map(|(key, entry)| Ok((map(key)?, map_texts(entry, map)?))).collect(),
        other => Ok(other.clone()),
    }
}
