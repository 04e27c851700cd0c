//! A dynamic Vault secret, recorded among its task's secrets. Reading it again after a restart of the agent would make
//! another secret, and so restart the task.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use drover_fs::blocking;
use drover_model::Timestamp;
use drover_model::input::Input;
use drover_protocol::secret::digest;
use drover_storage::{FileAccess, TaskFile};
use drover_vault::{Secret, Session};
use serde_json::{Value, json};

use crate::env::TaskRef;

pub(super) struct SecretRecord {
    file: Option<TaskFile>,
    /// A digest of the token that the secret belongs to.
    owner: String,
}

impl SecretRecord {
    pub(super) fn new(task: &TaskRef, input: &Input, session: &Session) -> Self {
        let name = URL_SAFE_NO_PAD.encode(digest(json!(input).to_string().as_bytes()).0);
        let file = TaskFile::new(&task.alloc.dir(), &task.name, &format!("secrets/.vault/{name}"));
        Self { file: file.ok(), owner: digest(session.token.as_bytes()).short() }
    }

    /// A secret that is not dynamic needs no record.
    pub(super) async fn save(&self, secret: &Value, now: Timestamp) {
        if let Some(file) = self.file.clone().filter(|_| Secret(secret).is_dynamic()) {
            let text = json!((&self.owner, now, secret)).to_string();
            blocking(move || file.write(text.as_bytes(), FileAccess::AGENT_ONLY)).await.ok();
        }
    }

    /// The secret and its age, if it belongs to the same token.
    pub(super) async fn load(&self, now: Timestamp) -> Option<(Value, Duration)> {
        let file = self.file.clone()?;
        let bytes = blocking(move || file.read()).await.ok()?;
        let (owner, read_at, secret): (String, _, _) = serde_json::from_slice(&bytes).ok()?;
        (owner == self.owner).then(|| (secret, now.since(read_at)))
    }

    pub(super) fn remove(&self) {
        if let Some(file) = &self.file {
            file.remove().ok();
        }
    }
}
