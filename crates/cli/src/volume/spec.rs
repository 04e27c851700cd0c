//! A volume's file, read into the API's form.

use drover_hcl::{Attribute, Body, Diagnostic, Name};
use serde_json::{Value, json};

use crate::records::Texts;

/// The keys of a volume's file, each with its name in the API.
type Keys = [(&'static str, &'static str)];

const VOLUME: &Keys = &[
    ("id", "ID"),
    ("name", "Name"),
    ("namespace", "Namespace"),
    ("plugin_id", "PluginID"),
    ("node_id", "NodeID"),
    ("node_pool", "NodePool"),
    ("host_path", "HostPath"),
];
const CAPABILITY: &Keys = &[("access_mode", "AccessMode"), ("attachment_mode", "AttachmentMode")];
const CONSTRAINT: &Keys = &[("attribute", "LTarget"), ("operator", "Operand"), ("value", "RTarget")];

pub(crate) fn read(file: &Body) -> Result<Value, Diagnostic> {
    const BLOCKS: [&str; 3] = ["capability", "constraint", "parameters"];
    let mut file = file.clone();
    for attribute in file.attributes.extract_if(.., |each| BLOCKS.iter().any(|kind| each.name.is(kind))) {
        file.blocks.extend(attribute.to_blocks(0)?);
    }
    let mut take = |key: &str| file.attributes.extract_if(.., |each| each.name.is(key)).last().map(|each| each.value);
    if let Some(kind) = take("type")
        && kind.text()?.plain() != "host"
    {
        return Err(Diagnostic::error(kind.span, "drover supports only volumes of the type \"host\""));
    }
    // No plugin heeds a size, so the server is told only that there is one, and warns of it.
    let sized = [take("capacity_min"), take("capacity_max"), take("capacity")].iter().any(Option::is_some);
    let mut parameters = Vec::new();
    let (mut volume, mut capabilities, mut constraints) = (object(&file.attributes, VOLUME)?, Vec::new(), Vec::new());
    for block in &file.blocks {
        match (block.kind.text.to_ascii_lowercase().as_str(), block.body.blocks.first()) {
            (_, Some(inner)) => return Err(unknown(&inner.kind, [])),
            ("capability", _) => capabilities.push(object(&block.body.attributes, CAPABILITY)?),
            ("constraint", _) => constraints.push(object(&block.body.attributes, CONSTRAINT)?),
            ("parameters", _) => parameters.extend(block.body.attributes.iter().cloned()),
            _ => return Err(unknown(&block.kind, BLOCKS)),
        }
    }
    let parameters = parameters.iter().map(|each| Ok((each.name.text.clone(), each.value.text()?.plain())));
    volume["Parameters"] = json!(parameters.collect::<Result<Texts, Diagnostic>>()?);
    (volume["RequestedCapabilities"], volume["Constraints"]) = (capabilities.into(), constraints.into());
    volume["RequestedCapacityMinBytes"] = u8::from(sized).into();
    Ok(volume)
}

fn object(attributes: &[Attribute], keys: &Keys) -> Result<Value, Diagnostic> {
    let mut object = json!({});
    for Attribute { name, value } in attributes {
        let field = keys.iter().find(|(key, _)| name.is(key));
        let (_, field) = field.ok_or_else(|| unknown(name, keys.iter().map(|(key, _)| *key)))?;
        object[field] = value.text()?.plain().into();
    }
    Ok(object)
}

fn unknown(name: &Name, known: impl IntoIterator<Item = &'static str>) -> Diagnostic {
    Diagnostic::error(name.span, format!("a volume has no `{}` here", name.text)).suggest(&name.text, known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_read_from_hcl_or_json() {
        for text in [
            "name = \"a\"\ncapability { access_mode = \"b\" }\nparameters = { Mode = 1 }",
            r#"{"Name": "a", "capability": [{"ACCESS_MODE": "b"}], "Parameters": {"Mode": "1"}}"#,
        ] {
            let mut sources = drover_hcl::Sources::default();
            let file = sources.add("volume", text);
            let volume = read(&drover_hcl::read(&sources, file).body).unwrap();
            let parts = [&volume["Name"], &volume["RequestedCapabilities"], &volume["Parameters"]];
            assert_eq!(json!(parts), json!(["a", [{"AccessMode": "b"}], {"Mode": "1"}]));
        }
    }
}
