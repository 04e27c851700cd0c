//! What a node does to prepare an allocation and its tasks, as ordered lists of hooks.
//!
//! An [`AllocHook`] sets up what a group shares, before each start of any of its tasks. A [`TaskHook`] prepares one task
//! before its first start, and then keeps what it has made up to date. Each hook is built from only what it needs, and
//! hands over what it adds as [`AllocAdditions`] or [`TaskAdditions`]. [`TaskEnv`] turns those and the job into what a
//! driver gets. No hook knows the runner or the lifecycle.
//!
//! | Module | Holds |
//! |---|---|
//! | `allocation` | An [`Allocation`] as a node runs it |
//! | `env` | [`AllocRef`] and [`TaskRef`], and from them a task's variables, user and [`drover_driver::TaskConfig`] |
//! | `hook` | The two traits, and [`Hooks`], which runs them in order |
//! | `standard` | The lists that an agent runs |
//! | `alloc_hooks` | Secret directories, volumes, the network, a sticky disk's data, Consul logouts |
//! | `task_hooks` | Identities, Vault, Consul tokens, the API socket, secrets, the payload, artifacts, templates |
//! | `changes` | What `change_mode` asks of a running task |
//! | `inputs` | The watches behind templates and `secret` blocks |
//! | `consul` | The node's Consul agent, and logins to it |
//! | `description` | The node's description, as the servers are told it |
//! | `interfaces` | The machine's addresses |
//! | `time` | Randomness and waits |

mod alloc_hooks;
mod allocation;
mod changes;
mod consul;
mod description;
mod env;
mod hook;
mod inputs;
mod interfaces;
mod standard;
mod task_hooks;
mod time;

pub use self::alloc_hooks::{probe_ports, send_sticky_disk};
pub use self::allocation::{Allocation, Placement};
pub use self::changes::{Changes, Lease};
pub use self::consul::{ConsulAgent, ConsulLogin, LoginError};
pub use self::description::NodeDescription;
pub use self::env::{
    AllocAdditions, AllocRef, EnvBuilder, EnvConfig, EnvError, MountError, TaskAdditions, TaskEnv, TaskRef,
    TrustedNamespaces, UnavailableVolume, VolumeSource,
};
pub use self::hook::{
    AllocHook, HookError, HookEvent, HookOptions, Hooks, HooksBuilder, TaskContext, TaskHook, run_change_script,
};
pub use self::interfaces::{InterfaceAddress, interface_addresses};
pub use self::standard::{StandardConfig, standard};
pub use self::task_hooks::{ArtifactConfig, TaskApi};
pub use self::time::{Backoff, Random};
