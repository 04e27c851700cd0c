//! The files that `var init`, `volume init` and `node pool init` write.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use drover_command::{Context, DONE, Outcome, files};

/// One file, in both of its forms.
pub(crate) struct Starter {
    /// The file's name, without `.hcl` or `.json`.
    pub stem: &'static str,
    pub hcl: &'static str,
    pub json: &'static str,
    /// The command that takes it, up to the file's name.
    pub next: &'static str,
}

#[derive(Args)]
#[group(skip)]
pub(crate) struct Init {
    /// Where to write it
    file: Option<PathBuf>,
    /// Its format
    #[arg(long, value_enum, default_value = "hcl")]
    out: Syntax,
    /// Short for `-out json`
    #[arg(long)]
    json: bool,
    /// Print nothing
    #[arg(long)]
    quiet: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Syntax {
    Hcl,
    Json,
}

impl Init {
    pub(crate) fn write(self, cx: &Context, starter: &Starter) -> Outcome {
        let (extension, text) =
            if self.json || self.out == Syntax::Json { ("json", starter.json) } else { ("hcl", starter.hcl) };
        let file = self.file.unwrap_or_else(|| format!("{}.{extension}", starter.stem).into());
        files::create_starter(&file, text)?;
        if self.quiet {
            return DONE;
        }
        cx.done(format_args!("Wrote {0}. Edit it, then run `drover {1}{0}`.", file.display(), starter.next))
    }
}
