//! Consul's keys and catalog.

use base64::prelude::BASE64_STANDARD;
use drover_model::input::{ConsulQuery, Input, Topic};
use serde_json::Value as Json;

use super::encoding::decode;
use super::strings::strings;
use super::{ANY, Call, Function, Result, items_of, number_of, sorted_texts, strict, text_of, true_once_known};
use crate::value::{Kind, Map, Value};

const PARAMETERS: [&str; 4] = ["ns", "partition", "peer", "sameness-group"];
/// From worst to best.
const STATUSES: [&str; 4] = ["maintenance", "critical", "warning", "passing"];

pub(super) const ALL: &[Function] = &[
    strict("key", 1..=1, |call| call.require(input(Topic::Key, &call.text(0)?)?, |_, json| value(&json[0]))),
    strict("keyExists", 1..=1, |call| {
        if names_nothing(call)? {
            return Ok(false.into());
        }
        call.read(input(Topic::Key, &call.text(0)?)?, |_, _, json| Ok(json.is_some().into()))
    }),
    strict("keyOrDefault", 2..=2, |call| {
        if names_nothing(call)? {
            return Ok(call.arguments[1].clone());
        }
        call.read(input(Topic::Key, &call.text(0)?)?, |call, _, json| {
            let found = json.map(|json| value(&json[0])).transpose()?;
            Ok(found.filter(Value::is_true).unwrap_or_else(|| call.arguments[1].clone()))
        })
    }),
    strict("ls", 1..=1, |call| pairs(call, false, false)),
    strict("safeLs", 1..=1, |call| pairs(call, false, true)),
    strict("tree", 1..=1, |call| pairs(call, true, false)),
    strict("safeTree", 1..=1, |call| pairs(call, true, true)),
    strict("service", 1..=ANY, service),
    strict("services", 0..=1, |call| {
        let named = |(name, tags): (&String, &Json)| {
            Value::record([("Name", name.as_str().into()), ("Tags", sorted_texts(tags))])
        };
        let input = input(Topic::Services, &call.optional_text(0)?)?;
        call.read_list(input, false, |json| json.as_object().into_iter().flatten().map(named).collect())
    }),
    strict("nodes", 0..=1, |call| {
        call.read_list(input(Topic::Nodes, &call.optional_text(0)?)?, false, |json| items_of(json).map(node).collect())
    }),
    strict("node", 0..=1, |call| {
        let found = call.require(input(Topic::Node, &call.optional_text(0)?)?, |_, json| {
            let services = json["Services"].as_object().into_iter().flatten().map(|(_, service)| node_service(service));
            Ok(Value::record([("Node", node(&json["Node"])), ("Services", Value::list(services))]))
        });
        found.map(true_once_known)
    }),
    strict("datacenters", 0..=1, |call| {
        if call.arguments.first().is_some_and(Value::is_true) {
            return Err("drover cannot leave out the datacenters that are down".into());
        }
        call.require(input(Topic::Datacenters, "")?, |_, json| Ok(sorted_texts(json)))
    }),
];

/// An empty name, as `env` gives for an unset variable, is that of nothing. Only what must exist fails on it.
fn names_nothing(call: &Call<'_, '_>) -> Result<bool> {
    Ok(call.text(0)?.is_empty())
}

/// Reads `name?parameters@datacenter~near`.
fn query(topic: Topic, written: &str) -> Result<ConsulQuery> {
    let mut name = written.trim();
    let mut parameters = Vec::new();
    let is_key = matches!(topic, Topic::Key | Topic::Tree);
    for (mark, parameter) in [('~', "near"), ('@', "dc")].into_iter().skip(is_key.into()) {
        if let Some((rest, value)) = name.rsplit_once(mark) {
            name = rest;
            parameters.push((parameter.to_owned(), value.to_owned()));
        }
    }
    let (name, pairs) = name.split_once('?').unwrap_or((name, ""));
    for pair in pairs.split('&').filter(|pair| !pair.is_empty()) {
        let pair = pair.split_once('=').filter(|(parameter, _)| PARAMETERS.contains(parameter));
        let (parameter, value) = pair.ok_or_else(|| format!("after `?` it takes only {}", PARAMETERS.join(", ")))?;
        parameters.push((parameter.into(), value.into()));
    }
    let name = name.trim_start_matches('/');
    if name.is_empty() && matches!(topic, Topic::Key | Topic::Service) {
        return Err("the name is empty".into());
    }
    Ok(ConsulQuery { topic, name: name.into(), parameters })
}

