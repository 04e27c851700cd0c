//! Variables and locals.

use serde_json::json;

use super::{refuses, run, run_with};
use crate::{Inputs, Sources};

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn flags_override_files_which_override_the_environment() {
    let mut sources = Sources::default();
    let inputs = Inputs {
        env: pairs(&[("b", "2"), ("c", "2"), ("d", "2"), ("e", "2"), ("undeclared", "2")]),
        var_files: vec![sources.add("a.vars", "c = 3\nd = 3\ne = 3"), sources.add("b.json", r#"{"d": 4, "e": 4}"#)],
        vars: pairs(&[("e", "5")]),
        ..Inputs::default()
    };
    let text = "variables { a = 1, b = 1, c = 1, d = 1, e = 1 }\nit = values(var)";
    assert_eq!(run_with(sources, text, &inputs), Ok(json!({"it": [1, 2, 3, 4, 5]})));
}

#[test]
fn typed_text_is_read_as_its_variable_asks() {
    let text = r#"
        variable "text" {}
        variable "ports" { type = list(object({ to = number, tls = optional(bool, false) })) }
        it = [var.text, var.ports]"#;
    let inputs = Inputs { vars: pairs(&[("text", "[1]"), ("ports", "[{to = \"80\"}]")]), ..Inputs::default() };
    assert_eq!(run_with(Sources::default(), text, &inputs), Ok(json!({"it": ["[1]", [{"to": 80, "tls": false}]]})));
}

#[test]
fn a_value_for_no_variable_is_refused_unless_lenient() {
    let inputs = Inputs { vars: pairs(&[("imgae", "x")]), ..Inputs::default() };
    let attempt = |inputs| run_with(Sources::default(), "variables { image = \"y\" }", inputs);
    assert!(attempt(&inputs).unwrap_err().contains("did you mean `image`"));
    assert_eq!(attempt(&Inputs { lenient: true, ..inputs.clone() }), Ok(json!({})));
}

#[test]
fn a_bad_variable_is_reported_once_and_not_where_it_is_used() {
    let errors = run("variable \"a\" {}\nb = var.a\nc = upper(var.a)").unwrap_err();
    assert!(errors.contains("-var a=VALUE") && errors.matches("error:").count() == 1, "{errors}");
    refuses("variable \"a\" { type = number, default = \"x\" }", &["expected a number"]);
    refuses("variable \"a\" { type = strng }", &["did you mean `string`"]);
    refuses("variables { a = 1 }\nvariable \"a\" { default = 1 }", &["declared twice"]);
}

#[test]
fn validation_refuses_with_the_files_own_words() {
    let text = |n| {
        format!(
            "variable \"n\" {{ default = {n}, validation {{ condition = var.n > 0, error_message = \"Too few.\" }} }}"
        )
    };
    assert!(run(&text(1)).is_ok());
    refuses(&text(0), &["Too few."]);
}

#[test]
fn locals_may_come_in_any_order_but_not_in_a_cycle() {
    let text = "it = local.a\nlocals { a = local[\"${\"b\"}\"] + 1, b = local.c * 2 }\nlocals { c = 3 }";
    assert_eq!(run(text), Ok(json!({"it": 7})));
    refuses("locals { z = local.a, a = local.b, b = \"${local.a}\" }", &["a -> b -> a"]);
}
