//! A client of Vault's HTTP API. It has no token of its own: every secret is read with a task's.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | [`Vault`] and [`Session`]: the address, the token and the errors of every call |
//! | `auth` | [`Login`]: exchanges a workload identity for a token |
//! | `read` | Reads, writes and lists secrets, in either version of the KV store |
//! | `secret` | [`Secret`]: what a response says of its own lifetime. It does no I/O. |
//! | `lease` | Renews and revokes tokens and leases |

mod auth;
mod client;
mod lease;
mod read;
mod secret;

pub use self::auth::Login;
pub use self::client::{Session, Vault, VaultConfig, VaultConfigError, VaultError};
pub use self::read::SecretRead;
pub use self::secret::Secret;
