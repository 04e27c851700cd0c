//! A typed, blocking client of drover's HTTP API. Requests and answers are the types of [`wire`].
//!
//! ```no_run
//! use drover_client::{Client, Config};
//!
//! let client = Client::new(Config { token: std::env::var("DROVER_TOKEN").ok(), ..Config::default() })?;
//! for job in client.jobs().list().prefix("web").send()? {
//!     println!("{} is {}", job.id, job.state.status);
//! }
//! # Ok::<(), drover_client::Error>(())
//! ```
//!
//! [`Client`] has a method for each resource, and each resource a method for each endpoint. A read is a [`Query`] and
//! a write is a [`WriteRequest`]. Neither does anything until it is sent, so options can be added first.
//!
//! # Writing
//!
//! ```no_run
//! use drover_client::wire::submit::StopJobQuery;
//!
//! # let client = drover_client::Client::new(Default::default())?;
//! let purge = StopJobQuery { purge: true, ..Default::default() };
//! let receipt = client.in_namespace("shop").job("web").stop().with(purge).send()?;
//! println!("evaluation {:?}", receipt.eval_id);
//! # Ok::<(), drover_client::Error>(())
//! ```
//!
//! # Waiting for a change
//!
//! ```no_run
//! use std::time::Duration;
//! use drover_client::wire::job::JobStatus;
//!
//! # let client = drover_client::Client::new(Default::default())?;
//! let query = client.job("report").get();
//! let mut index = 0;
//! while query.next_change(&mut index, Duration::from_secs(30))?.state.status != JobStatus::Dead {}
//! # Ok::<(), drover_client::Error>(())
//! ```
//!
//! # Streams
//!
//! ```no_run
//! use drover_client::wire::fs::LogStream;
//!
//! # let client = drover_client::Client::new(Default::default())?;
//! for alloc in client.job("web").allocs().send()? {
//!     let mut log = client.alloc(alloc.id).log("server", LogStream::Stderr).read(Some(4096), false)?;
//!     std::io::copy(&mut log, &mut std::io::stdout())?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! See also [`Client::events`] and [`ExecRequest`].
//!
//! The client runs a thread of its own for its connections, and must not be called from async code.
//!
//! | Module | Job |
//! |---|---|
//! | `client`, `address` | [`Config`], and sending one HTTP request |
//! | `request`, `response` | Options, blocking queries, and decoding |
//! | [`resources`] | The endpoints, by resource |
//! | `files`, `frames` | Files and logs, and reading on after a broken stream |
//! | `events`, `exec` | The event stream, and commands in tasks |
//! | `raw` | Requests that are spelt out by hand |
//! | `error` | What can go wrong |

mod address;
mod client;
mod error;
mod events;
mod exec;
mod files;
mod frames;
mod raw;
mod request;
pub mod resources;
mod response;

pub use drover_http::{ClientTls, HeaderMap, HeaderName, HeaderValue, Method, Proxies, StatusCode};
pub use {drover_model as model, drover_wire as wire};

pub use self::address::{Address, AddressError, DEFAULT_ADDRESS};
pub use self::client::{Client, Config};
pub use self::error::{Error, Optional, Result};
pub use self::events::{EventStream, StreamedEvent};
pub use self::exec::{ExecReceiver, ExecRequest, ExecSender};
pub use self::files::RemoteFile;
pub use self::raw::RawRequest;
pub use self::request::{Query, WriteRequest, escape};
pub use self::response::{Download, Response};
