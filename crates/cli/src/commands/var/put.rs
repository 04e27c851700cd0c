//! `drover var put`.

use anyhow::bail;
use clap::Args;
use drover_command::{Context, Outcome};
use drover_wire::variable::VariableRequest;

use super::{OutputFlags, VariableInput};

#[derive(Args)]
pub(crate) struct Put {
    /// A path, a file as @FILE or -, or both; then items as key=value, key=@FILE or key=-
    #[arg(required = true)]
    words: Vec<String>,
    /// Replace it if it exists
    #[arg(long, conflicts_with = "check_index")]
    force: bool,
    /// Replace it if this is the index of its last change
    #[arg(long, value_name = "INDEX")]
    check_index: Option<u64>,
    #[command(flatten)]
    out: OutputFlags,
    /// The format is told from the file itself.
    #[arg(long = "in", hide = true, value_parser = ["hcl", "json"])]
    _format: Option<String>,
    #[arg(long, hide = true)]
    verbose: bool,
}

impl Put {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let input = VariableInput::read(cx, &self.words)?;
        let client = input.client(cx)?;
        let VariableInput { path, modify_index, items, .. } = input;
        let variable = client.variable(&path);
        let cas = (!self.force).then(|| self.check_index.unwrap_or(modify_index));
        if cas == Some(0) && variable.get().response().is_ok() {
            bail!("the variable {path} exists: replace all its items with -force or -check-index");
        }
        let stored = variable.put(&VariableRequest { items, ..VariableRequest::default() }, cas).response()?;
        match self.out {
            OutputFlags { out: None, template: None } => {
                cx.done(format_args!("The variable {path} is stored, at index {}.", stored.decode()?.modify_index.0))
            }
            out => out.show(cx, &stored),
        }
    }
}
