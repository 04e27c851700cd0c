//! Errors as the user sees them.

use std::io::ErrorKind;

use drover_client::{AddressError, Error};

/// A failure that has been shown in full already.
#[derive(Debug, thiserror::Error)]
#[error("see the messages above")]
pub struct Reported;

/// The failed request behind an error, if there is one.
pub fn api_error(error: &anyhow::Error) -> Option<&Error> {
    error.downcast_ref()
}

/// The error with its causes, and what to do about it if the agent could not be reached.
pub fn with_advice(error: &anyhow::Error) -> String {
    // A stream that could not be reopened has the request's error inside an I/O error.
    let in_stream = || error.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref();
    match api_error(error).or_else(in_stream) {
        Some(Error::Address(AddressError::UserName)) => format!("{error:#}; use DROVER_TOKEN"),
        Some(Error::Unreachable { url, cause }) => {
            let advice = match cause.io_kind() {
                _ if matches!(cause.tls(), Some(rustls::Error::InvalidCertificate(_))) => {
                    "Set DROVER_CACERT to the file of the cluster's certificate authority, and use a name that its certificate has."
                }
                _ if cause.tls().is_some() => {
                    "If the agent does not use TLS on that address, write http:// in DROVER_ADDR."
                }
                ErrorKind::ConnectionRefused => {
                    "Start one with `drover agent -dev`, or set DROVER_ADDR to where yours listens."
                }
                ErrorKind::Other if !url.starts_with("https:") => {
                    "Check DROVER_ADDR. Beyond loopback, agents want https://."
                }
                _ => "Check DROVER_ADDR, and that the agent is running.",
            };
            format!("{error:#}\n{advice}")
        }
        _ => format!("{error:#}"),
    }
}
