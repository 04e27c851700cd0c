//! A volume's file, read into the API's form.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::Result;
use drover_hcl::{Attribute, Body, Diagnostic, Name};
use drover_wire::volume::{RequestedCapability, VolumeConstraint, VolumeSpec};

const BLOCKS: [&str; 3] = ["capability", "constraint", "parameters"];

pub(super) fn read(file: &Body) -> Result<VolumeSpec, Diagnostic> {
    let mut file = file.clone();
    for attribute in file.attributes.extract_if(.., |attribute| BLOCKS.iter().any(|kind| attribute.name.is(kind))) {
        file.blocks.extend(attribute.to_blocks(0)?);
    }
    let mut take = |key: &str| {
        file.attributes.extract_if(.., |attribute| attribute.name.is(key)).last().map(|attribute| attribute.value)
    };
    if let Some(kind) = take("type")
        && kind.text()?.plain() != "host"
    {
        return Err(Diagnostic::error(kind.span, "drover supports only volumes of the type \"host\""));
    }
    // No plugin uses a size, so the server is told only that there is one, and warns of it.
    let has_size = [take("capacity_min"), take("capacity_max"), take("capacity")].iter().any(Option::is_some);
    let keys =
        Keys::new(&file.attributes, &["id", "name", "namespace", "plugin_id", "node_id", "node_pool", "host_path"])?;
    let mut volume = VolumeSpec {
        id: keys.get("id")?,
        name: keys.get("name")?,
        namespace: keys.get("namespace")?,
        plugin_id: keys.get("plugin_id")?,
        node_id: keys.get("node_id")?,
        node_pool: keys.get("node_pool")?,
        host_path: keys.get("host_path")?,
        requested_capacity_min_bytes: has_size.into(),
        ..VolumeSpec::default()
    };
    for block in &file.blocks {
        let attributes = &block.body.attributes;
        match (block.kind.text.to_ascii_lowercase().as_str(), block.body.blocks.first()) {
            (_, Some(inner)) => return Err(unknown(&inner.kind, &[])),
            ("capability", _) => {
                let keys = Keys::new(attributes, &["access_mode", "attachment_mode"])?;
                let access_mode = keys.get("access_mode")?;
                volume
                    .requested_capabilities
                    .push(RequestedCapability { access_mode, attachment_mode: keys.get("attachment_mode")? });
            }
            ("constraint", _) => {
                let keys = Keys::new(attributes, &["attribute", "operator", "value"])?;
                volume.constraints.push(VolumeConstraint {
                    l_target: keys.get("attribute")?.unwrap_or_default(),
                    operand: keys.get("operator")?,
                    r_target: keys.get("value")?.unwrap_or_default(),
                });
            }
            ("parameters", _) => {
                for Attribute { name, value } in attributes {
                    volume.parameters.insert(name.text.clone(), value.text()?.plain());
                }
            }
            _ => return Err(unknown(&block.kind, &BLOCKS)),
        }
    }
    Ok(volume)
}

/// The attributes of one block, all of which have known names.
struct Keys<'a>(&'a [Attribute]);

impl<'a> Keys<'a> {
    fn new(attributes: &'a [Attribute], known: &[&'static str]) -> Result<Self, Diagnostic> {
        match attributes.iter().find(|attribute| !known.iter().any(|key| attribute.name.is(key))) {
            Some(attribute) => Err(unknown(&attribute.name, known)),
            None => Ok(Self(attributes)),
        }
    }

    /// An empty text counts as absent, as it does in the API.
    fn get<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>, Diagnostic> {
        let Some(Attribute { value, .. }) = self.0.iter().rfind(|attribute| attribute.name.is(key)) else {
            return Ok(None);
        };
        let text = Some(value.text()?.plain()).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|error: T::Err| Diagnostic::error(value.span, error.to_string())))
            .transpose()
    }
}

fn unknown(name: &Name, known: &[&'static str]) -> Diagnostic {
    Diagnostic::error(name.span, format!("a volume has no `{}` here", name.text))
        .suggest(&name.text, known.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_read_from_hcl_or_json() {
        for text in [
            "name = \"a\"\ncapability { attachment_mode = \"b\" }\nparameters = { Mode = 1 }",
            r#"{"Name": "a", "capability": [{"ATTACHMENT_MODE": "b"}], "Parameters": {"Mode": "1"}}"#,
        ] {
            let mut sources = drover_hcl::Sources::default();
            let file = sources.add("volume", text);
            let volume = read(&drover_hcl::read(&sources, file).body).unwrap();
            assert_eq!(volume.name.as_deref(), Some("a"));
            assert_eq!(volume.requested_capabilities[0].attachment_mode.as_deref(), Some("b"));
            assert_eq!(volume.parameters["Mode"], "1");
        }
    }
}
