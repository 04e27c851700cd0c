//! `drover operator root keyring`.

use anyhow::ensure;
use clap::Subcommand;
use serde_json::Value;

use crate::client::path;
use crate::output::{Format, Table};
use crate::records::records;
use crate::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
    /// List, rotate and remove the root keys
    #[command(subcommand)]
    Keyring(Keyring),
}

#[derive(Subcommand)]
pub enum Keyring {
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

records! {
    struct Key {
        #[serde(rename = "KeyID")]
        id: String,
        state: String,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let (Self::Keyring(command), client) = (self, cx.client()?);
        match command {
            Keyring::List { format, .. } => {
                format.show(cx, client.get("/v1/operator/keyring/keys").value()?, |keys: Vec<Key>| {
                    let mut table = Table::new(["Key", "State"]);
                    keys.iter().for_each(|key| table.row([&key.id, &key.state]));
                    table.print(cx.out, "No keys.")
                })
            }
            Keyring::Rotate { full, prepublish, .. } => {
                ensure!(prepublish.is_none(), "drover does not support publishing a root key ahead of its use");
                let made = client.put("/v1/operator/keyring/rotate", Value::Null).flag("full", full).value()?;
                cx.done(format_args!("The active root key is {}.", made["Key"]["KeyID"].as_str().unwrap_or_default()))
            }
            Keyring::Remove { id, force } => {
                client.delete(path!("/v1/operator/keyring/key/{}", id)).flag("force", force).send()?;
                cx.done(format_args!("The root key {id} is removed."))
            }
        }
    }
}
