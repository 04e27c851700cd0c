//! The `docker` driver: a container, held by Docker or by a daemon that speaks its API.
//!
//! The driver touches only containers that carry this node's label, and only images that it fetched, so several agents
//! can share a daemon. An attempt passes through `spec`, `launch` and `monitor`.
//!
//! | Module | Holds |
//! |---|---|
//! | `driver` | [`DockerDriver`]: runs attempts, and adopts the containers of an earlier agent |
//! | `spec` | A task to the request for its container, once the node is seen to allow all that it asks for |
//! | `pins` | Keeps a task from swapping the source of a mount after it was checked |
//! | `image_getter` | Gets a task's image, for its start or ahead of it |
//! | `launch` | Creates the container |
//! | `monitor` | Starts the container, follows it to its end and removes it |
//! | `pause` | The second container through which a task joins its group's network |
//! | `image` | Names of images, pulls, credentials, and the removal of unused images |
//! | `networks` | A Docker network for each namespace |
//! | `helper` | [`helper_main`]: programs that relay output and stop a container while the agent is away |
//! | `logs` | Copies output from Docker's own log, for a container without a relay |
//! | `exec`, `stats` | Commands inside a container, and what it has used |
//! | `daemon` | The driver's fingerprint, and the removal of stray containers |
//! | `context`, `handle` | What all tasks share in memory, and what one task has |
//! | `record`, `store` | What is kept across restarts of the agent |
//! | `client`, `state`, `labels` | Docker's API, a container's state in it, and the labels by which the node knows its own containers |

mod client;
mod context;
mod daemon;
mod driver;
mod exec;
mod handle;
mod helper;
mod image;
mod image_getter;
mod labels;
mod launch;
mod logs;
mod monitor;
mod networks;
mod pause;
mod pins;
mod record;
mod spec;
mod state;
mod stats;
mod store;

pub use driver::{DockerDriver, DockerSettings};
pub use helper::helper_main;

/// The hidden command of the `drover` program that calls [`helper_main`].
const HELPER_COMMAND: &str = "docker-helper";
