//! Shell completions and man pages, both made from the definitions of the commands.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use clap::Args;
use clap_complete::Shell;
use drover_command::{Context, DONE, Outcome};

#[derive(Args)]
pub(crate) struct Completion {
    shell: Shell,
}

impl Completion {
    pub(crate) fn run(self, cx: &Context, grammar: &clap::Command) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut listed(grammar), "drover", &mut script);
        cx.out.bytes(&script).and(DONE)
    }
}

#[derive(Args)]
pub(crate) struct Manual {
    /// Where to write them
    #[arg(value_name = "FOLDER")]
    dir: PathBuf,
}

impl Manual {
    pub(crate) fn run(self, grammar: &clap::Command) -> Outcome {
        let mut grammar = listed(grammar);
        grammar.build();
        let written = std::fs::create_dir_all(&self.dir).and_then(|()| write_pages(&grammar, &self.dir));
        written.with_context(|| format!("cannot write to {}", self.dir.display())).and(DONE)
    }
}

/// Writes a page for the command, and one for each command below it.
fn write_pages(command: &clap::Command, dir: &Path) -> std::io::Result<()> {
    clap_mangen::Man::new(command.clone()).source(concat!("drover ", env!("CARGO_PKG_VERSION"))).generate_to(dir)?;
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
        write_pages(inner, dir)?;
    }
    Ok(())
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
