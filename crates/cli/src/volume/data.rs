//! `drover volume move`, `export` and `import`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{Volume, claim, matching, only, prefer};
use crate::client::{Client, path};
use crate::output::{LiveLine, rounded, short};
use crate::records::records;
use crate::{Context, DONE, Outcome, find};

const POLL_DELAY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Move {
    /// Its name, or the start of its id
    volume: String,
    /// The node to take it to
    #[arg(long, required_unless_present = "cancel")]
    node: Option<String>,
    /// Once the copy is verified and in use, delete the old data
    #[arg(long, conflicts_with_all = ["detach", "cancel"])]
    delete_source: bool,
    /// Return as soon as the request is stored
    #[arg(long, conflicts_with = "cancel")]
    detach: bool,
    /// Call its move off, and let its users start where they were
    #[arg(long, conflicts_with = "node")]
    cancel: bool,
}

#[derive(Args)]
pub struct Export {
    /// Its name, or the start of its id
    volume: String,
    /// The archive to write, or - for standard output
    #[arg(default_value = "-")]
    file: PathBuf,
}

#[derive(Args)]
pub struct Import {
    /// Its name, or the start of its id
    volume: String,
    /// The archive to read, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

records! {
    struct Progress {
        volumes: Vec<Moved>,
        status: String,
        error: String,
        step: String,
        copied_bytes: u64,
        total_bytes: u64,
    }

    struct Moved {
        name: String,
        #[serde(rename = "SourceID")]
        source_id: String,
    }
}

/// Several nodes may offer a name. To read or move, the one that is meant is the one with a job's data.
fn with_data(client: &Client, typed: &str) -> Result<(Volume, Client)> {
    let mut found = matching(client, typed, Volume::is_current)?;
    if found.len() > 1 {
        let claimed = claim::claimed_volumes(client, typed)?;
        prefer(&mut found, |volume| claimed.contains(&volume.id));
    }
    only(client, found, typed)
}

impl Move {
    pub fn run(self, cx: &Context, client: &Client) -> Outcome {
        let (volume, client) = with_data(client, &self.volume)?;
        let name = &volume.name;
        let path = path!("/v1/volume/host/{}/move", volume.id);
        let Some(typed) = &self.node else {
            client.delete(path).send()?;
            return cx.done(format_args!("The move of {name} is called off. Its data is where it was."));
        };
        let node = find::node(&client, typed)?;
        let started: Progress = client.put(&path, json!({ "NodeID": node.id })).read()?;
        for other in started.volumes.iter().filter(|it| it.source_id != volume.id) {
            cx.out.line(format_args!("{} moves too, since the same allocation needs both.", other.name))?;
        }
        let moving = format!("{name} is moving to {}.", node.name);
        if self.detach {
            return cx.done(format_args!("{moving} The same command without -detach follows it."));
        }
        let cancel = format!("`drover volume move -cancel {}`", short(&volume.id));
        cx.out.line(format_args!("{moving} Ctrl-C stops the waiting, and {cancel} the move."))?;
        let ended = follow(cx, &client, &path)?;
        match ended.status.as_str() {
            "complete" => {
                cx.out.line(format_args!("{name} is on {}, and verified. Its users start there.", node.name))?
            }
            "canceled" => bail!("the move was called off. The data is where it was."),
            _ => bail!("the move has failed: {}. The data is where it was.", ended.error),
        }
        for Moved { name, source_id } in &ended.volumes {
            if self.delete_source {
                client.delete(path!("/v1/volume/host/{}", source_id)).send()?;
                cx.out.line(format_args!("The old copy of {name} is deleted."))?;
            } else {
                cx.out.line(format_args!(
                    "The old copy of {name} is kept until `drover volume delete {}`.",
                    short(source_id)
                ))?;
            }
        }
        DONE
    }
}

/// Shows how the move goes, and returns how it ended.
fn follow(cx: &Context, client: &Client, path: &str) -> Result<Progress> {
    let mut live = LiveLine::new(cx.out);
    loop {
        // This form of request is asked again through a change of leader.
        let progress: Progress = client.get(path).changed(&mut 1, PATIENCE)?;
        let copied = || format!("{} of about {}", rounded(progress.copied_bytes), rounded(progress.total_bytes));
        match progress.step.as_str() {
            _ if progress.status != "running" => return live.clear().map(|()| progress),
            "copying" if cx.out.is_terminal() => live.show("", &format!("Copying: {}", copied()))?,
            "copying" => {
                // Off a terminal each new text is a line of its own, so it goes in steps of a tenth.
                let tenths = (progress.copied_bytes * 10 / progress.total_bytes.max(1)).min(10);
                live.show("", &format!("Copying: {}% of about {}", tenths * 10, rounded(progress.total_bytes)))?;
            }
            "queued" => live.show("", "Waiting for its turn")?,
            "stopping" => live.show("", "Waiting for its users to stop")?,
            "verifying" => live.show("", "Verifying the copy")?,
            _ => live.show("", "Checking the other node")?,
        }
        std::thread::sleep(POLL_DELAY);
    }
}

impl Export {
    pub fn run(self, cx: &Context, client: &Client) -> Outcome {
        let is_stdout = self.file == Path::new("-");
        ensure!(!(is_stdout && cx.out.is_terminal()), "an archive is not for a terminal: name a file, or use a pipe");
        let (volume, client) = with_data(client, &self.volume)?;
        let archive = client.get(path!("/v1/volume/host/{}/export", volume.id)).stream()?;
        if is_stdout {
            cx.out.copy(archive).context("the archive is not whole")?;
            return DONE;
        }
        let bytes = save(archive, &self.file).with_context(|| format!("{} was not written", self.file.display()))?;
        cx.done(format_args!("Saved {} of {} in {}.", rounded(bytes), volume.name, self.file.display()))
    }
}

/// Only the owner can read the file, and an earlier one is replaced only by a whole one.
fn save(mut archive: impl Read, file: &Path) -> Result<u64> {
    let file = std::path::absolute(file)?;
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(io::copy(&mut archive, &mut File::options().write(true).open(file)?)?);
    }
    let folder = file.parent().unwrap_or(&file);
    let mut draft = NamedTempFile::new_in(folder)?;
    let bytes = io::copy(&mut archive, &mut draft)?;
    draft.as_file().sync_all()?;
    draft.persist(&file)?;
    File::open(folder)?.sync_all()?;
    Ok(bytes)
}

impl Import {
    pub fn run(self, cx: &Context, client: &Client) -> Outcome {
        let (volume, client) = with_data(client, &self.volume)?;
        let mut archive: Box<dyn Read> = if self.file == Path::new("-") {
            Box::new(io::stdin().lock())
        } else {
            Box::new(File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?)
        };
        let path = path!("/v1/volume/host/{}/import", volume.id);
        client.upload(&path, Vec::new()).flag("dry_run", true).send()?;
        client.upload_from(path, &mut archive)?;
        cx.done(format_args!("The volume {} has the archive's files.", volume.name))
    }
}
