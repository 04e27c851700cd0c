//! Running a command in a task, over a websocket.

use drover_model::AllocId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Base64;
use crate::encoding::blank;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecQuery {
    pub task: String,
    /// A JSON array of strings. Required.
    #[serde(default)]
    pub command: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tty: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ActionQuery {
    pub action: String,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub alloc_id: Option<AllocId>,
    /// The spelling that Nomad's command line uses for `alloc_id`.
    #[serde(
        rename = "allocID",
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "blank::deserialize"
    )]
    pub nomad_alloc_id: Option<AllocId>,
    pub task: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tty: bool,
}

/// The first frame of a websocket that was opened with `ws_handshake`, since a browser cannot send a token in a header.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Handshake {
    /// Always 1.
    pub version: u32,
    #[serde(default)]
    pub auth_token: String,
}

/// A frame from the user. One with no fields is a heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecInput {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<ExecData>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tty_size: Option<TtySize>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecData {
    #[serde(default, skip_serializing_if = "Base64::is_empty")]
    pub data: Base64,
    /// The stream ends after this data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub close: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TtySize {
    #[serde(default)]
    pub height: u16,
    #[serde(default)]
    pub width: u16,
}

/// A frame from the task. One with no fields is a heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecOutput {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout: Option<ExecOutputData>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<ExecOutputData>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<ExecResult>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecOutputData {
    #[serde(default)]
    pub data: Base64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExecResult {
    #[serde(default)]
    pub exit_code: i32,
}
