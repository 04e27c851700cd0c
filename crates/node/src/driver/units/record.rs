//! What the next agent must know of a loaded unit: one file for each.
//!
//! The files are replaced whole but never synced, since no unit outlasts a restart of the machine.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use drover_model::job::UnitOption;
use drover_model::{JobKey, Timestamp};
use drover_unit::{TASK, UnitName};
use serde::{Deserialize, Serialize};

use super::{Wish, native, systemd};
use crate::allocation::Allocation;
use crate::site::now;

/// Ends each file's name, and is the version of its format.
const EXTENSION: &str = "v1";

static BOOT: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned());

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub key: String,
    pub job: JobKey,
    pub options: Vec<UnitOption>,
    pub attempt: u64,
    pub started: Timestamp,
    pub is_leaving: bool,
    pub holder: Holder,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Holder {
    Systemd(systemd::Asked),
    Native(Box<native::Plan>),
}

impl Record {
    pub(super) fn new(work: &Allocation, attempt: u64) -> Result<Self, String> {
        let unit = work.job.unit.as_ref().ok_or("this driver runs only unit files")?;
        // The name becomes that of a file among systemd's own.
        work.job.id.parse::<UnitName>().map_err(|error| error.to_string())?;
        Ok(Self {
            key: work.task_key(TASK),
            job: work.job.key(),
            options: unit.options.clone(),
            attempt,
            started: now(),
            is_leaving: false,
            holder: Holder::Systemd(systemd::Asked::default()),
        })
    }

    /// Those of this boot. The others are removed.
    pub(super) fn all_in(dir: &Path) -> io::Result<Vec<Self>> {
        fs::create_dir_all(dir)?;
        let mut records = Vec::new();
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.to_string_lossy().contains(&*BOOT) && path.extension().is_none_or(|extension| extension != "new") {
                records.push(serde_json::from_slice(&fs::read(&path)?)?);
            } else {
                fs::remove_file(&path)?;
            }
        }
        Ok(records)
    }

    pub(super) async fn read(dir: &Path, key: &str) -> Option<Self> {
        serde_json::from_slice(&tokio::fs::read(path(dir, key)).await.ok()?).ok()
    }

    pub(super) fn path(&self, dir: &Path) -> PathBuf {
        path(dir, &self.key)
    }

    pub(super) async fn save(&self, dir: &Path) -> Result<(), String> {
        let path = self.path(dir);
        let saved = async {
            tokio::fs::write(path.with_extension("new"), serde_json::to_vec(self)?).await?;
            tokio::fs::rename(path.with_extension("new"), &path).await
        };
        saved.await.map_err(|error| format!("cannot record the unit in {}: {error}", dir.display()))
    }

    /// A unit that is loaded must be looked after even on a full disk, so a failure is only logged.
    pub(super) async fn update(&mut self, dir: &Path, holder: Holder) {
        self.holder = holder;
        if let Err(error) = self.save(dir).await {
            tracing::error!("{}: {error}", self.job);
        }
    }

    /// Whether the unit should be started; `None` while that is not known.
    pub(super) fn heed(&mut self, wish: Wish) -> Option<bool> {
        self.is_leaving |= wish.unload >= self.attempt;
        if self.is_leaving { Some(false) } else { wish.launched }
    }
}

fn path(dir: &Path, key: &str) -> PathBuf {
    dir.join(format!("{}.{}.{EXTENSION}", key.replace('/', "."), *BOOT))
}
