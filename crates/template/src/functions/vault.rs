//! Vault's secrets.

use std::rc::Rc;

use drover_model::input::Input;
use serde_json::Value as Json;

use super::{ANY, Call, Function, Result, number_of, sorted_texts, strict, text_of, true_once_known};
use crate::value::Value;

pub(super) const ALL: &[Function] = &[
    strict("secret", 1..=ANY, |call| {
        call.require(request(call, call.arguments.len() > 1)?, secret).map(true_once_known)
    }),
    strict("pkiCert", 1..=ANY, |call| call.require(request(call, true)?, certificate).map(true_once_known)),
    strict("secrets", 1..=1, |call| {
        call.read(Input::Secrets { path: path(call)? }, |_, _, json| {
            Ok(sorted_texts(&json.unwrap_or(&Json::Null)["data"]["keys"]))
        })
    }),
];

fn path(call: &Call<'_, '_>) -> Result<String> {
    Ok(call.text(0)?.trim().trim_matches('/').into())
}

fn request(call: &Call<'_, '_>, is_write: bool) -> Result<Input> {
    let mut data = Vec::new();
    for position in 1..call.arguments.len() {
        match call.text(position)?.split_once('=') {
            Some((name, value)) => data.push((name.trim().to_owned(), value.trim().to_owned())),
            None if call.text(position)?.is_empty() => {}
            None => return Err(format!("argument {} is not `name=value`", position + 1)),
        }
    }
    if is_write && data.is_empty() {
        data.push(Default::default());
    }
    data.sort();
    Ok(Input::Secret { path: path(call)?, data })
}

fn lease(json: &Json) -> [(&'static str, Value); 2] {
    [("LeaseDuration", number_of(&json["lease_duration"])), ("Renewable", (json["renewable"] == true).into())]
}

fn secret(input: Input, json: &Json) -> Result {
    let of = Rc::new(input);
    let auth = &json["auth"];
    let of_auth = [
        ("ClientToken", text_of(&auth["client_token"])),
        ("Accessor", text_of(&auth["accessor"])),
        ("Policies", sorted_texts(&auth["policies"])),
        ("Metadata", Value::from_json(&auth["metadata"], Some(&of))),
    ];
    let fields = [
        ("RequestID", text_of(&json["request_id"])),
        ("LeaseID", text_of(&json["lease_id"])),
        ("Data", Value::from_json(&json["data"], Some(&of))),
        ("Warnings", sorted_texts(&json["warnings"])),
        ("Auth", if auth.is_null() { Value::Nil } else { Value::record(of_auth.into_iter().chain(lease(auth))) }),
    ];
    Ok(Value::record(fields.into_iter().chain(lease(json))))
}

fn certificate(_: Input, json: &Json) -> Result {
    let pem = |json: &Json| Value::from(json.as_str().map(|pem| format!("{}\n", pem.trim_end())).unwrap_or_default());
    let data = &json["data"];
    let parts = [("Cert", "certificate"), ("Key", "private_key"), ("CA", "issuing_ca")]
        .map(|(name, key)| (name, pem(&data[key])));
    let chain = ("CAChain", Value::list(super::items_of(&data["ca_chain"]).map(pem)));
    let older_spelling = ("Data", Value::record(parts.clone()));
    Ok(Value::record(parts.into_iter().chain([chain, older_spelling])))
}
