//! The drover cluster that records are compared with, and copied to.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result};
use drover_model::{DEFAULT_NAMESPACE, Job};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::convert::{Wanted, essence};
use super::{Key, Kind, Verdict};
use crate::client::{Client, Refusal, path, unless_missing};
use crate::records::records;

pub(crate) struct Target {
    client: Client,
    apply: bool,
    overwrite: bool,
}

records! {
    struct Plan {
        #[serde(rename = "FailedTGAllocs")]
        failed: BTreeMap<String, Hurdles>,
    }

    struct Hurdles {
        constraint_filtered: BTreeMap<String, u32>,
        dimension_exhausted: BTreeMap<String, u32>,
    }
}

impl Target {
    /// Makes sure that it is drover. Its address falls back to `NOMAD_ADDR`, which may well be the source.
    pub(crate) fn new(client: Client, apply: bool, overwrite: bool) -> Result<Self> {
        let authority = unless_missing(client.get("/v1/agent/ca").send())?;
        authority.with_context(|| format!("{} is not a drover agent: set DROVER_ADDR to one", client.url()))?;
        Ok(Self { client, apply, overwrite })
    }

    /// For a record that is in no namespace.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.client.get(path_of(key)).send().is_ok()
    }

    /// Compares, and stores if that is asked for. What the cluster refuses is a verdict, and any other failure an error.
    pub(crate) fn settle(&self, key: &Key, wanted: Wanted, notes: &mut Vec<String>) -> Result<Verdict> {
        let client = self.client.in_namespace(key.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE));
        let verdict = match wanted {
            Wanted::Record(record) => self.record(&client, key, record, notes),
            Wanted::Job { job, submission } => self.job(&client, &job, submission, notes),
        };
        verdict.or_else(|error| match error.downcast_ref::<Refusal>().map(|refusal| refusal.status) {
            Some(status) if status.is_client_error() && status != StatusCode::FORBIDDEN => {
                notes.push(error.to_string());
                Ok(Verdict::Refused)
            }
            _ => Err(error.context(format!("the import stopped at {key}, and can be run again"))),
        })
    }

    fn record(&self, client: &Client, key: &Key, wanted: Value, notes: &mut Vec<String>) -> Result<Verdict> {
        let path = path_of(key);
        let stored = unless_missing(client.get(&path).value())?;
        let verdict = match stored.as_ref().map(|stored| essence(key.kind, stored)) {
            None => Verdict::New,
            Some(here) if here == wanted => Verdict::Same,
            Some(here) if is_built_in(key, &here) && is_built_in(key, &wanted) => Verdict::Same,
            Some(here) if self.overwrite || is_built_in(key, &here) => Verdict::Replaced,
            Some(here) => {
                notes.push(format!("the one here differs in {}; -overwrite replaces it", differing(&here, &wanted)));
                Verdict::Differs
            }
        };
        if self.apply && matches!(verdict, Verdict::New | Verdict::Replaced) {
            let stored = stored.unwrap_or_default();
            match (key.kind, stored["ID"].as_str()) {
                (Kind::Role, Some(id)) => client.put(path!("/v1/acl/role/{}", id), wanted),
                (Kind::Role, None) => client.put("/v1/acl/role", wanted),
                (Kind::Variable, _) => {
                    client.put(path, wanted).query("cas", stored["ModifyIndex"].as_u64().unwrap_or(0))
                }
                _ => client.put(path, wanted),
            }
            .send()?;
        }
        Ok(verdict)
    }

    fn job(&self, client: &Client, job: &Job, submission: Value, notes: &mut Vec<String>) -> Result<Verdict> {
        let history = unless_missing(client.get(path!("/v1/job/{}/versions", job.id)).value())?.unwrap_or_default();
        let versions = history["Versions"].as_array().map_or(&[][..], Vec::as_slice);
        let is_same = |stored| drover_jobspec::from_json(stored).is_ok_and(|it| Job { region: None, ..it } == *job);
        let verdict = match versions.first() {
            None => Verdict::New,
            Some(stored) if is_same(stored) => return Ok(Verdict::Same),
            Some(stored) if stored["Stop"] != true => {
                notes.push("the one here differs, and is not stopped".into());
                return Ok(Verdict::Differs);
            }
            // One that was never started is only an earlier import.
            Some(_) if self.overwrite || versions.iter().all(|version| version["Stop"] == true) => Verdict::Replaced,
            Some(_) => {
                notes.push("the one here differs; -overwrite replaces it".into());
                return Ok(Verdict::Differs);
            }
        };
        // Until its namespace and pool have been copied, there is nothing to plan it against.
        let plan = client.put(path!("/v1/job/{}/plan", job.id), json!({ "Job": job })).find::<Plan>()?;
        notes.extend(plan.unwrap_or_default().failed.into_iter().map(|(group, hurdles)| unplaced(&group, hurdles)));
        if self.apply {
            let index = versions.first().map_or(json!(0), |stored| stored["JobModifyIndex"].clone());
            let request = json!({
                "Job": job, "Submission": submission, "Stopped": true, "EnforceIndex": true, "JobModifyIndex": index,
            });
            client.put("/v1/jobs", request).send()?;
        }
        Ok(verdict)
    }
}

fn path_of(key: &Key) -> String {
    match key.kind {
        Kind::Namespace => path!("/v1/namespace/{}", key.name),
        Kind::NodePool => path!("/v1/node/pool/{}", key.name),
        Kind::Policy => path!("/v1/acl/policy/{}", key.name),
        Kind::Role => path!("/v1/acl/role/name/{}", key.name),
        Kind::Variable => path!("/v1/var/{}", key.name),
        Kind::Job => path!("/v1/job/{}", key.name),
    }
}

/// Whether it is the namespace that every cluster starts with, still as it started.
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

fn unplaced(group: &str, Hurdles { constraint_filtered, dimension_exhausted }: Hurdles) -> String {
    let causes: Vec<_> = constraint_filtered.into_keys().chain(dimension_exhausted.into_keys()).collect();
    let causes = if causes.is_empty() { "there are none".into() } else { causes.join("; ") };
    format!("on today's nodes, not all of group {group:?} would be placed: {causes}")
}
