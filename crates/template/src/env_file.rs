//! Parses the `NAME=value` lines that a template with `env = true` renders.

use drover_model::job::Texts;

/// A line that cannot be parsed. The message never quotes the line, which may hold a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line} of its text {reason}")]
pub struct BadEnvFile {
    pub line: usize,
    reason: &'static str,
}

/// The variables in a rendered template.
pub fn read_env_file(bytes: &[u8]) -> Result<Texts, BadEnvFile> {
    let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).split(|&byte| byte == b'\n');
    let read = |(line, bytes)| entry(bytes).map_err(|reason| BadEnvFile { line, reason }).transpose();
    (1..).zip(lines).filter_map(read).collect()
}

fn entry(line: &[u8]) -> Result<Option<(String, String)>, &'static str> {
    let line = str::from_utf8(line).map_err(|_| "is not UTF-8")?.trim_ascii();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let (name, written) = line.split_once('=').ok_or("has no `=`; a value of several lines needs `| toJSON`")?;
    let name = name.strip_prefix("export ").unwrap_or(name).trim_ascii();
    let in_name = |c: char| c.is_ascii_alphanumeric() || "_.-/".contains(c);
    if name.is_empty() || name.starts_with(|c: char| c.is_ascii_digit()) || !name.chars().all(in_name) {
        return Err("does not start with the name of a variable");
    }
    let value = match enclosed(written.trim_ascii_start()) {
        Some(quoted) if quoted.starts_with('\'') => quoted[1..quoted.len() - 1].to_owned(),
        Some(quoted) => serde_json::from_str(&quoted.replace('\t', "\\t"))
            .map_err(|_| "has a value in double quotes that is not a JSON string; `| toJSON` writes any text as one")?,
        None => without_comment(written).trim_ascii().to_owned(),
    };
    if value.contains('\0') {
        Err("has a NUL character, which no variable can hold")
    } else {
        Ok(Some((name.into(), value)))
    }
}

/// The value with its quotes, if they are around the whole of it.
fn enclosed(written: &str) -> Option<&str> {
    let quote = written.chars().next().filter(|c| "\"'".contains(*c))?;
    let mut is_escaped = false;
    let closes = |&(_, c): &(usize, char)| {
        let closes = c == quote && !is_escaped;
        is_escaped = quote == '"' && c == '\\' && !is_escaped;
        closes
    };
    let (end, _) = written.char_indices().skip(1).find(closes)?;
    let (quoted, rest) = written.split_at(end + 1);
    without_comment(rest).trim_ascii().is_empty().then_some(quoted)
}

fn without_comment(text: &str) -> &str {
    &text[..[" #", "\t#"].into_iter().filter_map(|start| text.find(start)).min().unwrap_or(text.len())]
}