fn input(topic: Topic, written: &str) -> Result<Input> {
    query(topic, written).map(Input::Consul)
}

fn value(pair: &Json) -> Result {
    decode(&BASE64_STANDARD, pair["Value"].as_str().unwrap_or_default())
}

fn pairs(call: &mut Call<'_, '_>, is_deep: bool, safe: bool) -> Result {
    if names_nothing(call)? {
        return if safe { Err("the name is empty".into()) } else { Ok(Value::list(Vec::<Value>::new())) };
    }
    let query = query(Topic::Tree, &call.text(0)?)?;
    let prefix = query.name.clone();
    let pair = |json: &Json| {
        let path = json["Key"].as_str()?;
        let key = path.strip_prefix(&prefix)?.trim_start_matches('/');
        let fields = [
            ("Path", path.into()),
            ("Key", key.into()),
            ("Value", value(json).ok()?),
            ("Session", text_of(&json["Session"])),
        ];
        let numbers = ["CreateIndex", "ModifyIndex", "LockIndex", "Flags"].map(|name| (name, number_of(&json[name])));
        let is_within_depth = is_deep || !key.contains('/');
        let is_listed = is_within_depth && !key.is_empty() && !key.ends_with('/');
        is_listed.then(|| Value::record(fields.into_iter().chain(numbers)))
    };
    call.read_list(Input::Consul(query), safe, |json| items_of(json).filter_map(pair).collect())
}

/// Tags and health are filtered here and not by Consul, so that all who ask for one service share one watch.
fn service(call: &mut Call<'_, '_>) -> Result {
    if names_nothing(call)? {
        return Ok(Value::list(Vec::<Value>::new()));
    }
    let written = (0..call.arguments.len()).map(|nth| call.text(nth)).collect::<Result<Vec<_>>>()?.join("|");
    let (written, wanted) = written.split_once('|').unwrap_or((&written, "passing"));
    let wanted: Vec<_> = wanted.split([',', '|']).map(str::trim).collect();
    if !wanted.iter().all(|status| *status == "any" || STATUSES.contains(status)) {
        return Err(format!("after `|` it takes only any, {}", STATUSES.join(", ")));
    }
    let mut query = query(Topic::Service, written)?;
    let tag = query.name.rfind('.').map(|dot| query.name.drain(..=dot).as_str()[..dot].to_owned());
    let is_by_distance = query.parameters.iter().any(|(name, _)| name == "near");
    call.read_list(Input::Consul(query), false, |json| {
        let has_tag =
            |entry: &&Json| tag.as_ref().is_none_or(|tag| items_of(&entry["Service"]["Tags"]).any(|own| own == tag));
        let is_wanted = |entry: &&Json| wanted.contains(&"any") || wanted.contains(&status(entry));
        let mut found: Vec<_> = items_of(json).filter(has_tag).filter(is_wanted).collect();
        if !is_by_distance {
            found.sort_by_key(|entry| (entry["Node"]["Node"].as_str(), entry["Service"]["ID"].as_str()));
        }
        found.into_iter().map(instance).collect()
    })
}

fn status(instance: &Json) -> &'static str {
    let checks = items_of(&instance["Checks"]);
    worst(checks.map(|check| ["CheckID", "Status"].map(|field| check[field].as_str().unwrap_or_default())))
}

/// The method `.AggregatedStatus` of a list of checks.
pub(super) fn aggregated_status(call: &mut Call<'_, '_>) -> Result {
    let fields = |check: &Value| {
        let Value::Map(check) = check else { return None };
        Some([check.entries().get("CheckID")?.to_string(), check.entries().get("Status")?.to_string()])
    };
    let checks: Vec<_> = call.list(0)?.iter().map(fields).collect::<Option<_>>().ok_or("the list is not of checks")?;
    Ok(worst(checks.iter().map(|check| check.each_ref().map(String::as_str))).into())
}

/// The worst status among checks, each given by its id and its status.
fn worst<'a>(checks: impl Iterator<Item = [&'a str; 2]>) -> &'static str {
    let rank = |[id, status]: [&str; 2]| {
        let is_maintenance = id.starts_with("_node_maintenance") || id.starts_with("_service_maintenance");
        STATUSES.iter().position(|known| *known == if is_maintenance { "maintenance" } else { status })
    };
    checks.filter_map(rank).min().map_or("passing", |rank| STATUSES[rank])
}

