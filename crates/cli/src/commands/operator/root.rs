//! `drover operator root keyring`.

use anyhow::ensure;
use clap::Subcommand;
use drover_command::{Context, Format, Outcome};
use drover_terminal::Table;
use drover_wire::operator::{RemoveKeyQuery, RotateKeyQuery};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List, rotate and remove the root keys
    #[command(subcommand)]
    Keyring(Keyring),
}

#[derive(Subcommand)]
pub(crate) enum Keyring {
    /// List the root keys, the newest first
    List {
        #[command(flatten)]
        format: Format,
        #[arg(long, hide = true)]
        verbose: bool,
    },
    /// Make a new active key
    Rotate {
        /// Encrypt every variable again, under the new key
        #[arg(long)]
        full: bool,
        #[arg(long, hide = true)]
        now: bool,
        #[arg(long, hide = true)]
        prepublish: Option<String>,
        #[arg(long, hide = true)]
        verbose: bool,
    },
    /// Remove a key that nothing needs
    Remove {
        id: String,
        /// Even if running tasks may hold identities that it signed
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let Self::Keyring(command) = self;
        let client = cx.client()?;
        let keyring = client.keyring();
        match command {
            Keyring::List { format, .. } => format.show(cx, &keyring.list().response()?, |keys| {
                let mut table = Table::new(["Key", "State"]);
                for key in &keys {
                    table.row([&key.key_id, &key.state]);
                }
                table.print(cx.out, "No keys.")
            }),
            Keyring::Rotate { full, prepublish, .. } => {
                ensure!(prepublish.is_none(), "drover does not support publishing a root key ahead of its use");
                let rotated = keyring.rotate().with(RotateKeyQuery { full, publish_time: None }).send()?;
                cx.done(format_args!("The active root key is {}.", rotated.key.key_id))
            }
            Keyring::Remove { id, force } => {
                keyring.remove(&id).with(RemoveKeyQuery { force }).send()?;
                cx.done(format_args!("The root key {id} is removed."))
            }
        }
    }
}
