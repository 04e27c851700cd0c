//! Looking units and machines up.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use drover_client::Client;
use drover_model::NodeId;
use drover_model::job::{UnitOption, UnitState};
use drover_unit::UnitName;
use drover_wire::fleet::{Unit, UnitRequest};

pub(crate) fn find_unit(client: &Client, name: &UnitName) -> Result<Option<Unit>> {
    Ok(client.fleet().unit(name.as_str()).find()?)
}

/// The unit that a command's argument names.
pub(crate) fn named_unit(client: &Client, argument: &str) -> Result<Unit> {
    let name = UnitName::from_argument(argument)?;
    find_unit(client, &name)?.with_context(|| format!("there is no unit {name}"))
}

pub(crate) fn is_global(unit: &Unit) -> bool {
    unit.current_state.is_none()
}

/// A unit's options, in the form that `drover_unit` takes.
pub(crate) fn options(unit: &Unit) -> Vec<UnitOption> {
    let options = unit.options.iter().cloned();
    options.map(|option| UnitOption { section: option.section, name: option.name, value: option.value }).collect()
}

pub(crate) fn description(unit: &Unit) -> Option<&str> {
    let option = unit.options.iter().rfind(|option| option.section == "Unit" && option.name == "Description");
    option.map(|option| option.value.as_str())
}

pub(crate) fn set_state(client: &Client, name: &str, state: UnitState) -> Result<()> {
    let request = UnitRequest { desired_state: Some(state.to_string()), ..UnitRequest::default() };
    client.fleet().put_unit(name, &request).send()?;
    Ok(())
}

/// A node's id as fleet writes it.
pub(crate) fn machine_id(node: NodeId) -> String {
    node.to_string().replace('-', "")
}

/// The machines' addresses, by id.
pub(crate) struct Addresses(BTreeMap<String, String>);

impl Addresses {
    /// A token for units may not cover machines. They are then shown by id alone.
    pub(crate) fn read(client: &Client) -> Self {
        let machines = client.fleet().machines().unwrap_or_default();
        Self(machines.into_iter().map(|machine| (machine.id, machine.primary_ip)).collect())
    }

    /// As in `1a2b3c4d.../192.0.2.1`.
    pub(crate) fn label(&self, id: &str, full: bool) -> String {
        let address = self.0.get(id).filter(|ip| !ip.is_empty()).map(|ip| format!("/{ip}"));
        machine_label(id, full) + &address.unwrap_or_default()
    }
}

pub(crate) fn machine_label(id: &str, full: bool) -> String {
    if full { id.to_owned() } else { format!("{id:.8}...") }
}