fn texts(json: &Json) -> Value {
    strings(json.as_object().into_iter().flatten().filter_map(|(key, text)| Some((key.as_str(), text.as_str()?))))
}

fn instance(json: &Json) -> Value {
    let node = &json["Node"];
    let service = &json["Service"];
    let address =
        Some(text_of(&service["Address"])).filter(Value::is_true).unwrap_or_else(|| text_of(&node["Address"]));
    let tagged_address =
        |json: &Json| Value::record([("Address", text_of(&json["Address"])), ("Port", number_of(&json["Port"]))]);
    let tagged_addresses = service["TaggedAddresses"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(tag, json)| (tag.as_str(), tagged_address(json)));
    let check = |json: &Json| {
        Value::record(
            ["Node", "CheckID", "Name", "Status", "Notes", "Output", "ServiceID"]
                .map(|name| (name, text_of(&json[name]))),
        )
    };
    Value::record([
        ("Node", text_of(&node["Node"])),
        ("NodeID", text_of(&node["ID"])),
        ("NodeAddress", text_of(&node["Address"])),
        ("NodeTaggedAddresses", texts(&node["TaggedAddresses"])),
        ("NodeMeta", texts(&node["Meta"])),
        ("ServiceMeta", texts(&service["Meta"])),
        ("ServiceTaggedAddresses", Map::new(Kind::Items(None), tagged_addresses).into()),
        ("Address", address),
        ("ID", text_of(&service["ID"])),
        ("Name", text_of(&service["Service"])),
        ("Tags", sorted_texts(&service["Tags"])),
        ("Checks", Value::list(items_of(&json["Checks"]).map(check))),
        ("Status", status(json).into()),
        ("Port", number_of(&service["Port"])),
        ("Weights", Value::record(["Passing", "Warning"].map(|name| (name, number_of(&service["Weights"][name]))))),
    ])
}

fn node(json: &Json) -> Value {
    let names = ["ID", "Node", "Address", "Datacenter"].map(|name| (name, text_of(&json[name])));
    Value::record(names.into_iter().chain(["TaggedAddresses", "Meta"].map(|name| (name, texts(&json[name])))))
}

fn node_service(json: &Json) -> Value {
    let others =
        [("Tags", sorted_texts(&json["Tags"])), ("Meta", texts(&json["Meta"])), ("Port", number_of(&json["Port"]))];
    Value::record(["ID", "Service", "Address"].map(|name| (name, text_of(&json[name]))).into_iter().chain(others))
}

#[cfg(test)]
mod tests {
    use drover_model::consul::TEMPLATE_FUNCTIONS;
    use serde_json::json;

    use super::*;

    #[test]
    fn placement_finds_the_same_calls_to_consul_as_the_parser() {
        assert_eq!(Vec::from_iter(ALL.iter().flat_map(|function| function.names.split(' '))), TEMPLATE_FUNCTIONS);
        let cases = [
            (r#"{{key "a"}}"#, "{{", "}}", true),
            (r#"é {{ "é\\" }} {{- range $s := (service "a") -}}{{ end }}"#, "{{", "}}", true),
            (r#"{{ "}}" | printf `\` | key }}"#, "{{", "}}", true),
            (r#"[[ nodes ]]"#, "[[", "]]", true),
            (r#"{{ nodes }} [[ 1 ]]"#, "[[", "]]", false),
            (r#"key {{ env "node" }} service {{/* key "a" */}} {{ "\" key" }} {{ '"' }} tree"#, "{{", "}}", false),
            (r#"{{ with $key := nomadVar "a" }}{{ $key.node }}{{ .service }}{{ end }}"#, "{{", "}}", false),
        ];
        for (text, left, right, reads_consul) in cases {
            let block = json!({"EmbeddedTmpl": text, "DestPath": "f", "LeftDelim": left, "RightDelim": right});
            let task = json!({"Name": "t", "Driver": "exec", "Templates": [block]});
            let job = json!({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]});
            let scanned = drover_model::Job::from_json(&job).unwrap().groups[0].tasks[0].templates[0].reads_consul();
            let parsed = crate::Template::parse(text, left, right).unwrap();
            let calls_consul = parsed.functions().any(|name| TEMPLATE_FUNCTIONS.contains(&name));
            assert_eq!((scanned, calls_consul), (reads_consul, reads_consul), "{text}");
        }
    }
}
