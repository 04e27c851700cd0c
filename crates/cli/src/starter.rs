//! The files that `var init`, `volume init` and `node pool init` write.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::{Context, DONE, Outcome, create_file};

/// One file, in both of its forms.
pub struct Starter {
    /// Its name, less `.hcl` or `.json`.
    pub stem: &'static str,
    pub hcl: &'static str,
    pub json: fn() -> serde_json::Value,
    /// The command that takes it, up to the file's name.
    pub next: &'static str,
}

#[derive(Args)]
#[group(skip)]
pub struct Init {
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
    pub fn write(self, cx: &Context, starter: &Starter) -> Outcome {
        let (extension, text) = match self.json || self.out == Syntax::Json {
            true => ("json", format!("{:#}\n", (starter.json)())),
            false => ("hcl", starter.hcl.to_owned()),
        };
        let file = self.file.unwrap_or_else(|| format!("{}.{extension}", starter.stem).into());
        create_file(&file, &text)?;
        if self.quiet {
            return DONE;
        }
        cx.done(format_args!("Wrote {0}. Edit it, then run `drover {1}{0}`.", file.display(), starter.next))
    }
}
