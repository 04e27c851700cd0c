//! The drover cluster that records are compared with, and copied to.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result};
use drover_client::{Client, Optional, StatusCode};
use drover_command::api_error;
use drover_model::{DEFAULT_NAMESPACE, Index, Job};
use drover_wire::acl::Role;
use drover_wire::eval::AllocMetrics;
use drover_wire::submit::{JobSubmission, PlanRequest, RegisterRequest};
use drover_wire::variable::Variable;
use serde_json::Value;

use crate::convert::{Converted, comparable};
use crate::source::json;
use crate::{Disposition, Key, Kind};

pub(crate) struct Target {
    client: Client,
    apply: bool,
    overwrite: bool,
}

impl Target {
    /// Makes sure that the agent is drover's: its address falls back to `NOMAD_ADDR`, which may well be the source.
    pub(crate) fn new(client: Client, apply: bool, overwrite: bool) -> Result<Self> {
        let authority = client.agent().certificate_authority().optional()?;
        authority.with_context(|| format!("{} is not a drover agent: set DROVER_ADDR to one", client.address()))?;
        Ok(Self { client, apply, overwrite })
    }

    /// Whether the cluster has this record, which is in no namespace.
    pub(crate) fn has(&self, key: &Key) -> bool {
        read(&self.client, key).is_ok()
    }

    /// Compares, and stores if that is asked for. A refusal by the cluster is a result, and any other failure an error.
    pub(crate) fn import_record(&self, key: &Key, wanted: Converted, notes: &mut Vec<String>) -> Result<Disposition> {
        let client = self.client.in_namespace(key.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE));
        let disposition = match wanted {
            Converted::Record(record) => self.record(&client, key, record, notes),
            Converted::Job { job, submission } => self.job(&client, &job, *submission, notes),
        };
        disposition.or_else(|error| match api_error(&error).and_then(drover_client::Error::status) {
            Some(status) if status.is_client_error() && status != StatusCode::FORBIDDEN => {
                notes.push(error.to_string());
                Ok(Disposition::Refused)
            }
            _ => Err(error.context(format!("the import stopped at {key}, and can be run again"))),
        })
    }

    fn record(&self, client: &Client, key: &Key, wanted: Value, notes: &mut Vec<String>) -> Result<Disposition> {
        let stored = read(client, key).optional()?;
        let disposition = match stored.as_ref().map(|stored| comparable(key.kind, stored)) {
            None => Disposition::New,
            Some(here) if here == wanted => Disposition::Same,
            Some(here) if is_built_in(key, &here) && is_built_in(key, &wanted) => Disposition::Same,
            Some(here) if self.overwrite || is_built_in(key, &here) => Disposition::Replaced,
            Some(here) => {
                notes.push(format!("the one here differs in {}; -overwrite replaces it", differing(&here, &wanted)));
                Disposition::Differs
            }
        };
        if self.apply && matches!(disposition, Disposition::New | Disposition::Replaced) {
            store(client, key, wanted, stored)?;
        }
        Ok(disposition)
    }

    fn job(
        &self,
        client: &Client,
        job: &Job,
        submission: JobSubmission,
        notes: &mut Vec<String>,
    ) -> Result<Disposition> {
        let versions = client.job(&job.id).versions().find()?.map(|history| history.versions).unwrap_or_default();
        let disposition = match versions.first() {
            None => Disposition::New,
            Some(stored) if (Job { region: None, ..Job::clone(&stored.spec) }) == *job => return Ok(Disposition::Same),
            Some(stored) if !stored.state.stop => {
                notes.push("the one here differs, and is not stopped".into());
                return Ok(Disposition::Differs);
            }
            // A job that was never started is only an earlier import.
            Some(_) if self.overwrite || versions.iter().all(|version| version.state.stop) => Disposition::Replaced,
            Some(_) => {
                notes.push("the one here differs; -overwrite replaces it".into());
                return Ok(Disposition::Differs);
            }
        };
        // Until the job's namespace and pool have been copied, there is nothing to plan it against.
        let plan =
            client.job(&job.id).plan(&PlanRequest { job: job.into(), ..PlanRequest::default() }).send().optional()?;
        for (group, metrics) in plan.map(|plan| plan.failures.failed_tg_allocs).unwrap_or_default() {
            notes.push(unplaced(&group, metrics));
        }
        if self.apply {
            let request = RegisterRequest {
                job: job.into(),
                submission: Some(submission),
                stopped: true,
                enforce_index: true,
                job_modify_index: versions.first().map_or(Index(0), |stored| stored.state.job_modify_index.0),
                ..RegisterRequest::default()
            };
            client.jobs().register(&request).send()?;
        }
        Ok(disposition)
    }
}

fn read(client: &Client, key: &Key) -> drover_client::Result<Value> {
    match key.kind {
        Kind::Namespace => json(client.namespaces().get(&key.name)),
        Kind::NodePool => json(client.node_pools().get(&key.name)),
        Kind::Policy => json(client.policies().get(&key.name)),
        Kind::Role => json(client.roles().named(&key.name)),
        Kind::Variable => json(client.variable(&key.name).get()),
        Kind::Job => json(client.job(&key.name).get()),
    }
}

/// Writes `wanted` in place of `stored`.
fn store(client: &Client, key: &Key, wanted: Value, stored: Option<Value>) -> Result<()> {
    use serde_json::from_value;
    match key.kind {
        Kind::Namespace => {
            client.namespaces().put(&from_value(wanted)?).send()?;
        }
        Kind::NodePool => {
            client.node_pools().put(&from_value(wanted)?).send()?;
        }
        Kind::Policy => {
            client.policies().put(&key.name, &from_value(wanted)?).send()?;
        }
        Kind::Role => {
            let request = from_value(wanted)?;
            match stored.map(from_value::<Role>).transpose()? {
                Some(role) => client.roles().update(role.id, &request).send()?,
                None => client.roles().create(&request).send()?,
            };
        }
        Kind::Variable => {
            let index = stored.map(from_value::<Variable>).transpose()?.map_or(0, |variable| variable.modify_index.0);
            client.variable(&key.name).put(&from_value(wanted)?, Some(index)).send()?;
        }
        Kind::Job => unreachable!("a job is converted to `Converted::Job`"),
    }
    Ok(())
}

/// Whether the record is the namespace that every cluster starts with, still as it started.
fn is_built_in(key: &Key, record: &Value) -> bool {
    let says_nothing = record["Meta"].is_null() && record["Capabilities"].is_null();
    key.kind == Kind::Namespace && key.name == DEFAULT_NAMESPACE && says_nothing
}

/// The names of the fields that differ, and never their values.
fn differing(one: &Value, other: &Value) -> String {
    let names = [one, other].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
    let names: BTreeSet<_> = names.filter(|&name| one[name] != other[name]).map(|name| format!("`{name}`")).collect();
    Vec::from_iter(names).join(" and ")
}

fn unplaced(group: &str, AllocMetrics { constraint_filtered, dimension_exhausted, .. }: AllocMetrics) -> String {
    let causes: Vec<_> = constraint_filtered.into_keys().chain(dimension_exhausted.into_keys()).collect();
    let causes = if causes.is_empty() { "there are none".into() } else { causes.join("; ") };
    format!("on today's nodes, not all of group {group:?} would be placed: {causes}")
}
