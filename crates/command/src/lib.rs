//! What every command of the command line is built from. It knows no command itself.
//!
//! | Module | Job |
//! |---|---|
//! | `context` | The [`Context`] that a command is given, and how a command ends |
//! | `connection` | The flags and variables that name an agent, turned into a client |
//! | `error` | Errors as the user sees them |
//! | `flags` | Kinds of flag that many commands have |
//! | `format`, `template` | `-json`, `-t`, `-verbose` and paging |
//! | `input`, [`files`] | The files that commands read and write |
//! | [`find`] | From a typed name, or the start of an id, to a record |
//! | [`describe`] | Words for the state of jobs and allocations |
//! | [`explain`] | Prints why a job is not running |
//! | [`ports`] | Finds the published ports that do not answer |
//! | [`saved_token`] | The token that a development agent leaves for other commands |

mod connection;
mod context;
pub mod describe;
mod error;
pub mod explain;
pub mod files;
pub mod find;
mod flags;
mod format;
mod input;
pub mod ports;
pub mod saved_token;
mod template;

pub use self::connection::{Connection, TlsFlags, env_var, local_client, nomad_client};
pub use self::context::{Context, DONE, NOT_RUNNING, Outcome, Run};
pub use self::describe::word;
pub use self::error::{Reported, api_error, with_advice};
pub use self::find::FoundJob;
pub use self::flags::{ColourFlags, Switch, key_and_value};
pub use self::format::{Detail, Format, Listing};
pub use self::input::{read_spec, read_text};
pub use self::template::{Template, random_bytes};
