//! The requests and records of `/fleet/v1`.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use drover_model::job::{UnitOption, UnitState};
use drover_unit::UnitName;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::client::{Client, decode, path};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Unit {
    pub name: String,
    pub desired_state: UnitState,
    /// A global unit has none.
    pub current_state: Option<UnitState>,
    #[serde(rename = "machineID")]
    pub machine: Option<String>,
    options: Vec<BTreeMap<String, String>>,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct State {
    pub name: String,
    pub hash: String,
    #[serde(rename = "machineID")]
    pub machine: String,
    pub systemd_load_state: String,
    pub systemd_active_state: String,
    pub systemd_sub_state: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct Machine {
    pub id: String,
    #[serde(rename = "primaryIP")]
    pub ip: String,
    pub metadata: BTreeMap<String, String>,
}

impl Unit {
    pub(crate) fn find(client: &Client, name: &UnitName) -> Result<Option<Self>> {
        client.get(path!("/fleet/v1/units/{}", name)).find()
    }

    /// The unit that a command's argument names.
    pub(crate) fn named(client: &Client, argument: &str) -> Result<Self> {
        let name = UnitName::from_argument(argument)?;
        Self::find(client, &name)?.with_context(|| format!("there is no unit {name}"))
    }

    pub(crate) fn is_global(&self) -> bool {
        self.current_state.is_none()
    }

    pub(crate) fn options(&self) -> Vec<UnitOption> {
        let option = |fields: &BTreeMap<String, String>| {
            let [section, name, value] =
                ["section", "name", "value"].map(|key| fields.get(key).cloned().unwrap_or_default());
            UnitOption { section, name, value }
        };
        self.options.iter().map(option).collect()
    }

    pub(crate) fn description(&self) -> Option<String> {
        let describes = |option: &UnitOption| option.section == "Unit" && option.name == "Description";
        self.options().into_iter().rfind(describes).map(|option| option.value)
    }
}

pub(crate) fn set_state(client: &Client, name: &str, state: UnitState) -> Result<()> {
    client.put(path!("/fleet/v1/units/{}", name), json!({ "desiredState": state })).send()
}

/// Every page of a list.
fn all<T: DeserializeOwned>(client: &Client, path: &str, field: &str, unit: Option<&str>) -> Result<Vec<T>> {
    let (mut items, mut token) = (Vec::new(), None);
    loop {
        let mut page = client.get(path).maybe("unitName", unit).maybe("nextPageToken", token).value()?;
        items.extend(decode::<Option<Vec<T>>>(page[field].take())?.into_iter().flatten());
        token = page["nextPageToken"].as_str().map(str::to_owned);
        if token.is_none() {
            return Ok(items);
        }
    }
}

pub(crate) fn units(client: &Client) -> Result<Vec<Unit>> {
    all(client, "/fleet/v1/units", "units", None)
}

pub(crate) fn states(client: &Client, unit: Option<&str>) -> Result<Vec<State>> {
    all(client, "/fleet/v1/state", "states", unit)
}

pub(crate) fn machines(client: &Client) -> Result<Vec<Machine>> {
    all(client, "/fleet/v1/machines", "machines", None)
}

/// The machines' addresses, by id.
pub(crate) struct Addresses(BTreeMap<String, String>);

impl Addresses {
    /// A token for units may not cover machines. They are then shown by id alone.
    pub(crate) fn read(client: &Client) -> Self {
        Self(machines(client).into_iter().flatten().map(|machine| (machine.id, machine.ip)).collect())
    }

    /// As in `1a2b3c4d.../192.0.2.1`.
    pub(crate) fn label(&self, id: &str, full: bool) -> String {
        let address = self.0.get(id).filter(|ip| !ip.is_empty()).map(|ip| format!("/{ip}"));
        short_id(id, full) + &address.unwrap_or_default()
    }
}

pub(crate) fn short_id(id: &str, full: bool) -> String {
    if full { id.to_owned() } else { format!("{id:.8}...") }
}
