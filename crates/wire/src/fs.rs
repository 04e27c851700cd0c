//! An allocation's files and logs.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::encoding::string_enum;
use crate::{Base64, Time};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PathQuery {
    /// Within the allocation's directory. Its root if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FileInfo {
    pub name: String,
    pub is_dir: bool,
    pub size: u64,
    /// As Go writes it: `drwxr-xr-x`.
    pub file_mode: String,
    pub mod_time: Time,
}

string_enum! {
    /// The end of a file from which an offset counts.
    #[derive(Default)]
    pub enum Origin {
        #[default]
        Start = "start",
        End = "end",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReadQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub origin: Origin,
    pub offset: u64,
    /// At most this many bytes. Zero or less is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<i64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StreamQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub origin: Origin,
    pub offset: u64,
    /// True if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow: Option<bool>,
}

string_enum! {
    pub enum LogStream {
        Stdout = "stdout",
        Stderr = "stderr",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogsQuery {
    pub task: String,
    /// Required.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none", deserialize_with = "log_stream")]
    pub stream: Option<LogStream>,
    #[serde(default)]
    pub origin: Origin,
    #[serde(default)]
    pub offset: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follow: bool,
    /// Send the bytes themselves, and not frames.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plain: bool,
}

/// An unknown stream counts as none, since the server refuses both in the same words.
fn log_stream<'de, D: Deserializer<'de>>(from: D) -> Result<Option<LogStream>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|word| word.parse().ok()))
}

/// A piece of a file or of a log. A frame with no fields is a heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct StreamFrame {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_event: Option<String>,
}
