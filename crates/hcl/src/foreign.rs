//! Files in other languages, which people give by mistake.

use crate::Diagnostic;

/// A format that people often pass in place of a job file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ForeignFormat {
    #[error("a Docker Compose file")]
    Compose,
    #[error("a Kubernetes manifest")]
    Kubernetes,
    #[error("YAML")]
    Yaml,
    #[error("a systemd unit")]
    Unit,
}

impl ForeignFormat {
    /// Guesses the format of a text that failed to parse. The first line decides, since a heredoc may hold anything.
    pub fn of_text(text: &str) -> Option<Self> {
        let lines = || text.trim_start_matches('\u{feff}').lines().map(str::trim_end);
        let first = lines().find(|line| !line.is_empty() && !line.trim_start().starts_with(['#', ';']))?;
        if ["[Unit]", "[Service]", "[Timer]", "[Socket]", "[Mount]", "[Install]", "[X-Fleet]"].contains(&first) {
            return Some(Self::Unit);
        }
        let is_yaml = first.starts_with("---") || yaml_key(first).is_some();
        let named = Self::of_keys(|key| lines().any(|line| yaml_key(line) == Some(key)));
        // A Helm chart's manifest may start with an action.
        named.filter(|_| is_yaml || first.starts_with("{{")).or(is_yaml.then_some(Self::Yaml))
    }

    /// Guesses the format of a document by its top-level keys.
    pub fn of_keys(has: impl Fn(&str) -> bool) -> Option<Self> {
        if has("apiVersion") && has("kind") { Some(Self::Kubernetes) } else { has("services").then_some(Self::Compose) }
    }

    /// The error for passing `file` in this format, with advice on what to do instead.
    pub fn error(self, file: &str) -> Diagnostic {
        let diagnostic = Diagnostic::general(format!("{file} looks like {self}, which this command does not read"));
        diagnostic.help(match self {
            Self::Compose => {
                "write each service as a job's task with the `docker` driver; `drover job init` starts one"
            }
            Self::Kubernetes => {
                "write each pod as a job's group, with a task for each container; `drover job init` starts one"
            }
            Self::Yaml => "write it in HCL, as `name = \"value\"`, or in JSON",
            Self::Unit => "run it with `drover fleet start`, under a name such as web.service",
        })
    }
}

/// The key of a line such as `services:` or `kind: Pod`, if it is not indented.
fn yaml_key(line: &str) -> Option<&str> {
    let (key, value) = line.split_once(':')?;
    let is_word = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let ends_at_colon = value.is_empty() || value.starts_with(' ');
    (is_word && ends_at_colon).then_some(key)
}
