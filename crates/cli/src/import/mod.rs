//! `drover import`: what a running Nomad holds, copied here with every job stopped.
//!
//! `source` reads, `convert` turns each record into drover's form or refuses it, and `target` compares and stores.

mod convert;
mod source;
mod target;

use std::fmt::{self, Display};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::output::{BAD, DIM, Format, GOOD, PLAIN, WARY};
use super::{Context, DONE, Outcome};
use source::Source;
use target::Target;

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
enum Verdict {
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
    verdict: Verdict,
    /// They never quote a variable's items.
    notes: Vec<String>,
}

impl Import {
    pub fn run(self, cx: &Context) -> Outcome {
        let source = Source::new(&self.from, self.from_token.clone())?;
        let target = match Target::new(cx.client()?, self.apply, self.overwrite) {
            Ok(target) => Some(target),
            Err(error) if self.apply => return Err(error),
            Err(error) => {
                cx.err.warning(format_args!("nothing is compared with a drover cluster: {error:#}")).map(|()| None)?
            }
        };
        // All is read before anything is written, so a source that fails half way leaves nothing half done.
        let records = source.records(cx.connection.namespace.as_deref())?;
        if source.shows_only_part()? {
            cx.err.warning("Nomad's token is not a management token, so what it may not read is left out")?;
        }
        let (mut entries, mut lacking) = (Vec::new(), Vec::new());
        for (key, record) in records {
            let entry = settle(key, &record, &lacking, target.as_ref())?;
            let is_here = || target.as_ref().is_some_and(|target| target.has(&entry.key));
            if entry.verdict == Verdict::Refused && entry.key.namespace.is_none() && !is_here() {
                lacking.push(entry.key.clone());
            }
            if !self.format.is_set() {
                self.print(cx, &entry)?;
            }
            entries.push(entry);
        }
        match self.format.is_set() {
            true => self.format.print(cx, &serde_json::to_value(&entries)?)?,
            false => self.sum_up(cx, &entries)?,
        }
        let is_left_out = |entry: &Entry| matches!(entry.verdict, Verdict::Differs | Verdict::Refused);
        if entries.iter().any(is_left_out) { Ok(INCOMPLETE.into()) } else { DONE }
    }

    fn word(&self, verdict: Verdict) -> &'static str {
        match (verdict, self.apply) {
            (Verdict::New, false) => "to copy",
            (Verdict::New, true) => "copied",
            (Verdict::Replaced, false) => "to replace",
            (Verdict::Replaced, true) => "replaced",
            (Verdict::Same, _) => "the same",
            (Verdict::Differs, _) => "different",
            (Verdict::Refused, _) => "refused",
        }
    }

    fn print(&self, cx: &Context, entry: &Entry) -> Result<()> {
        let style = match entry.verdict {
            Verdict::New | Verdict::Replaced => GOOD,
            Verdict::Same => DIM,
            Verdict::Differs => WARY,
            Verdict::Refused => BAD,
        };
        cx.out.labelled(style, &format!("{:10}", self.word(entry.verdict)), &entry.key)?;
        entry
            .notes
            .iter()
            .flat_map(|note| note.lines())
            .try_for_each(|line| cx.out.labelled(PLAIN, "            ", line))
    }

    fn sum_up(&self, cx: &Context, entries: &[Entry]) -> Result<()> {
        let counts = [Verdict::New, Verdict::Replaced, Verdict::Same, Verdict::Differs, Verdict::Refused]
            .map(|verdict| (entries.iter().filter(|entry| entry.verdict == verdict).count(), self.word(verdict)));
        let counts: Vec<_> = counts.iter().filter(|(n, _)| *n > 0).map(|(n, word)| format!("{n} {word}")).collect();
        if counts.is_empty() {
            return cx.out.line("There is nothing to copy.");
        }
        cx.out.heading(format_args!("{}.", counts.join(", ")))?;
        cx.out.line(match self.apply {
            true => "Copied jobs are stopped. To move one, stop it in Nomad, then run `drover job start JOB`.",
            false => "Nothing was changed. With -apply these are copied, and the jobs are left stopped.",
        })?;
        cx.out.line("Tokens, volumes, nodes and the scheduler's settings are not copied.")
    }
}

/// `lacking` are the records so far that were refused, and that the target does not have either.
fn settle(key: Key, record: &Value, lacking: &[Key], target: Option<&Target>) -> Result<Entry> {
    let unmet = lacking.iter().filter(|other| convert::needs(&key, record, other));
    let mut notes: Vec<_> = unmet.map(|other| format!("it needs {other}, which is refused")).collect();
    let is_stranded = !notes.is_empty();
    let verdict = match (convert::convert(&key, record, &mut notes), target) {
        (None, _) => Verdict::Refused,
        _ if is_stranded => Verdict::Refused,
        (Some(_), None) => Verdict::New,
        (Some(wanted), Some(target)) => target.settle(&key, wanted, &mut notes)?,
    };
    Ok(Entry { key, verdict, notes })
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
        let namespace = self.namespace.iter().filter(|&namespace| namespace != drover_model::DEFAULT_NAMESPACE);
        namespace.into_iter().try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_a_refused_namespace_is_refused_with_it() {
        let lacking = [Key { kind: Kind::Namespace, namespace: None, name: "shop".into() }];
        let settled = |namespace: &str| {
            let key = Key { kind: Kind::Variable, namespace: Some(namespace.into()), name: "a".into() };
            let entry = settle(key, &serde_json::json!({"Items": {"a": "b"}}), &lacking, None).unwrap();
            (entry.verdict, entry.notes.concat())
        };
        assert_eq!(settled("shop"), (Verdict::Refused, "it needs namespace shop, which is refused".into()));
        assert_eq!(settled("bank"), (Verdict::New, String::new()));
    }
}
