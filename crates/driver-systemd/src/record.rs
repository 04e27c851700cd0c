//! What the next agent must know of a loaded unit: one file for each.
//!
//! The files are replaced whole but never synced, since no unit outlasts a restart of the machine.

use std::path::{Path, PathBuf};
use std::{fs, io};

use drover_model::job::{Texts, UnitOption};
use drover_model::{JobKey, Timestamp};
use drover_supervisor::Logs;
use drover_unit::service::{Host, ServiceLifecycle};
use serde::{Deserialize, Serialize};

use crate::handle::DesiredState;

/// Ends each file's name, and is the version of its format.
const EXTENSION: &str = "v1";
/// The extension of a file that is still being written.
const TEMP_EXTENSION: &str = "new";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UnitRecord {
    /// The key of the unit's task.
    pub key: String,
    /// The job's id is the unit's name.
    pub job: JobKey,
    pub options: Vec<UnitOption>,
    pub attempt: u64,
    pub started: Timestamp,
    #[serde(rename = "is_leaving")]
    pub is_unloading: bool,
    #[serde(rename = "holder")]
    pub backend: Backend,
}

/// What runs a unit, and how far it has come.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Backend {
    Systemd(LastRequest),
    Native(Box<NativeState>),
}

/// What systemd was last asked to do with a unit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastRequest {
    #[serde(rename = "to_start")]
    pub is_start: bool,
    /// systemd's reason, if it refused.
    pub refusal: Option<String>,
}

/// All that is needed to run a plain service without systemd.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NativeState {
    pub host: Host,
    pub environment: Texts,
    pub logs: Option<Logs>,
    #[serde(rename = "cycle")]
    pub lifecycle: ServiceLifecycle,
}

impl UnitRecord {
    /// Takes in what the driver wants, and returns whether the unit should be started. `None` while that is not known.
    pub(crate) fn should_launch(&mut self, desired: DesiredState) -> Option<bool> {
        self.is_unloading |= desired.unload_through >= self.attempt;
        if self.is_unloading { Some(false) } else { desired.launched }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot record the unit in {}: {cause}", dir.display())]
pub(crate) struct SaveError {
    dir: PathBuf,
    cause: io::Error,
}

/// The directory of records. A file's name holds the id of the boot in which it was written.
pub(crate) struct RecordDir {
    dir: PathBuf,
    boot_id: String,
}

impl RecordDir {
    /// Returns the records of this boot too, and removes all other files.
    pub(crate) fn open(dir: &Path, boot_id: String) -> io::Result<(Self, Vec<UnitRecord>)> {
        fs::create_dir_all(dir)?;
        let mut records = Vec::new();
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            let is_complete = path.extension().is_none_or(|extension| extension != TEMP_EXTENSION);
            if is_complete && path.to_string_lossy().contains(&boot_id) {
                records.push(serde_json::from_slice(&fs::read(&path)?)?);
            } else {
                fs::remove_file(&path)?;
            }
        }
        Ok((Self { dir: dir.to_owned(), boot_id }, records))
    }

    pub(crate) async fn read(&self, key: &str) -> Option<UnitRecord> {
        serde_json::from_slice(&tokio::fs::read(self.path(key)).await.ok()?).ok()
    }

    pub(crate) async fn save(&self, record: &UnitRecord) -> Result<(), SaveError> {
        let path = self.path(&record.key);
        let temp = path.with_extension(TEMP_EXTENSION);
        let saved = async {
            tokio::fs::write(&temp, serde_json::to_vec(record)?).await?;
            tokio::fs::rename(&temp, &path).await
        };
        saved.await.map_err(|cause| SaveError { dir: self.dir.clone(), cause })
    }

    /// Saves a new `backend`. A failure is only logged: a loaded unit must be looked after even on a full disk.
    pub(crate) async fn update(&self, record: &mut UnitRecord, backend: Backend) {
        record.backend = backend;
        if let Err(error) = self.save(record).await {
            tracing::error!("{}: {error}", record.job);
        }
    }

    pub(crate) async fn remove(&self, key: &str) {
        tokio::fs::remove_file(self.path(key)).await.ok();
    }

    fn path(&self, key: &str) -> PathBuf {
        self.dir.join(format!("{}.{}.{EXTENSION}", key.replace('/', "."), self.boot_id))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_record_keeps_its_stored_names_and_lasts_for_one_boot() {
        let dir = tempfile::tempdir().unwrap();
        let stored = json!({
            "key": "a/unit",
            "job": JobKey::new("default", "web.service"),
            "options": [],
            "attempt": 2,
            "started": 5,
            "is_leaving": true,
            "holder": { "Systemd": { "to_start": true, "refusal": null } },
        });
        let (records, _) = RecordDir::open(dir.path(), "first-boot".into()).unwrap();
        records.save(&serde_json::from_value(stored.clone()).unwrap()).await.unwrap();
        assert!(dir.path().join("a.unit.first-boot.v1").exists());

        let (_, adopted) = RecordDir::open(dir.path(), "first-boot".into()).unwrap();
        assert_eq!(json!(adopted), json!([stored]));
        let (_, adopted) = RecordDir::open(dir.path(), "second-boot".into()).unwrap();
        assert_eq!((adopted.len(), fs::read_dir(dir.path()).unwrap().count()), (0, 0));
    }
}
