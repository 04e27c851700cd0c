//! fleet's API, under `/fleet/v1`. fleet leaves out whatever is empty.

use std::collections::BTreeMap;

use drover_model::job::{Texts, UnitState};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::or_empty;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FleetPageQuery {
    #[serde(rename = "nextPageToken", skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    pub name: String,
    pub desired_state: UnitState,
    /// Absent for a global unit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_state: Option<UnitState>,
    #[serde(rename = "machineID", skip_serializing_if = "Option::is_none")]
    pub machine_id: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub options: Vec<UnitOption>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnitOption {
    pub section: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnitPage {
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub units: Vec<Unit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
}

/// Creates a unit, replaces its options, or changes its desired state.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UnitRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `inactive`, `loaded` or `launched`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_state: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    pub options: Vec<UnitOption>,
    /// The file that the options were read from, so that `why` can cite its lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<UnitSource>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnitSource {
    pub name: String,
    pub text: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UnitStateQuery {
    #[serde(rename = "nextPageToken", skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
    #[serde(rename = "unitName", skip_serializing_if = "Option::is_none")]
    pub unit_name: Option<String>,
    #[serde(rename = "machineID", skip_serializing_if = "Option::is_none")]
    pub machine_id: Option<String>,
}

/// How a unit stands on one machine, in systemd's terms.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SystemdState {
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hash: String,
    #[serde(rename = "machineID")]
    pub machine_id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub systemd_load_state: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub systemd_active_state: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub systemd_sub_state: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SystemdStatePage {
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub states: Vec<SystemdState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub id: String,
    #[serde(rename = "primaryIP", default, skip_serializing_if = "String::is_empty")]
    pub primary_ip: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "or_empty")]
    pub metadata: Texts,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachinePage {
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub machines: Vec<Machine>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_page_token: Option<String>,
}

/// One change to a machine's metadata, in the style of JSON Patch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MetadataPatch {
    /// `add`, `replace` or `remove`.
    pub op: String,
    /// `/ID/metadata/KEY`.
    pub path: String,
    /// A string, as fleet's manual has it, or `{"value": STRING}`, which is all that fleet took.
    #[serde(default)]
    pub value: serde_json::Value,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JournalQuery {
    /// 10 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<u64>,
    /// One of journalctl's formats. `short` if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub follow: bool,
}

/// The body of every refusal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FleetErrorBody {
    pub error: FleetError,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FleetError {
    pub code: u16,
    pub message: String,
}

/// The API's description, in the form of Google's discovery documents.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Discovery {
    pub kind: String,
    pub discovery_version: String,
    pub protocol: String,
    pub id: String,
    pub name: String,
    pub version: String,
    pub title: String,
    pub base_path: String,
    pub service_path: String,
    #[serde(deserialize_with = "or_empty")]
    pub resources: BTreeMap<String, DiscoveryResource>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiscoveryResource {
    #[serde(deserialize_with = "or_empty")]
    pub methods: BTreeMap<String, DiscoveryMethod>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiscoveryMethod {
    pub id: String,
    pub http_method: String,
    pub path: String,
    #[serde(deserialize_with = "or_empty")]
    pub parameters: BTreeMap<String, DiscoveryParameter>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiscoveryParameter {
    #[serde(rename = "type")]
    pub kind: String,
    pub location: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub required: bool,
}
