//! Shell completions and man pages, both made from the definitions of the commands.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use clap::Args;
use clap_complete::Shell;

use super::{Context, DONE, Outcome};

#[derive(Args)]
pub struct Completion {
    shell: Shell,
}

impl Completion {
    pub fn run(self, cx: &Context, grammar: clap::Command) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut listed(&grammar), "drover", &mut script);
        cx.out.bytes(&script).and(DONE)
    }
}

#[derive(Args)]
pub struct Manual {
    /// Where to write them
    folder: PathBuf,
}

impl Manual {
    pub fn run(self, grammar: clap::Command) -> Outcome {
        let mut grammar = listed(&grammar);
        grammar.build();
        let written = std::fs::create_dir_all(&self.folder).and_then(|()| write_pages(&grammar, &self.folder));
        written.with_context(|| format!("cannot write to {}", self.folder.display())).and(DONE)
    }
}

/// One for the command, and one for each command below it.
fn write_pages(command: &clap::Command, folder: &Path) -> std::io::Result<()> {
    clap_mangen::Man::new(command.clone()).source(concat!("drover ", env!("CARGO_PKG_VERSION"))).generate_to(folder)?;
    command.get_subcommands().filter(|inner| !inner.is_hide_set()).try_for_each(|inner| write_pages(inner, folder))
}

/// The grammar with only the commands that `-h` lists.
fn listed(whole: &clap::Command) -> clap::Command {
    clap::Command::new("drover")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
}
