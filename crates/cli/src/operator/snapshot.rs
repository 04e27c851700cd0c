//! `drover operator snapshot`.

use std::io::{IsTerminal, Read, Write, stdin};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::build::{Build, NEEDS_LINUX_BUILD, SnapshotSummary};
use crate::output::{Detail, Facts, Format, WARY, counted};
use crate::records::{Alloc, records};
use crate::{Context, DONE, Outcome, alloc};

const PATH: &str = "/v1/operator/snapshot";
/// What a server takes.
const SNAPSHOT_BYTES_MAX: u64 = 1 << 30;

#[derive(Subcommand)]
pub enum Command {
    /// Save the cluster's whole state to a file
    Save {
        file: PathBuf,
        /// Let any server answer, even with no leader
        #[arg(long)]
        stale: bool,
    },
    /// Check a saved file, and say what is in it
    Inspect {
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Replace the cluster's state with a saved one
    Restore {
        file: PathBuf,
        /// Go ahead even if that stops running work
        #[arg(long)]
        yes: bool,
    },
}

records! {
    struct Restoration {
        stops: Vec<Alloc>,
    }
}

impl Command {
    pub fn run<B: Build>(self, cx: &Context) -> Outcome {
        match self {
            Self::Save { file, stale } => {
                let bytes = read_all(cx.client()?.get(PATH).flag("stale", stale).stream()?)?;
                let backup = B::read_snapshot(&bytes)
                    .context(NEEDS_LINUX_BUILD)?
                    .context("the snapshot did not arrive whole")?;
                save(&file, &bytes).with_context(|| format!("cannot write {}", file.display()))?;
                cx.done(format_args!(
                    "Saved {}. Keep the cluster's key with it: `server {{ encrypt }}`, or the key file that a lone server made.\n\
                     That key's fingerprint is {}, and nothing can be restored without it.",
                    file.display(),
                    &backup.key_fingerprint
                ))
            }
            Self::Inspect { file, format } => {
                let (bytes, backup) = load::<B>(&file)?;
                let SnapshotSummary { jobs, allocs, nodes, .. } = backup;
                if format.is_set() {
                    let meta = json!({ "Size": bytes.len(), "Index": backup.index, "Key": &backup.key_fingerprint });
                    let stats = [("Job", jobs), ("Alloc", allocs), ("Node", nodes)];
                    let stats = stats.map(|(name, count)| json!({ "Name": name, "Count": count }));
                    return format.print(cx, &json!({ "Meta": meta, "Stats": stats })).and(DONE);
                }
                Facts::default()
                    .with("Taken", Detail { verbose: true }.time(backup.taken.0))
                    .with("Size", counted(bytes.len(), "byte", "bytes"))
                    .with("Index", backup.index.0)
                    .with("Needs the key", &backup.key_fingerprint)
                    .with("Jobs", jobs)
                    .with("Allocations", allocs)
                    .with("Nodes", nodes)
                    .print(cx.out)?;
                DONE
            }
            Self::Restore { file, yes } => restore::<B>(cx, &file, yes),
        }
    }
}

fn restore<B: Build>(cx: &Context, file: &Path, yes: bool) -> Outcome {
    let (client, (bytes, _)) = (cx.client()?, load::<B>(file)?);
    let Restoration { stops } = client.upload(PATH, bytes.clone()).flag("dry_run", true).read()?;
    if !stops.is_empty() {
        cx.out.styled(WARY, format_args!("Restoring stops {}:", counted(stops.len(), "allocation", "allocations")))?;
        alloc::print_list(cx, stops, Detail::default())?;
        ensure!(yes || confirmed(cx)?, "nothing was changed. To restore all the same, add -yes.");
    }
    client.upload(PATH, bytes).send()?;
    cx.done("The snapshot is restored.")
}

fn confirmed(cx: &Context) -> Result<bool> {
    let mut answer = String::new();
    if stdin().is_terminal() {
        cx.err.line("Type yes to go ahead:")?;
        stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim() == "yes")
}

fn read_all(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(SNAPSHOT_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= SNAPSHOT_BYTES_MAX,
        "it is larger than the limit of {} GiB",
        SNAPSHOT_BYTES_MAX >> 30
    );
    Ok(bytes)
}

fn load<B: Build>(file: &Path) -> Result<(Vec<u8>, SnapshotSummary)> {
    let load = || -> Result<_> {
        let bytes = read_all(std::fs::File::open(file)?)?;
        let backup = B::read_snapshot(&bytes).context(NEEDS_LINUX_BUILD)??;
        Ok((bytes, backup))
    };
    load().with_context(|| format!("cannot read the snapshot {}", file.display()))
}

/// Only the owner can read the file, and an earlier one is replaced only by a whole one.
fn save(file: &Path, bytes: &[u8]) -> Result<()> {
    let file = std::path::absolute(file)?;
    let folder = file.parent().unwrap_or(&file);
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(&file)?;
    Ok(std::fs::File::open(folder)?.sync_all()?)
}
