//! The standard task hooks. `standard` gives their order.

mod api_socket;
mod artifacts;
mod consul_token;
mod credentials;
mod identity;
mod payload;
mod secrets;
mod templates;
mod vault;

use std::time::Duration;

pub(crate) use self::api_socket::ApiSocketHook;
pub use self::api_socket::TaskApi;
pub use self::artifacts::ArtifactConfig;
pub(crate) use self::artifacts::ArtifactsHook;
pub(crate) use self::consul_token::ConsulTokenHook;
pub(crate) use self::identity::IdentityHook;
pub(crate) use self::payload::PayloadHook;
pub(crate) use self::secrets::SecretsHook;
pub(crate) use self::templates::TemplatesHook;
pub(crate) use self::vault::VaultHook;

/// How long a batch task waits for a missing input before it fails. A service waits for ever.
const BATCH_WAIT_MAX: Duration = Duration::from_secs(15 * 60);
