//! Bodies, older spellings, JSON, and how mistakes are shown.

use serde_json::json;

use super::{dump, refuses, run};
use crate::{Body, Sources, read};

#[test]
fn older_spellings_are_read() {
    let text = "env { \"A-1\" = 1, b.c = 2 d = { e { f = 3 } } }\nport http\n{ check { to = 80 } } // done\n/* end */";
    let expected = json!({"env": [{"A-1": 1, "b.c": 2, "d": {"e": {"f": 3}}}], "port http": [{"check": [{"to": 80}]}]});
    assert_eq!(run(text), Ok(expected));
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = "a = <<-T\n  one\n  two\n  T\nb { # note\n  c = 1\n}\n";
    assert_eq!(
        run(&format!("\u{feff}{}", text.replace('\n', "\r\n"))),
        Ok(json!({"a": "one\ntwo\n", "b": [{"c": 1}]}))
    );
}

#[test]
fn pasted_characters_are_named() {
    refuses("a = “b”", &["typographic quote"]);
    refuses("a = \"b”", &["typographic quote"]);
    refuses("job “b” {}", &["typographic quote"]);
    refuses("a =\u{a0}1", &["U+00A0"]);
    refuses("a = 'b'", &["double quotes"]);
}

#[test]
fn a_mistake_is_shown_with_file_line_text_and_suggestion() {
    let expected = "\
error: `var.sise` is not declared
 --> test.hcl:2:5
  |
2 | a = var.sise + 1
  |     ^^^^^^^^
  |
  = help: did you mean `size`?";
    assert_eq!(run("variables { size = 1 }\na = var.sise + 1\n").unwrap_err(), expected);
}

#[test]
fn every_mistake_is_shown_once() {
    let text = "b {\n  a = [\n    1 2,\n  ]\n  c = \"\\d\"\n  e = nope()\n  f = 1\n  f = 2\n}\n";
    refuses(text, &["hcl:3:7", "hcl:5:8", "hcl:6:7", "`f` is set twice"]);
    assert_eq!(run(text).unwrap_err().matches("error:").count(), 4);
    refuses("job \"a\" {\n  b {\n}\n", &["`job` block is never closed"]);
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let errors = run("a = { \"\\u001b[2Jb\" = 1 }[\"\\u001b[2Jc\"] # \u{1b}[2J").unwrap_err();
    assert!(errors.contains("did you mean") && !errors.contains('\u{1b}'), "{errors:?}");
}

#[test]
fn dynamic_blocks_expand_in_place_and_nest() {
    let text = r#"
        port "first" { to = 0 }
        dynamic "port" {
          for_each = { web = [80], db = [] }
          labels   = [port.key]
          content {
            dynamic "check" {
              for_each = port.value
              iterator = each
              content { at = "${port.key}:${each.value}/${each.key}" }
            }
          }
        }"#;
    assert_eq!(
        run(text),
        Ok(json!({"port first": [{"to": 0}], "port db": [{}], "port web": [{"check": [{"at": "web:80/0"}]}]}))
    );
    refuses("dynamic \"a\" {\n foreach = []\n content {}\n}", &["did you mean `for_each`"]);
}

#[test]
fn json_gives_the_same_blocks_with_spans() {
    let mut sources = Sources::default();
    let file = sources.add("a.json", "{\n \"plugin\": [{\"exec\": {\"on\": [true,\n \"${x}\"]}}]\n}");
    let blocks = read(&sources, file).body.attributes[0].to_blocks(1).unwrap();
    let item = &blocks[0].body.attributes[0].value.list().unwrap()[1];
    assert_eq!((sources.line(item.span), sources.snippet(item.span)), (3, "\"${x}\""));
    assert_eq!(dump(&Body { blocks, ..Body::default() }), json!({"plugin exec": [{"on": [true, "${x}"]}]}));
}

#[test]
fn a_repeated_key_is_an_error_in_settings() {
    for text in ["a = { k = 1, k = 2 }", "a { k = 1, k = 2 }", r#"{"a": {"k": 1, "k": 2}}"#] {
        let mut sources = Sources::default();
        let file = sources.add("a", text);
        let diagnostics = read(&sources, file).diagnostics;
        assert!(diagnostics[0].is_error() && diagnostics[0].message == "`k` is set twice", "{text}");
    }
}
