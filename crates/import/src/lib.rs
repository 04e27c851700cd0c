//! `drover import`: what a running Nomad holds, copied here with every job stopped.
//!
//! `source` reads, `convert` turns each record into drover's form or refuses it, and `target` compares and stores.
//! Nomad's records stay JSON until they are stored: drover's types would drop the very fields that must be reported.

mod convert;
mod source;
mod target;

use std::fmt::{self, Display};

use anyhow::Result;
use clap::Args;
use drover_command::{Context, DONE, Format, Outcome, Run, with_advice};
use drover_model::DEFAULT_NAMESPACE;
use drover_terminal::{BAD, DIM, GOOD, PLAIN, WARN};
use serde::Serialize;
use serde_json::Value;

use self::source::Source;
use self::target::Target;

/// The exit code when something is refused, or differs and is left as it is.
const INCOMPLETE: u8 = 2;

#[derive(Args)]
pub struct Import {
    /// Nomad's API. For HTTPS, NOMAD_CACERT and its kin say whom to trust
    #[arg(long, value_name = "URL")]
    from: String,
    /// The secret of a management token there [env: NOMAD_TOKEN]
    #[arg(long, value_name = "TOKEN")]
    from_token: Option<String>,
    /// Copy, and not only report
    #[arg(long)]
    apply: bool,
    /// Replace what is here already and differs, except a job that is not stopped
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    format: Format,
}

/// In the order in which they are copied: each needs only those before it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Namespace,
    NodePool,
    Policy,
    Role,
    Variable,
    Job,
}

/// One of Nomad's records.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Key {
    kind: Kind,
    namespace: Option<String>,
    name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Disposition {
    New,
    Replaced,
    Same,
    /// What is here is left as it is.
    Differs,
    Refused,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(flatten)]
    key: Key,
    #[serde(rename = "Verdict")]
    disposition: Disposition,
    /// Notes never quote a variable's items.
    notes: Vec<String>,
}

impl Run for Import {
    fn run(self, cx: &Context) -> Outcome {
        let source = Source::new(&self.from, self.from_token.clone())?;
        let target = match Target::new(cx.client()?, self.apply, self.overwrite) {
            Ok(target) => Some(target),
            Err(error) if self.apply => return Err(error),
            Err(error) => {
                cx.err.warning(format_args!("nothing is compared with a drover cluster: {}", with_advice(&error)))?;
                None
            }
        };
        // All is read before anything is written, so a source that fails half way leaves nothing half done.
        let records = source.records(cx.connection.namespace.as_deref())?;
        if source.shows_only_part()? {
            cx.err.warning("Nomad's token is not a management token, so what it may not read is left out")?;
        }
        let mut entries = Vec::new();
        let mut missing = Vec::new();
        for (key, record) in records {
            let entry = import_record(key, &record, &missing, target.as_ref())?;
            let is_here = || target.as_ref().is_some_and(|target| target.has(&entry.key));
            if entry.disposition == Disposition::Refused && entry.key.namespace.is_none() && !is_here() {
                missing.push(entry.key.clone());
            }
            if !self.format.is_set() {
                self.print(cx, &entry)?;
            }
            entries.push(entry);
        }
        if self.format.is_set() {
            self.format.print(cx, &entries)?;
        } else {
            self.print_summary(cx, &entries)?;
        }
        let is_left_out = |entry: &Entry| matches!(entry.disposition, Disposition::Differs | Disposition::Refused);
        if entries.iter().any(is_left_out) { Ok(INCOMPLETE.into()) } else { DONE }
    }
}

impl Import {
    fn label(&self, disposition: Disposition) -> &'static str {
        match (disposition, self.apply) {
            (Disposition::New, false) => "to copy",
            (Disposition::New, true) => "copied",
            (Disposition::Replaced, false) => "to replace",
            (Disposition::Replaced, true) => "replaced",
            (Disposition::Same, _) => "the same",
            (Disposition::Differs, _) => "different",
            (Disposition::Refused, _) => "refused",
        }
    }

    fn print(&self, cx: &Context, entry: &Entry) -> Result<()> {
        let style = match entry.disposition {
            Disposition::New | Disposition::Replaced => GOOD,
            Disposition::Same => DIM,
            Disposition::Differs => WARN,
            Disposition::Refused => BAD,
        };
        cx.out.labelled(style, &format!("{:10}", self.label(entry.disposition)), &entry.key)?;
        for line in entry.notes.iter().flat_map(|note| note.lines()) {
            cx.out.labelled(PLAIN, "            ", line)?;
        }
        Ok(())
    }

    fn print_summary(&self, cx: &Context, entries: &[Entry]) -> Result<()> {
        let counts =
            [Disposition::New, Disposition::Replaced, Disposition::Same, Disposition::Differs, Disposition::Refused]
                .map(|disposition| {
                    (entries.iter().filter(|entry| entry.disposition == disposition).count(), self.label(disposition))
                });
        let counts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!("{count} {label}")).collect();
        if counts.is_empty() {
            return cx.out.line("There is nothing to copy.");
        }
        cx.out.heading(format_args!("{}.", counts.join(", ")))?;
        cx.out.line(if self.apply {
            "Copied jobs are stopped. To move one, stop it in Nomad, then run `drover job start JOB`."
        } else {
            "Nothing was changed. With -apply these are copied, and the jobs are left stopped."
        })?;
        cx.out.line("Tokens, volumes, nodes and the scheduler's settings are not copied.")
    }
}

/// `missing` are the records so far that were refused, and that the target does not have either.
fn import_record(key: Key, record: &Value, missing: &[Key], target: Option<&Target>) -> Result<Entry> {
    let unmet = missing.iter().filter(|other| convert::needs(&key, record, other));
    let mut notes: Vec<_> = unmet.map(|other| format!("it needs {other}, which is refused")).collect();
    let has_missing_dependency = !notes.is_empty();
    let disposition = match (convert::convert(&key, record, &mut notes), target) {
        (None, _) => Disposition::Refused,
        _ if has_missing_dependency => Disposition::Refused,
        (Some(_), None) => Disposition::New,
        (Some(wanted), Some(target)) => target.import_record(&key, wanted, &mut notes)?,
    };
    Ok(Entry { key, disposition, notes })
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Namespace => "namespace",
            Kind::NodePool => "node pool",
            Kind::Policy => "policy",
            Kind::Role => "role",
            Kind::Variable => "variable",
            Kind::Job => "job",
        };
        write!(f, "{kind} {}", self.name)?;
        match self.namespace.as_deref() {
            None | Some(DEFAULT_NAMESPACE) => Ok(()),
            Some(namespace) => write!(f, " in {namespace}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_a_refused_namespace_is_refused_with_it() {
        let missing = [Key { kind: Kind::Namespace, namespace: None, name: "shop".into() }];
        let imported = |namespace: &str| {
            let key = Key { kind: Kind::Variable, namespace: Some(namespace.into()), name: "a".into() };
            let entry = import_record(key, &serde_json::json!({"Items": {"a": "b"}}), &missing, None).unwrap();
            (entry.disposition, entry.notes.concat())
        };
        assert_eq!(imported("shop"), (Disposition::Refused, "it needs namespace shop, which is refused".into()));
        assert_eq!(imported("bank"), (Disposition::New, String::new()));
    }
}
