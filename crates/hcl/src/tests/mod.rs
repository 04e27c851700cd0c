//! Text in; JSON or messages out.

mod expressions;
mod functions;
mod layout;
mod limits;
mod structure;
mod variables;

use serde_json::{Value as Json, json};

use crate::{Body, Colour, Inputs, Sources, Text, evaluate};

/// The file as JSON, with `$${` kept, or its rendered errors.
fn run_with(mut sources: Sources, text: &str, inputs: &Inputs<'_>) -> Result<Json, String> {
    let file = sources.add("test.hcl", text);
    let parsed = evaluate(&mut sources, file, inputs);
    let rendered = sources.render(&parsed.diagnostics, Colour::Plain);
    if parsed.diagnostics.iter().any(|diagnostic| diagnostic.is_error()) {
        Err(rendered)
    } else {
        Ok(dump(&parsed.body))
    }
}

fn run(text: &str) -> Result<Json, String> {
    run_with(Sources::default(), text, &Inputs::default())
}

/// A block appears under its kind and labels, as a list of the bodies that have them.
fn dump(body: &Body) -> Json {
    let mut object = serde_json::Map::new();
    for attribute in &body.attributes {
        object.insert(attribute.name.text.clone(), attribute.value.to_json(Text::for_run_time));
    }
    for block in &body.blocks {
        let header: Vec<_> = [&block.kind].into_iter().chain(&block.labels).map(|name| name.text.as_str()).collect();
        object.entry(header.join(" ")).or_insert(json!([])).as_array_mut().unwrap().push(dump(&block.body));
    }
    object.into()
}

const PRELUDE: &str =
    "variables {\n word = \"pear\"\n pets = [{ name = \"rex\", age = 3 }, { name = \"tom\", age = 5 }]\n}\n";

#[track_caller]
fn gives(expression: &str, expected: Json) {
    match run(&format!("{PRELUDE}it = {expression}\n")) {
        Ok(body) => assert_eq!(body["it"], expected, "{expression}"),
        Err(errors) => panic!("{errors}"),
    }
}

#[track_caller]
fn refuses(text: &str, words: &[&str]) {
    let errors = run(text).expect_err(text);
    assert!(words.iter().all(|word| errors.contains(word)), "{words:?} are not all in:\n{errors}");
}

#[track_caller]
fn fails(expression: &str, words: &str) {
    refuses(&format!("{PRELUDE}it = {expression}\n"), &[words]);
}
