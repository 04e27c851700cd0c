//! The HTTP client of drover's agent and command line: HTTP/1.1 over TCP, TLS or a Unix socket, with a connection pool.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | [`Client`] and its [`Options`]: sends requests, directly or through a proxy |
//! | [`blocking`] | The same client for programs without a runtime |
//! | `connect` | Opens the pool's connections |
//! | `access` | [`NetworkAccess`]: which addresses a job may have the node connect to, and from where |
//! | `proxy` | [`Proxies`]: `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` |
//! | `tls` | [`ClientTls`]: authorities and client certificates, from PEM files |
//! | `verifier`, `nist_p521` | Judges a server's certificate; the one curve that `ring` lacks |
//! | `body`, `error` | Response bodies, and what can go wrong |
//!
//! It is built on `hyper-util` and not on `reqwest`, which cannot connect from another network namespace or expect
//! another name in a certificate, and which rewrites the `.` and `..` that a job's id or a key may hold.
//!
//! No redirect is followed here. A caller that follows one sends a new request, which is checked like the first.

mod access;
pub mod blocking;
mod body;
mod client;
mod connect;
mod error;
mod nist_p521;
mod proxy;
mod tls;
mod verifier;

pub use hyper::http::{self, HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header};

pub use self::access::{CLOUD_METADATA, InternalSubnets, NetworkAccess};
pub use self::body::Body;
pub use self::client::{Client, Options, host_and_port};
pub use self::connect::Connection;
pub use self::error::Error;
pub use self::proxy::Proxies;
pub use self::tls::{ClientTls, ClientTlsError, certificate_pem, is_server_name, read_pem};
pub use self::verifier::connection_failure;
