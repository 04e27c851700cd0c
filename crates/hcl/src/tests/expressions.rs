//! Operators, loops, templates, and what is left for run time.

use serde_json::json;

use super::{fails, gives};
use crate::{Inputs, Sources, evaluate, read};

#[test]
fn operators_bind_as_in_arithmetic() {
    gives("1 + 2 * 3 - 4 - 1", json!(2));
    gives("-(7 % 4) * 2", json!(-6));
    gives("1 < 2 == true && !false || var.missing", json!(true));
    gives("false ? 1 : true ? 2 : 3", json!(2));
    gives("true ? 1 : \"a\"", json!("1"));
    gives("[1 == \"1\", [1, {a = 2}] == [1, {a = 2}], \"2\" + 1]", json!([false, true, 3]));
}

#[test]
fn whole_numbers_are_exact_and_never_in_exponent_form() {
    gives("9007199254740993 + 2", json!(9007199254740995u64));
    gives("\"${4.8e7} ${1e30} ${0.1 + 0.2} ${7 / 2}\"", json!("48000000 1000000000000000000000000000000 0.3 3.5"));
    gives("1.1 - 1", json!(0.1));
    fails("1 / 0", "divides by zero");
    fails("170141183460469231731687303715884105727 + 1", "too large");
    fails("30s", "\"30s\"");
}

#[test]
fn loops_and_splats_walk_collections() {
    gives("[for i, pet in var.pets : \"${i}:${pet.name}\" if pet.age > 3]", json!(["1:tom"]));
    gives("{ for k, v in { b = 1, a = 1 } : v => k... }", json!({"1": ["a", "b"]}));
    gives("[for k, _ in setunion([\"b\"], [\"a\"]) : k]", json!(["a", "b"]));
    gives(
        "[var.pets[*].name, var.pets.*.age[0], var.pets.1.name, null[*], 1[*]]",
        json!([["rex", "tom"], 3, "tom", [], [1]]),
    );
    gives("{ for = 1, (var.word) = 2, \"a b\": 3, a.b = 4 }", json!({"for": 1, "pear": 2, "a b": 3, "a.b": 4}));
    fails("{ for pet in var.pets : 1 => pet }", "two items have the key");
    fails("var.pets[2]", "no item 2 in a list of 2");
    fails("var.pets[0].nmae", "did you mean `name`");
}

#[test]
fn directives_and_strip_markers_shape_text() {
    gives("\"%{ if var.word == \"fig\" }a%{ else }b%{ endif }\"", json!("b"));
    gives("\"a \\n ${~ var.word ~} \\t c\"", json!("apearc"));
    gives("<<T\n%{ for pet in var.pets ~}\n  ${pet.name}\n%{ endfor ~}\n\nend\nT", json!("  rex\n  tom\n\nend\n"));
    fails("\"%{ if true }a\"", "never closed");
    fails("\"%{http_code}\"", "%%{");
}

#[test]
fn a_heredoc_ends_only_at_a_line_that_is_its_marker() {
    gives("<<EOF\nEOF is here\n\\n \"q\" # no comment\n  EOF  ", json!("EOF is here\n\\n \"q\" # no comment\n"));
    gives("<<-EOF\n    a\n\n      ${var.word}\n    EOF", json!("a\n\n  pear\n"));
    gives("[<<A\nA\n, 1]", json!(["", 1]));
    fails("<<EOF\ntext", "never ends");
}

#[test]
fn names_that_the_file_does_not_define_stay_as_written() {
    for text in [
        "${MYENV}",
        "${ attr.kernel.name }",
        "x${NOMAD_PORT_side-door}y",
        "${env[\"a.b\"]}",
        "${A:-b} ${A:=\"x y\"} ${F%%.*} ${F%x} ${#A[@]} ${A[1]} ${A[i+1]} ${A[@]:1}",
        "${A#*/} ${A//x/y} ${A/*/y} ${A/x/y} ${!A} ${A:-${B:-c}} ${@} ${1:-x} ${A^^}",
        "${var} ${var:-x} ${local%.*} ${Date.now()}",
    ] {
        gives(&format!("\"{text}\""), json!(text));
        gives(&format!("<<T\nf() {{\n{text}\n}}\nT"), json!(format!("f() {{\n{text}\n}}\n")));
    }
    gives("[attr.cpu.arch, true ? HOME : 1]", json!(["${attr.cpu.arch}", "${HOME}"]));
    gives("\"${A:-${var.word}}\"", json!("${A:-pear}"));
}

#[test]
fn a_typo_in_a_name_that_the_file_defines_is_an_error() {
    fails("\"${var.wrod}\"", "did you mean `word`");
    fails("\"${vars.word}\"", "did you mean `var.word`");
    fails("\"${uper(var.word)}\"", "did you mean `upper`");
    fails("try(uper(\"a\"), 1)", "did you mean `upper`");
    fails("\"${var.word:-x}\"", "expected `}`");
    fails("[for x in [1] : \"${x +}\"]", "expected a value");
    fails("attr.kernel.name == \"linux\" ? 1 : 2", "no value while the file is read");
    fails("\"${meta[var.word]}\"", "computed key");
}

#[test]
fn an_escape_is_told_from_a_live_reference_through_functions_too() {
    gives("\"$${a} ${b} %%{c} $$ %% $$${d}\"", json!("$${a} ${b} %{c} $$ %% $$${d}"));
    gives("join(\" \", split(\",\", \"$${a},${b}\"))", json!("$${a} ${b}"));
    gives("jsonencode([\"$${a}\", \"${b}\"])", json!("[\"$${a}\",\"${b}\"]"));
    gives("replace(\"$${a} $x\", \"$\", \"+$\")", json!("+$${a} +$x"));
    gives("[base64encode(\"$${a}\"), strlen(\"$${a}\"), \"$${a}\" == \"\\u0024{a}\"]", json!(["JHthfQ==", 4, true]));
    fails("base64decode(\"77eQ\")", "U+FDD0");

    let mut sources = Sources::default();
    let file = sources.add("a.hcl", "it = \"$${a} ${b}\"");
    assert_eq!(read(&sources, file).body.attributes[0].value.text().unwrap().plain(), "${a} ${b}");
}

#[test]
fn a_function_that_destroys_a_name_meant_for_run_time_is_warned_of() {
    let warnings = |call: &str| {
        let mut sources = Sources::default();
        let file = sources.add("test.hcl", format!("it = {call}\n"));
        evaluate(&mut sources, file, &Inputs::default()).diagnostics.len()
    };
    let destroyed = [r#"upper("${meta.rack}")"#, r#"base64encode("user:${NOMAD_META_word}")"#];
    let harmless = [r#"trimspace(" at ${meta.rack}")"#, r#"base64encode("cd ${HOME}")"#];
    assert_eq!((destroyed.map(warnings), harmless.map(warnings)), ([1, 1], [0, 0]));
}

#[test]
fn an_unquoted_name_for_run_time_loses_its_spaces_and_brackets() {
    gives("( NOMAD_PORT_http # Ours\n)", json!("${NOMAD_PORT_http}"));
    gives("meta [ \"a b\" ]", json!("${meta[\"a b\"]}"));
}
