//! No input crashes the reader or runs away with it.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::{PRELUDE, fails, gives, refuses, run};
use crate::{Colour, FILE_BYTES_MAX, NESTING_MAX, Sources, read};

#[test]
fn nesting_is_bounded_in_every_form() {
    for open in ["[", "(", "{a=", "-", "!", "\"${", "f(", "a[", "true?1:", "[for a in "] {
        fails(&open.repeat(10_000), "nests more than");
    }
    fails(&format!("\"{}\"", "%{if true}".repeat(10_000)), "nests more than");
    fails(&format!("1{}", "[*]".repeat(10_000)), "`*` steps");
    fails(&format!("jsondecode(\"{}\")", "[".repeat(10_000)), "nests more than");
    fails(&format!("yamldecode(\"{}\")", "- ".repeat(10_000)), "nests more than");
    refuses(&"a {".repeat(10_000), &["nests more than"]);
    let chain: String = (0..100).map(|n| format!("a{} = [local.a{n}]\n", n + 1)).collect();
    refuses(&format!("locals {{\na0 = 1\n{chain}}}"), &["nests more than"]);
}

#[test]
fn the_deepest_nesting_allowed_fits_a_threads_stack() {
    let depth = NESTING_MAX - 2;
    let wrap = |open: &str, close: &str| format!("{}1{}", open.repeat(depth), close.repeat(depth));
    gives(&wrap("abs(", ")"), json!(1));
    gives(&wrap("[for x in [1] : ", "][0] * 1 > 0 ? 1 : 0"), json!(1));
    gives(&wrap("[[0, 1]].*[0][", "]"), json!(1));
}

#[test]
fn long_flat_input_needs_no_depth() {
    gives(&format!("0{}", " + 1".repeat(20_000)), json!(20_000));
    let chain: String = (0..5_000).map(|n| format!("a{n} = local.a{} + 1\n", n + 1)).collect();
    assert_eq!(run(&format!("locals {{\n{chain}a5000 = 0\n}}\nit = local.a0")), Ok(json!({"it": 5000})));
}

#[test]
fn looking_into_a_large_value_does_not_copy_it() {
    let text = "locals { big = range(5000) }\nit = length([for i in local.big : local.big[i] + length(local.big)])";
    assert_eq!(run(text), Ok(json!({"it": 5000})));
}

#[test]
fn many_matches_in_a_long_text_are_not_taken_for_a_slow_search() {
    let text = format!(r#"it = regex_replace("{}", "a+", "")"#, ("-".repeat(100) + "a").repeat(10_000));
    assert_eq!(run(&text), Ok(json!({"it": "-".repeat(1_000_000)})));
}

#[test]
fn expansion_is_bounded_in_every_form() {
    const OVER: &str = "expands to more than";
    const MEGABYTE: &str = "indent(1000000, \"\\n\")";
    fails("range(1e12)", "limit of 65536");
    fails("setproduct(range(999), range(999), range(999))", OVER);
    fails("indent(1e15, \"\")", OVER);
    fails("format(\"%999999999999d\", 1)", OVER);
    fails("regex_replace(indent(2000000, \"\\n\"), \"[ a]{999}b\", \"\")", OVER);
    fails("bcrypt(\"a\", 31)", OVER);
    fails(&format!("join({MEGABYTE}, range(999))"), OVER);
    fails(&format!("replace({MEGABYTE}, \" \", {MEGABYTE})"), OVER);
    fails(&format!("try([for s in [{MEGABYTE}] : [for i in range(999) : s]], 1)"), OVER);
    let doubling: String = (0..60).map(|n| format!("a{} = \"${{local.a{n}}}${{local.a{n}}}\"\n", n + 1)).collect();
    refuses(&format!("locals {{\na0 = \"x\"\n{doubling}}}"), &[OVER]);
    let dynamic = format!("dynamic \"{}\" {{\nfor_each = range(999)\ncontent {{\n", "a".repeat(50_000));
    refuses(&format!("{}{}", dynamic.repeat(3), "}}".repeat(3)), &[OVER]);
    fails(&format!("<<T{}T", "\n".repeat(600_000)), "limit of 500000 values");
    fails(&format!("var.{}", "a".repeat(2000)), "at most 1024 bytes");
    refuses(&" ".repeat(FILE_BYTES_MAX + 1), &["limit of 8 MiB"]);
}

#[test]
fn text_that_is_almost_an_expression_is_not_read_again_and_again() {
    fails(&format!("{}1{}", "\"${A + ".repeat(30), ":}\"".repeat(30)), "expected");
    fails(&format!("<<T\n{}\nT", "${A /* ".repeat(2_000)), "never closed");
}

fn seeded() -> Config {
    Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

const FRAGMENTS: &str = "a|é|“|1|-|.5|e9|\"|\\|\\u|${|$${|%{|~|}|{|[|]|(|)|=|,|:|?|.|*|/|#|\n| |<<T\n|<<-T\n|T\n|for |in |if |\
                         endif|=>|...|var.pets|local|dynamic |content |variable |locals |try(|null|\u{fdd0}|\r";

const ARGUMENTS: &str = r#"0|1|-1|64|0.5|-170141183460469231731687303715884105727|1e300|null|true|""|"é"|"$${é}"|"%[0]é%"|"%9.3g"|"::/0"|"0.0.0.0/0"|"9999-12-30T00:00:00Z"|"99999h"|"a: [b"|"{"|[]|[[], 1]|["é"]|{}|{a=null}"#;

const FUNCTIONS: &str = "chunklist coalescelist compact element index lookup merge range setintersection setproduct slice \
                         zipmap indent join regex_replace replace split substr trim format formatlist abs ceil log pow \
                         parseint formatdate timeadd cidrhost cidrnetmask cidrsubnet cidrsubnets csvdecode jsondecode \
                         yamldecode yamlencode base64decode dirname convert";

fn pick(choices: &'static str, separator: char) -> impl Strategy<Value = &'static str> {
    prop::sample::select(choices.split(separator).collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_gives_a_tree_or_a_message(start in pick("|a = |a = \"|a = <<T\n|{\"a\":", '|'), rest in prop::collection::vec(pick(FRAGMENTS, '|'), 0..14)) {
        let text = format!("{start}{}", rest.concat());
        prop_assert!(run(&[PRELUDE, &text].concat()).err().is_none_or(|errors| errors.contains("test.hcl:")));
        let mut sources = Sources::default();
        let file = sources.add("a", text);
        let diagnostics = read(&sources, file).diagnostics;
        prop_assert_eq!(sources.render(&diagnostics, Colour::Ansi).is_empty(), diagnostics.is_empty());
    }

    #[test]
    fn any_call_gives_a_value_or_a_message(name in pick(FUNCTIONS, ' '), arguments in prop::collection::vec(pick(ARGUMENTS, '|'), 1..4)) {
        let result = run(&format!("it = {name}({})", arguments.join(", ")));
        prop_assert!(result.err().is_none_or(|errors| errors.contains("test.hcl:1")));
    }
}
