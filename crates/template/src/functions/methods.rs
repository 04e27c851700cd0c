//! What `.Name` means on each type of value.

use std::rc::Rc;

use super::{Call, Function, Result, consul, shallow, strict, time};
use crate::did_you_mean;
use crate::value::{Entries, Kind, Map, UNKNOWN, Value};

/// Each method takes its receiver as its first argument.
const OF_SCRATCH: &[Function] = &[
    strict("Key", 2..=2, |call| Ok(call.state.scratch.contains_key(&call.text(1)?).into())),
    shallow("Get", 2..=2, |call| Ok(call.state.scratch.get(&call.text(1)?).cloned().unwrap_or_default())),
    strict("Set", 3..=3, |call| set(call, true)),
    strict("SetX", 3..=3, |call| set(call, false)),
    strict("MapSet", 4..=4, |call| map_set(call, true)),
    strict("MapSetX", 4..=4, |call| map_set(call, false)),
    strict("MapValues", 2..=2, |call| match call.state.scratch.get(&call.text(1)?) {
        Some(Value::Map(map)) => Ok(Value::list(map.entries().values().cloned())),
        _ => Ok(Value::list(Vec::<Value>::new())),
    }),
];
const OF_LIST: &[Function] = &[
    strict("Contains", 2..=2, |call| Ok(call.list(0)?.contains(&call.arguments[1]).into())),
    strict("AggregatedStatus", 1..=1, consul::aggregated_status),
];
const OF_ANY: &[Function] = &[strict("String", 1..=1, |call| Ok(call.arguments[0].to_string().into()))];

pub(crate) fn field(of: &Value, name: &str, mut call: Call<'_, '_>) -> Result {
    let among = |methods: &'static [Function]| methods.iter().find(|method| method.is_called(name));
    let method = match of {
        Value::Unknown { .. } => return Ok(UNKNOWN),
        Value::Absent(_) => return Ok(of.clone()),
        Value::Map(map) if let Some(found) = entry(map, name, call.line) => {
            return if call.arguments.is_empty() { Ok(found) } else { Err(format!("`.{name}` takes no arguments")) };
        }
        Value::Nil if let Some(absent) = Map::new(Kind::Items(None), Entries::new()).absent(name, call.line) => {
            return Ok(absent);
        }
        Value::Scratch => {
            call.state.has_secret_in_scratch |= call.secrets.contains(&true);
            call.state.has_met_secret |= call.state.has_secret_in_scratch;
            among(OF_SCRATCH)
        }
        Value::List(..) => among(OF_LIST),
        Value::Time(_) => time::method(name),
        _ => None,
    };
    let method = method.or_else(|| among(OF_ANY)).ok_or_else(|| match of {
        Value::Map(map) => {
            let names = map.entries().keys().chain(map.methods.keys()).map(|name| &**name);
            format!("there is no field `.{name}` here{}", did_you_mean(name, names))
        }
        other => format!("{} has no field `.{name}`", other.type_name()),
    })?;
    call.arguments.insert(0, of.clone());
    call.secrets.insert(0, call.state.has_met_secret);
    method.check(call.arguments.len()).map_err(|_| format!("`.{name}` is given the wrong number of arguments"))?;
    method.call(call)
}

fn entry(map: &Map, name: &str, line: u32) -> Option<Value> {
    map.entries().get(name).or(map.methods.get(name)).cloned().or_else(|| map.absent(name, line))
}

fn set(call: &mut Call<'_, '_>, replaces: bool) -> Result {
    let name = call.text(1)?;
    if replaces || !call.state.scratch.contains_key(&name) {
        call.state.scratch.insert(name, call.arguments[2].clone());
    }
    Ok("".into())
}

fn map_set(call: &mut Call<'_, '_>, replaces: bool) -> Result {
    let name = call.text(1)?;
    let key = call.text(2)?;
    let mut value = call.state.scratch.remove(&name).unwrap_or_else(|| Value::items(Entries::new()));
    let Value::Map(map) = &mut value else {
        return Err("what the scratch pad has under that name is not a map".into());
    };
    if replaces || !map.entries().contains_key(&key) {
        // `make_mut` copies the map if the template still holds the old one, so charge for that.
        call.state.spend(if Rc::strong_count(map) > 1 { map.entries().len() } else { 0 })?;
        Rc::make_mut(map).insert(key, call.arguments[3].clone());
    }
    call.state.check_size(&value)?;
    call.state.scratch.insert(name, value);
    Ok("".into())
}
