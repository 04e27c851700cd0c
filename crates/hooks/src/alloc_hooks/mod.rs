//! The standard allocation hooks. `standard` gives their order.

mod cleanup;
mod migrate;
mod network;
mod volumes;

pub(crate) use self::cleanup::{ConsulLogoutHook, SecretDirsHook};
pub(crate) use self::migrate::MigrateHook;
pub use self::migrate::send_sticky_disk;
pub(crate) use self::network::NetworkHook;
pub use self::network::probe_ports;
pub(crate) use self::volumes::VolumesHook;
