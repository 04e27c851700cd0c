//! drover's own services and variables, and the task's files.

use std::rc::Rc;

use base64::prelude::BASE64_STANDARD;
use drover_model::input::Input;
use ring::digest::{SHA256, digest};
use serde_json::Value as Json;

use super::encoding::decode;
use super::{Call, Function, Result, items_of, number_of, sorted_texts, strict, text_of, time, true_once_known};
use crate::value::{Entries, Kind, Map, Value};

pub(super) const ALL: &[Function] = &[
    strict("nomadService", 1..=3, service),
    strict("nomadServices", 0..=1, |call| {
        let named = |entry: &Json| {
            Value::record([("Name", text_of(&entry["ServiceName"])), ("Tags", sorted_texts(&entry["Tags"]))])
        };
        let input = Input::Services { namespace: call.state.context.namespace().into() };
        call.read_list(input, false, |json| items_of(&json[0]["Services"]).map(named).collect())
    }),
    strict("nomadVar", 1..=1, |call| call.require(variable_named(call)?, variable).map(true_once_known)),
    strict("nomadVarExists", 1..=1, |call| call.read(variable_named(call)?, |_, _, json| Ok(json.is_some().into()))),
    strict("nomadVarList", 0..=1, |call| variables(call, false)),
    strict("nomadVarListSafe", 0..=1, |call| variables(call, true)),
    strict("file", 1..=1, |call| {
        let input = Input::File(call.text(0)?.to_string());
        call.require(input, |_, json| decode(&BASE64_STANDARD, json.as_str().unwrap_or_default()))
    }),
];

/// `nomadService`: takes `"tag.name@region|any"`, alone or after a count and the key to choose that many instances by.
fn service(call: &mut Call<'_, '_>) -> Result {
    let (choice, written) = match call.arguments.len() {
        1 => (None, call.text(0)?),
        3 => (Some((call.count(0)?, call.text(1)?)), call.text(2)?),
        _ => return Err("it takes a name, or a number, a key and a name".into()),
    };
    // `read` judges secrecy by the first argument, and only the name is ever shown.
    call.secrets.drain(..call.secrets.len() - 1);
    let (name, health) = written.split_once('|').unwrap_or((&written, "passing"));
    let (name, region) = name.split_once('@').map_or((name, None), |(name, region)| (name, Some(region)));
    if !["any", "passing"].contains(&health) {
        return Err("after `|` it takes only any or passing".into());
    } else if region.is_some_and(|region| call.state.context.env("NOMAD_REGION").as_deref() != Some(region)) {
        return Err("drover does not support other regions".into());
    }
    let (tag, name) = name.rsplit_once('.').map_or((None, name), |(tag, name)| (Some(tag), name));
    let input = Input::Service { namespace: call.state.context.namespace().into(), name: name.into() };
    call.read_list(input, false, |json| {
        let has_tag = |entry: &&Json| tag.is_none_or(|tag| items_of(&entry["Tags"]).any(|own| own == tag));
        let mut found: Vec<_> =
            items_of(json).filter(has_tag).filter(|entry| health == "any" || entry["Health"] == health).collect();
        if let Some((count, key)) = choice {
            let score = |entry: &&Json| {
                digest(&SHA256, format!("{key}\0{}", text_of(&entry["ID"])).as_bytes()).as_ref().to_vec()
            };
            found.sort_by_cached_key(score);
            found.truncate(count);
        }
        found.sort_by_key(|entry| (entry["NodeID"].as_str(), entry["ID"].as_str()));
        found.into_iter().map(instance).collect()
    })
}

fn instance(json: &Json) -> Value {
    let texts = ["ID", "Address", "Datacenter", "JobID", "AllocID", "Health"].map(|name| (name, text_of(&json[name])));
    Value::record(texts.into_iter().chain([
        ("Name", text_of(&json["ServiceName"])),
        ("Node", text_of(&json["NodeID"])),
        ("Port", number_of(&json["Port"])),
        ("Tags", sorted_texts(&json["Tags"])),
    ]))
}

/// The namespace and the path of `"path@namespace"`.
fn located(call: &Call<'_, '_>) -> Result<(String, String)> {
    let written = call.optional_text(0)?;
    let (path, namespace) = written.trim().split_once('@').unwrap_or((written.trim(), call.state.context.namespace()));
    Ok((namespace.into(), path.trim_start_matches('/').into()))
}

fn variable_named(call: &Call<'_, '_>) -> Result<Input> {
    located(call).map(|(namespace, path)| Input::Variable { namespace, path: path.trim_end_matches('/').into() })
}

fn variables(call: &mut Call<'_, '_>, safe: bool) -> Result {
    let (namespace, prefix) = located(call)?;
    call.read_list(Input::Variables { namespace, prefix }, safe, |json| {
        items_of(json).map(|entry| metadata(entry).into()).collect()
    })
}

fn metadata(json: &Json) -> Map {
    let texts = ["Namespace", "Path"].map(|name| (name, text_of(&json[name])));
    let indexes = ["CreateIndex", "ModifyIndex"].map(|name| (name, number_of(&json[name])));
    let times = ["CreateTime", "ModifyTime"]
        .map(|name| (name, Value::Time(time::from_nanos(json[name].as_i64().unwrap_or(0)))));
    Map::new(Kind::Labelled("Path"), [texts, indexes, times].concat())
}

fn variable(input: Input, json: &Json) -> Result {
    let kind = Kind::Items(Some(Rc::new(input)));
    let texts: Entries = json["Items"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, entry)| (key.as_str().into(), text_of(entry)))
        .collect();
    let plain = Value::from(Map::new(kind.clone(), texts.clone()));
    let metadata_value = Value::from(metadata(json));
    let mut parent = metadata(json);
    parent.methods = Entries::from([("Items".into(), plain.clone()), ("Metadata".into(), metadata_value.clone())]);
    let shared = Entries::from([("Metadata".into(), metadata_value), ("Parent".into(), parent.into())]);

    let pair = |kind, [key, value]: [&str; 2], (name, text): (&Rc<str>, &Value)| {
        Map::new(kind, [(key, Value::Text(name.clone())), (value, text.clone())])
    };
    let items = texts.iter().map(|entry| {
        let mut item = pair(Kind::Labelled("Value"), ["Key", "Value"], entry);
        item.methods = shared.clone();
        (entry.0.clone(), Value::from(item))
    });
    let mut variable = Map::new(kind, items);
    let lists = [
        ("Keys", Value::list(texts.keys().cloned().map(Value::Text))),
        ("Values", Value::list(variable.entries().values().cloned())),
        ("Tuples", Value::list(texts.iter().map(|entry| pair(Kind::Record, ["K", "V"], entry)))),
        ("ItemsMap", plain),
    ];
    variable.methods = shared.into_iter().chain(lists.map(|(name, value)| (name.into(), value))).collect();
    Ok(variable.into())
}
