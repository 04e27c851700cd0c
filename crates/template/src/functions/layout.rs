//! Writes YAML and TOML, laid out as Go's libraries do.

use serde_json::{Map, Value as Json};
use yaml_rust2::Yaml;

use super::printf::quote;

pub(super) fn yaml(json: &Json) -> String {
    yaml_lines(json).join("\n")
}

fn yaml_lines(json: &Json) -> Vec<String> {
    match json {
        Json::Array(items) if !items.is_empty() => {
            let marks = || ["- "].into_iter().chain(std::iter::repeat("  "));
            items
                .iter()
                .flat_map(|item| marks().zip(yaml_lines(item)).map(|(mark, line)| mark.to_owned() + &line))
                .collect()
        }
        Json::Object(entries) if !entries.is_empty() => {
            entries.iter().flat_map(|(key, value)| yaml_entry(key, value)).collect()
        }
        Json::String(text) => vec![yaml_text(text)],
        other => vec![other.to_string()],
    }
}

fn yaml_entry(key: &str, value: &Json) -> Vec<String> {
    let key = yaml_text(key);
    let lines = yaml_lines(value);
    let indent = match value {
        Json::Array(items) if !items.is_empty() => "",
        Json::Object(entries) if !entries.is_empty() => "  ",
        _ => return vec![format!("{key}: {}", lines.concat())],
    };
    [format!("{key}:")].into_iter().chain(lines.iter().map(|line| format!("{indent}{line}"))).collect()
}

/// A string, quoted unless readers of both YAML 1.1 and 1.2 would read it bare as this very string.
fn yaml_text(text: &str) -> String {
    const WORDS: [&str; 11] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null", "<<", "="];

    let is_numeric =
        text.matches('.').count() < 2 && text.chars().all(|c| c.is_ascii_digit() || "+-_:. TZ".contains(c));
    let is_plain = matches!(Yaml::from_str(text), Yaml::String(_))
        && !is_numeric
        && !WORDS.contains(&&*text.to_lowercase())
        && text.starts_with(|c: char| c.is_alphanumeric() || "/_.$(".contains(c))
        && !text.ends_with([' ', ':'])
        && ![": ", " #", "\u{2028}", "\u{2029}"].iter().any(|part| text.contains(part))
        && !text.contains(char::is_control);
    if is_plain { text.into() } else { quote(text) }
}

pub(super) fn toml(table: &Map<String, Json>) -> String {
    let mut text = String::new();
    toml_table(table, &[], &mut text);
    text.trim().into()
}

fn toml_table(table: &Map<String, Json>, path: &[String], text: &mut String) {
    let indent = "  ".repeat(path.len());
    for (key, value) in table.iter().filter(|(_, value)| !value.is_object() && !value.is_null()) {
        *text += &format!("{indent}{} = {}\n", toml_key(key), toml_value(value));
    }
    for (key, inner) in table.iter().filter_map(|(key, value)| Some((key, value.as_object()?))) {
        let gap = if path.is_empty() { "\n" } else { "" };
        let path = [path, &[toml_key(key)]].concat();
        *text += &format!("{gap}{indent}[{}]\n", path.join("."));
        toml_table(inner, &path, text);
    }
}

fn toml_key(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { key.into() } else { toml_value(&key.into()) }
}

fn toml_value(json: &Json) -> String {
    match json {
        Json::Array(items) => format!("[{}]", items.iter().map(toml_value).collect::<Vec<_>>().join(", ")),
        Json::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{} = {}", toml_key(key), toml_value(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string().replace('\x7f', "\\u007f"),
    }
}
