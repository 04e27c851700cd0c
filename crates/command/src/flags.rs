//! Kinds of flag that many commands have.

use clap::{Arg, Args};
use drover_terminal::{ColourMode, tty};

use crate::env_var;

/// For a flag that is `Option<bool>`: `-flag` is true, `-flag=false` is false, and leaving it out is neither.
pub trait Switch {
    fn switch(self) -> Self;
}

impl Switch for Arg {
    fn switch(self) -> Self {
        self.num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_parser(clap::builder::BoolishValueParser::new())
            .value_name("BOOL")
            .hide_possible_values(true)
    }
}

/// Parses the value of a flag such as `-var name=value`.
pub fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as key=value")?;
    Ok((key.to_owned(), value.to_owned()))
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct ColourFlags {
    /// Never use colour
    #[arg(long, global = true, hide_short_help = true)]
    no_color: bool,
    /// Use colour even when not on a terminal
    #[arg(long, global = true, hide_short_help = true)]
    force_color: bool,
}

impl ColourFlags {
    /// What the flags and the environment together ask for.
    pub fn mode(&self) -> ColourMode {
        let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) || tty::is_dumb();
        if self.no_color || env_var("CLI_NO_COLOR").is_some() {
            ColourMode::Never
        } else if self.force_color || env_var("CLI_FORCE_COLOR").is_some() {
            ColourMode::Always
        } else if is_unwanted {
            ColourMode::Never
        } else {
            ColourMode::OnTerminal
        }
    }
}
