//! `drover operator snapshot`.

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use drover_client::Error;
use drover_command::files::AtomicFile;
use drover_command::{Context, DONE, Detail, Format, Outcome};
use drover_terminal::{Facts, WARN, counted, human_bytes};
use drover_wire::DryRunQuery;
use serde::Serialize;

use crate::builds::{Build, NEEDS_LINUX_BUILD, SnapshotSummary};
use crate::commands::alloc;

/// The largest snapshot that a server restores.
const RESTORE_BYTES_MAX: u64 = 1 << 30;

#[derive(Subcommand)]
pub(crate) enum Command {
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

impl Command {
    pub(crate) fn run<B: Build>(self, cx: &Context) -> Outcome {
        match self {
            Self::Save { file, stale } => save(cx, &file, stale),
            Self::Inspect { file, format } => {
                let (bytes, summary) = load::<B>(&file, u64::MAX)?;
                inspect(cx, &summary.context(NEEDS_LINUX_BUILD)?, bytes.len(), &format).and(DONE)
            }
            Self::Restore { file, yes } => restore(cx, load::<B>(&file, RESTORE_BYTES_MAX)?.0, yes),
        }
    }
}

/// Streams the snapshot to a file that replaces `path` only once its checksum has matched.
fn save(cx: &Context, path: &Path, stale: bool) -> Outcome {
    let client = cx.client()?;
    let cannot_write = || format!("cannot write {}", path.display());
    let mut draft = AtomicFile::create(path).with_context(cannot_write)?;
    let saved = match client.operator().save_snapshot(stale, draft.file()) {
        Err(error @ (Error::Interrupted(_) | Error::Checksum)) => {
            Err(error).context("the snapshot did not arrive whole")?
        }
        Err(Error::Output(error)) => Err(error).with_context(cannot_write)?,
        saved => saved?,
    };
    draft.commit().with_context(cannot_write)?;
    cx.out.line(format_args!(
        "Saved {}. Keep the cluster's key with it: `server {{ encrypt }}`, or the key file that a lone server made.\n\
         That key's fingerprint is {}, and nothing can be restored without it.",
        path.display(),
        saved.key_fingerprint
    ))?;
    if saved.bytes > RESTORE_BYTES_MAX {
        let size = human_bytes(saved.bytes);
        cx.err.warning(format_args!(
            "the snapshot is {size}, and a server restores at most {} GiB",
            RESTORE_BYTES_MAX >> 30
        ))?;
    }
    DONE
}

/// What `inspect -json` prints, in the shape of Nomad's.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Inspection<'a> {
    meta: Meta<'a>,
    stats: [Count; 3],
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Meta<'a> {
    size: usize,
    index: u64,
    key: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Count {
    name: &'static str,
    count: usize,
}

fn inspect(cx: &Context, summary: &SnapshotSummary, size: usize, format: &Format) -> Result<()> {
    let SnapshotSummary { taken, index, ref key_fingerprint, jobs, allocs, nodes } = *summary;
    if format.is_set() {
        let stats = [("Job", jobs), ("Alloc", allocs), ("Node", nodes)].map(|(name, count)| Count { name, count });
        return format.print(cx, &Inspection { meta: Meta { size, index: index.0, key: key_fingerprint }, stats });
    }
    Facts::default()
        .with("Taken", Detail { verbose: true }.time(taken))
        .with("Size", counted(size, "byte", "bytes"))
        .with("Index", index.0)
        .with("Needs the key", key_fingerprint)
        .with("Jobs", jobs)
        .with("Allocations", allocs)
        .with("Nodes", nodes)
        .print(cx.out)
}

fn restore(cx: &Context, file: Vec<u8>, yes: bool) -> Outcome {
    let request = cx.client()?.operator().restore_snapshot(file.into());
    let stops = request.clone().with(DryRunQuery { dry_run: true }).send()?.stops;
    if !stops.is_empty() {
        cx.out.styled(WARN, format_args!("Restoring stops {}:", counted(stops.len(), "allocation", "allocations")))?;
        alloc::print_list(cx, stops, Detail::default())?;
        ensure!(yes || confirmed(cx)?, "nothing was changed. To restore all the same, add -yes.");
    }
    request.send()?;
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

/// Reads a snapshot, and verifies it if this build can. The server verifies one that is restored in any case.
fn load<B: Build>(path: &Path, bytes_max: u64) -> Result<(Vec<u8>, Option<SnapshotSummary>)> {
    let load = || -> Result<_> {
        let mut bytes = Vec::new();
        File::open(path)?.take(bytes_max.saturating_add(1)).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= bytes_max, "it is larger than the limit of {} GiB", bytes_max >> 30);
        let summary = B::read_snapshot(&bytes).transpose()?;
        Ok((bytes, summary))
    };
    load().with_context(|| format!("cannot read the snapshot {}", path.display()))
}
