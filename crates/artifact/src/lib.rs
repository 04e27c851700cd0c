//! Fetches and unpacks artifacts.
//!
//! [`fetch`] downloads one into a [`Staging`] directory that no task can reach, checks and unpacks it there, and only
//! then moves it into the task's directory. No error quotes the source, which may hold credentials.
//!
//! | Module | Job |
//! |---|---|
//! | `request` | [`Request`]: an `artifact` block with everything resolved |
//! | `fetch` | One attempt, from download to delivery |
//! | `http`, `s3`, `git` | The three getters. `sigv4` signs for `s3`. |
//! | `netrc` | The logins in the agent's `.netrc` |
//! | `checksum` | Checks a download, and reads lists of sums |
//! | `unpack` | tar, zip and their compressions |
//! | `tree` | Builds and moves trees of files, within limits and without following links |
//! | `staging`, `error` | The directory of one attempt, and what can go wrong |

mod checksum;
mod error;
mod fetch;
mod git;
mod http;
mod netrc;
mod request;
mod s3;
mod sigv4;
mod staging;
mod tree;
mod unpack;

pub use self::error::ArtifactError;
pub use self::fetch::fetch;
pub use self::netrc::Netrc;
pub use self::request::{Destination, Owner, Request, split_destination};
pub use self::s3::{AgentS3, NoKeys};
pub use self::staging::Staging;
