//! The Nomad that is read. Its client is private to this file, which only ever sends `GET`.

use anyhow::{Context as _, Result, ensure};
use drover_model::{ALL_POOL, DEFAULT_POOL};
use serde_json::Value;
use ureq::http::StatusCode;

use super::{Key, Kind};
use crate::client::{Client, Refusal, path, unless_missing};

pub(crate) struct Source(Client);

impl Source {
    pub(crate) fn new(address: &str, token: Option<String>) -> Result<Self> {
        Client::of_nomad(address, token).map(Self).context("cannot use -from")
    }

    /// Whether its token is one that Nomad may hide things from.
    pub(crate) fn shows_only_part(&self) -> Result<bool> {
        Ok(match self.0.get("/v1/acl/token/self").value() {
            Ok(token) => token["Type"] != "management" && token["AccessorID"] != "acls-disabled",
            Err(error) => error.downcast::<Refusal>()?.status == StatusCode::FORBIDDEN,
        })
    }

    /// Each record in full. With a namespace: that one, its variables and its jobs, and all that has no namespace.
    pub(crate) fn records(&self, only: Option<&str>) -> Result<Vec<(Key, Value)>> {
        let (mut records, namespace) = (Vec::new(), only.unwrap_or("*"));
        for kind in [Kind::Namespace, Kind::NodePool, Kind::Policy, Kind::Role, Kind::Variable, Kind::Job] {
            let listed = self.list(kind, namespace).map_err(advised)?;
            let is_unknown = kind == Kind::Namespace && namespace != "*" && listed.is_empty();
            ensure!(!is_unknown, "Nomad has no namespace {namespace:?}, or none that its token may see");
            for (key, entry) in listed {
                // One that has gone since it was listed is not missed.
                let record = self.read(&key, entry).with_context(|| format!("cannot read {key} from Nomad"))?;
                records.extend(record.map(|record| (key, record)));
            }
        }
        Ok(records)
    }

    fn list(&self, kind: Kind, namespace: &str) -> Result<Vec<(Key, Value)>> {
        let (path, name) = match kind {
            Kind::Namespace => ("/v1/namespaces", "Name"),
            Kind::NodePool => ("/v1/node/pools", "Name"),
            Kind::Policy => ("/v1/acl/policies", "Name"),
            Kind::Role => ("/v1/acl/roles", "Name"),
            Kind::Variable => ("/v1/vars", "Path"),
            Kind::Job => ("/v1/jobs", "ID"),
        };
        let entries: Vec<Value> = match self.0.in_namespace(namespace).get(path).value() {
            Err(error) if matches!(kind, Kind::Policy | Kind::Role) && tokens_are_off(&error) => Vec::new(),
            answer => serde_json::from_value::<Option<_>>(answer?)?.unwrap_or_default(),
        };
        let keyed = entries.into_iter().map(|entry| {
            let text = |field: &str| entry[field].as_str().map(str::to_owned);
            let name = text(name).with_context(|| format!("an entry of {path} has no `{name}`"))?;
            Ok((Key { kind, namespace: text("Namespace"), name }, entry))
        });
        let mut keyed = keyed.collect::<Result<Vec<_>>>()?;
        keyed.retain(|(key, entry)| match kind {
            Kind::Namespace => ["*", &key.name].contains(&namespace),
            Kind::NodePool => ![ALL_POOL, DEFAULT_POOL].contains(&&*key.name),
            // A launch of a periodic or parameterized job is history, and its parent makes the next.
            Kind::Job => entry["ParentID"].as_str().is_none_or(str::is_empty),
            _ => true,
        });
        Ok(keyed)
    }

    fn read(&self, key: &Key, entry: Value) -> Result<Option<Value>> {
        let client = self.0.in_namespace(key.namespace.as_deref().unwrap_or_default());
        let get = |path: String| unless_missing(client.get(path).value());
        match key.kind {
            Kind::Namespace | Kind::NodePool | Kind::Role => Ok(Some(entry)),
            Kind::Policy => get(path!("/v1/acl/policy/{}", key.name)),
            Kind::Variable => get(path!("/v1/var/{}", key.name)),
            Kind::Job => {
                let Some(job) = get(path!("/v1/job/{}", key.name))? else { return Ok(None) };
                let file = client.get(path!("/v1/job/{}/submission", key.name)).query("version", &job["Version"]);
                Ok(Some(serde_json::json!({ "Job": job, "Submission": unless_missing(file.value())? })))
            }
        }
    }
}

fn tokens_are_off(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status == StatusCode::BAD_REQUEST)
}

fn advised(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Refusal>().map(|refusal| refusal.status) {
        Some(StatusCode::FORBIDDEN) => error.context("Nomad wants a management token, in -from-token or NOMAD_TOKEN"),
        _ => error.context("cannot read from Nomad"),
    }
}
