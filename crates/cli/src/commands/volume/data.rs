//! `drover volume move`, `export` and `import`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use drover_client::Client;
use drover_command::files::AtomicFile;
use drover_command::{Context, DONE, Outcome, find};
use drover_model::VolumeId;
use drover_terminal::{LiveLine, human_bytes};
use drover_wire::volume::{MoveStatus, MoveStep, MovedVolume, VolumeMove};

use super::lookup::with_data;

const POLL_DELAY: Duration = Duration::from_millis(100);
const BLOCKING_WAIT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(crate) struct Move {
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
pub(crate) struct Export {
    /// Its name, or the start of its id
    volume: String,
    /// The archive to write, or - for standard output
    #[arg(default_value = "-")]
    file: PathBuf,
}

#[derive(Args)]
pub(crate) struct Import {
    /// Its name, or the start of its id
    volume: String,
    /// The archive to read, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

impl Move {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        let (volume, client) = with_data(client, &self.volume)?;
        let name = &volume.name;
        let api = client.volume(volume.id);
        let Some(typed) = &self.node else {
            api.cancel_move().send()?;
            return cx.done(format_args!("The move of {name} is called off. Its data is where it was."));
        };
        let node = find::node(&client, typed)?;
        for other in api.start_move(node.id).send()?.volumes.iter().filter(|moved| moved.source_id != volume.id) {
            cx.out.line(format_args!("{} moves too, since the same allocation needs both.", other.name))?;
        }
        let moving = format!("{name} is moving to {}.", node.name);
        if self.detach {
            return cx.done(format_args!("{moving} The same command without -detach follows it."));
        }
        let cancel = format!("`drover volume move -cancel {}`", volume.id.short());
        cx.out.line(format_args!("{moving} Ctrl-C stops the waiting, and {cancel} the move."))?;
        let ended = follow(cx, &client, volume.id)?;
        match ended.status {
            MoveStatus::Complete => {}
            MoveStatus::Canceled => bail!("the move was called off. The data is where it was."),
            MoveStatus::Failed | MoveStatus::Running => {
                bail!("the move has failed: {}. The data is where it was.", ended.error)
            }
        }
        cx.out.line(format_args!("{name} is on {}, and verified. Its users start there.", node.name))?;
        for MovedVolume { name, source_id, .. } in &ended.volumes {
            if self.delete_source {
                client.volume(*source_id).delete().send()?;
                cx.out.line(format_args!("The old copy of {name} is deleted."))?;
            } else {
                let id = source_id.short();
                cx.out.line(format_args!("The old copy of {name} is kept until `drover volume delete {id}`."))?;
            }
        }
        DONE
    }
}

/// Shows the move's progress, and returns how it ended.
fn follow(cx: &Context, client: &Client, volume: VolumeId) -> Result<VolumeMove> {
    let mut live = LiveLine::new(cx.out);
    loop {
        // The endpoint does not block. An index above 0 is given only so that a change of leader is retried.
        let progress = client.volume(volume).move_progress().next_change(&mut 1, BLOCKING_WAIT)?;
        if progress.status != MoveStatus::Running {
            live.clear()?;
            return Ok(progress);
        }
        let total = human_bytes(progress.total_bytes);
        let text = match progress.step {
            Some(MoveStep::Copying) if cx.out.is_terminal() => {
                format!("Copying: {} of about {total}", human_bytes(progress.copied_bytes))
            }
            Some(MoveStep::Copying) => {
                // In a pipe each new text is a line of its own, so progress goes in tenths.
                let tenths = (progress.copied_bytes * 10 / progress.total_bytes.max(1)).min(10);
                format!("Copying: {}% of about {total}", tenths * 10)
            }
            Some(MoveStep::Queued) => "Waiting for its turn".into(),
            Some(MoveStep::Stopping) => "Waiting for its users to stop".into(),
            Some(MoveStep::Verifying) => "Verifying the copy".into(),
            Some(MoveStep::Preparing) | None => "Checking the other node".into(),
        };
        live.show("", &text)?;
        thread::sleep(POLL_DELAY);
    }
}

impl Export {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        let is_stdout = self.file == Path::new("-");
        ensure!(!(is_stdout && cx.out.is_terminal()), "an archive is not for a terminal: name a file, or use a pipe");
        let (volume, client) = with_data(client, &self.volume)?;
        let archive = client.volume(volume.id).export()?;
        if is_stdout {
            cx.out.copy(archive).context("the archive is not whole")?;
            return DONE;
        }
        let bytes = save(archive, &self.file).with_context(|| format!("{} was not written", self.file.display()))?;
        cx.done(format_args!("Saved {} of {} in {}.", human_bytes(bytes), volume.name, self.file.display()))
    }
}

/// Returns the archive's size. A device or a pipe is written to directly, since it cannot be replaced.
fn save(mut archive: impl Read, path: &Path) -> io::Result<u64> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return io::copy(&mut archive, &mut File::options().write(true).open(path)?);
    }
    let mut draft = AtomicFile::create(path)?;
    let bytes = io::copy(&mut archive, draft.file())?;
    draft.commit()?;
    Ok(bytes)
}

impl Import {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        let (volume, client) = with_data(client, &self.volume)?;
        let mut archive: Box<dyn Read> = if self.file == Path::new("-") {
            Box::new(io::stdin().lock())
        } else {
            Box::new(File::open(&self.file).with_context(|| format!("cannot read {}", self.file.display()))?)
        };
        client.volume(volume.id).import(&mut archive)?;
        cx.done(format_args!("The volume {} has the archive's files.", volume.name))
    }
}
