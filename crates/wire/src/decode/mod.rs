//! Reads requests as leniently as Nomad does, for the server's side of the contract.

pub mod json_body;
pub mod parameters;
mod unique_keys;

use std::fmt::Display;

/// Why a request is refused. The text is meant for its sender.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the body is not a JSON object: {cause}")]
    NotAnObject { cause: String },
    #[error("the body needs the field `{0}`")]
    MissingField(&'static str),
    /// The field asks for something that the endpoint does not do.
    #[error("drover does not support the field {0:?} here")]
    UnsupportedField(String),
    #[error("`{name}`: {cause}")]
    InvalidField { name: &'static str, cause: String },
    #[error("the parameter `{0}` is required")]
    MissingParameter(&'static str),
    #[error("`{name}={text}`: {cause}")]
    InvalidParameter { name: &'static str, text: String, cause: String },
    /// A decoder's own message, which names the field where that helps.
    #[error("{message}")]
    Custom { message: String },
}

impl serde::de::Error for DecodeError {
    fn custom<T: Display>(message: T) -> Self {
        Self::Custom { message: message.to_string() }
    }

    fn missing_field(name: &'static str) -> Self {
        Self::MissingField(name)
    }
}

type Result<T, E = DecodeError> = std::result::Result<T, E>;
