//! Shell completions and man pages, both made from the definitions of the commands.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, Context, DONE, Outcome};

#[derive(Args)]
pub(super) struct Completion {
    shell: Shell,
}

impl Completion {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut listed(), "drover", &mut script);
        cx.out.bytes(&script).and(DONE)
    }
}

#[derive(Args)]
pub(super) struct Manual {
    /// Where to write them
    folder: PathBuf,
}

impl Manual {
    pub(super) fn run(self) -> Outcome {
        write_pages(&self.folder).with_context(|| format!("cannot write to {}", self.folder.display())).and(DONE)
    }
}

fn write_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    Ok(clap_mangen::generate_to(listed(), folder)?)
}

/// The grammar with only the commands that `-h` lists.
fn listed() -> clap::Command {
    let whole = Cli::command();
    clap::Command::new("drover")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
}
