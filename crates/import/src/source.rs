//! The Nomad that is read. Its client is private to this file, which only ever sends `GET`.

use anyhow::{Context as _, Result, ensure};
use drover_client::{Client, Optional, Query, StatusCode};
use drover_command::{api_error, nomad_client};
use drover_model::{ALL_POOL, DEFAULT_POOL};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Key, Kind};

pub(crate) struct Source(Client);

impl Source {
    pub(crate) fn new(address: &str, token: Option<String>) -> Result<Self> {
        nomad_client(address, token).map(Self).context("cannot use -from")
    }

    /// Whether the token is one that Nomad may hide things from.
    pub(crate) fn shows_only_part(&self) -> Result<bool> {
        match json(self.0.tokens().own()) {
            Ok(token) => Ok(token["Type"] != "management" && token["AccessorID"] != "acls-disabled"),
            Err(error) => Ok(error.status().ok_or(error)? == StatusCode::FORBIDDEN),
        }
    }

    /// Each record in full. With a namespace: that one, its variables and its jobs, and all that has no namespace.
    pub(crate) fn records(&self, only: Option<&str>) -> Result<Vec<(Key, Value)>> {
        let namespace = only.unwrap_or("*");
        let mut records = Vec::new();
        for kind in [Kind::Namespace, Kind::NodePool, Kind::Policy, Kind::Role, Kind::Variable, Kind::Job] {
            let listed = self.list(kind, namespace).map_err(advised)?;
            let is_unknown = kind == Kind::Namespace && namespace != "*" && listed.is_empty();
            ensure!(!is_unknown, "Nomad has no namespace {namespace:?}, or none that its token may see");
            for (key, entry) in listed {
                // A record that has gone since it was listed is left out.
                let record = self.read(&key, entry).with_context(|| format!("cannot read {key} from Nomad"))?;
                records.extend(record.map(|record| (key, record)));
            }
        }
        Ok(records)
    }

    fn list(&self, kind: Kind, namespace: &str) -> Result<Vec<(Key, Value)>> {
        let client = self.0.in_namespace(namespace);
        let (answer, name) = match kind {
            Kind::Namespace => (json(client.namespaces().list()), "Name"),
            Kind::NodePool => (json(client.node_pools().list()), "Name"),
            Kind::Policy => (json(client.policies().list()), "Name"),
            Kind::Role => (json(client.roles().list()), "Name"),
            Kind::Variable => (json(client.variables()), "Path"),
            Kind::Job => (json(client.jobs().list()), "ID"),
        };
        let is_acl_disabled = |error: &drover_client::Error| error.status() == Some(StatusCode::BAD_REQUEST);
        let entries: Vec<Value> = match answer {
            Err(error) if matches!(kind, Kind::Policy | Kind::Role) && is_acl_disabled(&error) => Vec::new(),
            answer => serde_json::from_value::<Option<_>>(answer?)?.unwrap_or_default(),
        };
        let keyed = entries.into_iter().map(|entry| {
            let text = |field: &str| entry[field].as_str().map(str::to_owned);
            let name = text(name).with_context(|| format!("an entry of Nomad's list has no `{name}`"))?;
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

    fn read(&self, key: &Key, entry: Value) -> drover_client::Result<Option<Value>> {
        let client = self.0.in_namespace(key.namespace.as_deref().unwrap_or_default());
        match key.kind {
            Kind::Namespace | Kind::NodePool | Kind::Role => Ok(Some(entry)),
            Kind::Policy => json(client.policies().get(&key.name)).optional(),
            Kind::Variable => json(client.variable(&key.name).get()).optional(),
            Kind::Job => {
                let api = client.job(&key.name);
                let Some(job) = json(api.get()).optional()? else { return Ok(None) };
                let file = json(api.source(job["Version"].as_u64().unwrap_or_default())).optional()?;
                Ok(Some(Value::from_iter([("Job", job), ("Submission", file.unwrap_or_default())])))
            }
        }
    }
}

/// The answer as it was sent, with the fields that drover's types lack.
pub(crate) fn json<T: DeserializeOwned, P: Serialize>(query: Query<T, P>) -> drover_client::Result<Value> {
    query.response()?.json()
}

fn advised(error: anyhow::Error) -> anyhow::Error {
    match api_error(&error).and_then(drover_client::Error::status) {
        Some(StatusCode::FORBIDDEN) => error.context("Nomad wants a management token, in -from-token or NOMAD_TOKEN"),
        _ => error.context("cannot read from Nomad"),
    }
}
