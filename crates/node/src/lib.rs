//! Runs drover's allocations on one machine.
//!
//! The node knows nothing of Raft, the scheduler or HTTP, and no driver by name. Assignments and calls come from an
//! uplink, and its description and reports go back there. All else that it uses is in its [`Dependencies`].
//!
//! Each module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | `node` | Puts the parts together, and runs them |
//! | `calls` | Answers users: logs, files, `exec`, signals, restarts, stats |
//! | `disk_monitor`, `gc` | Free the disk, from running and from finished allocations |
//! | `manager` | Gives each assigned allocation a runner, admits it, and collects it |
//! | `alloc_runner` | Runs one allocation's hooks and tasks |
//! | `services` | Registers services, and runs their checks |
//! | `heartbeat_stop` | `stop_on_client_after` |
//! | `meta`, `store` | What outlasts the agent |
//! | `lifecycle`, `admission` | Pure decisions: what tasks do next, and whether an allocation may start |
//! | `fingerprint` | The machine's attributes, capacity and load |
//! | `simulate` | Nodes that start no process, for `drover simulate` |

mod admission;
mod alloc_runner;
mod calls;
mod config;
mod disk_monitor;
mod fingerprint;
mod gc;
mod heartbeat_stop;
mod lifecycle;
mod manager;
mod meta;
mod node;
mod services;
mod simulate;
mod store;
#[cfg(test)]
mod tests;

pub use self::config::{Config, Dependencies, GcConfig};
pub use self::fingerprint::{FingerprintError, HostNetwork, MachineConfig, fingerprint};
pub use self::heartbeat_stop::{BootClock, SystemBootClock};
pub use self::node::{Node, start};
pub use self::simulate::{SimulatedNode, simulate};
pub use self::store::{Journal, StoreError, open_journal};
