//! Reads, writes and lists secrets. A KV store of version 2 is addressed as Vault's own command line does it.

use serde_json::{Map, Value, json};

use crate::{Session, VaultError};

/// The outcome of a read or a listing.
pub struct SecretRead {
    /// The response's body, which is always an object. See [`Secret`](crate::Secret).
    pub response: Result<Value, VaultError>,
    /// Whether every token that may read it is shown the same, as in a KV store.
    pub is_same_for_all: bool,
}

/// The secrets engine that a path is in.
enum Mount {
    KvV1,
    KvV2 { path: String },
    Other,
}

impl Mount {
    /// `path` with `endpoint` after the mount, unless it has one there already. `None` outside a KV store of version 2.
    fn kv_v2_path(&self, path: &str, endpoint: &str) -> Option<String> {
        let Self::KvV2 { path: mount } = self else { return None };
        let rest = path.strip_prefix(mount)?;
        let has_endpoint = matches!(rest.split('/').nth(1), Some("data" | "metadata" | "subkeys"));
        Some(if has_endpoint { path.to_owned() } else { format!("{mount}/{endpoint}{rest}") })
    }
}

impl SecretRead {
    fn new(response: Result<Value, VaultError>, is_same_for_all: bool) -> Self {
        let tidy = |body: Value| {
            let mut body = if body.is_object() { body } else { json!({}) };
            // The id differs in each response, and would make the same secret look changed.
            body["request_id"].take();
            body
        };
        Self { response: response.map(tidy), is_same_for_all }
    }
}

impl Session {
    /// Reads a secret. With `data` it writes that, as for an engine that issues certificates, and gives the response.
    /// An entry with an empty name is not sent, so that a write can have no data.
    pub async fn read(&self, path: &str, data: &[(String, String)]) -> SecretRead {
        let mount = match self.mount(path).await {
            Ok(mount) => mount,
            Err(error) => return SecretRead::new(Err(error), false),
        };
        let kv_v2_path = mount.kv_v2_path(path, "data");
        let path = kv_v2_path.as_deref().unwrap_or(path);
        if data.is_empty() {
            return SecretRead::new(self.get(path).await, !matches!(mount, Mount::Other));
        }
        let named = data.iter().filter(|(name, _)| !name.is_empty());
        let data: Map<_, _> = named.map(|(name, value)| (name.clone(), json!(value))).collect();
        let body = if kv_v2_path.is_some() { json!({ "data": data }) } else { data.into() };
        SecretRead::new(self.put(path, &body).await, false)
    }

    /// Lists the secrets under a path. Vault answers 404 for an empty list, which is no error here.
    pub async fn list(&self, path: &str) -> SecretRead {
        let mount = match self.mount(path).await {
            Ok(mount) => mount,
            Err(error) => return SecretRead::new(Err(error), false),
        };
        let kv_v2_path = mount.kv_v2_path(path, "metadata");
        let response = match self.get(&format!("{}?list=true", kv_v2_path.as_deref().unwrap_or(path))).await {
            Err(error) if error.is_not_found() => Ok(Value::Null),
            listed => listed,
        };
        SecretRead::new(response, !matches!(mount, Mount::Other))
    }

    async fn mount(&self, path: &str) -> Result<Mount, VaultError> {
        let path = path.split('?').next().unwrap_or(path);
        let mount = match self.get(&format!("sys/internal/ui/mounts/{path}")).await {
            Err(error) if error.is_permanent() => return Ok(Mount::Other),
            found => found?,
        };
        let mount = &mount["data"];
        Ok(match mount["path"].as_str() {
            Some(path) if mount["options"]["version"] == "2" => Mount::KvV2 { path: path.trim_end_matches('/').into() },
            _ if mount["type"] == "kv" || mount["type"] == "generic" => Mount::KvV1,
            _ => Mount::Other,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_in_a_versioned_store_gets_its_endpoint_once() {
        let mount = Mount::KvV2 { path: "kv".into() };
        assert_eq!(mount.kv_v2_path("kv/app/db", "data").unwrap(), "kv/data/app/db");
        assert_eq!(mount.kv_v2_path("kv/metadata/app", "data").unwrap(), "kv/metadata/app");
        assert_eq!(Mount::KvV1.kv_v2_path("kv/app", "data"), None);
    }
}
