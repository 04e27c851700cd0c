//! The fuzzers' checks, on seeded texts made of each language's own pieces.

mod checks;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Up to `most` of the `pieces`, which are separated by `¦`, where `frame` has its `@`.
fn text(frame: &'static str, pieces: &'static str, most: usize) -> impl Strategy<Value = String> {
    let piece = prop::sample::select(Vec::from_iter(pieces.split('¦')));
    prop::collection::vec(piece, 0..=most).prop_map(move |pieces| frame.replacen('@', &pieces.concat(), 1))
}

/// An expression that parses, with every kind of gap between its tokens.
fn expression() -> impl Strategy<Value = String> {
    const TERMS: [&str; 9] =
        ["1", "2.5e1", "true", "a-b", "a.b", "\"${ A }\"", "\"${A:-b} # é\"", "<<T\n  ${ A } \r\r\nT\n", "{~a.b~=~1~}"];
    const FORMS: [&str; 12] = [
        "@~-~@",
        "-~@",
        "!~@",
        "@~<~@",
        "(\n@~)",
        "[~@~,\n@~,~]~.0",
        "{~a~=~@\nbb~:~@~}~.~a",
        "[~@~]~[~*~]",
        "max(~[~@~]~...~)",
        "@~?~@~:~@",
        "[~for x in [@]~:~@~]",
        "[~@~, # note\n@~]",
    ];
    let shape = prop::sample::select(&TERMS[..]).prop_map(str::to_owned).prop_recursive(3, 8, 2, |inner| {
        (prop::sample::select(&FORMS[..]), inner.clone(), inner)
            .prop_map(|(form, left, right)| form.replacen('@', &left, 1).replace('@', &right))
    });
    let gaps = prop::collection::vec(prop::sample::select(&["", "", " ", " \t ", " /* c */"][..]), 7);
    (shape, gaps).prop_map(|(shape, gaps)| {
        format!("b {{\nit={shape}\n}}").split('~').zip(gaps.iter().cycle()).flat_map(|(a, &b)| [a, b]).collect()
    })
}

const HCL: &str = "a¦é¦“¦1¦-¦.¦\"¦\\¦${¦$${¦%{¦}¦{¦[¦]¦(¦)¦=¦,¦:¦*¦/¦#¦\n¦\r¦ ¦<<T\n¦T\n¦for ¦in ¦...¦a = 1¦b {}";
const JOB: &str = r#"{"ID": "a", "TaskGroups": [{"Name": "g", "Tasks": [{@"Name": "t", "Driver": "raw_exec", "Config": {"command": "a"}}]}]}"#;
const TASK: &str = r#""user": "é",¦"KillTimeout": -1,¦"KillTimeout": "1h",¦"Env": {"A": "$${B}${A}"},¦"Meta": null,¦"Resources": {"CPU": 1e30},¦"Templates": [{"DestPath": "a", "EmbeddedTmpl": "{{"}],¦"Services": [{}],¦"Constraints": [null],¦"Lifecycle": {"Hook": "prestart"},¦"name": 1,¦["#;
const UNIT: &str = "\nExecStart=¦\nEnvironment=¦\nRestartSec=¦\n[X-Fleet]\nMachineMetadata=¦\nConflicts=¦/a¦a=¦1¦ ¦\"¦'¦“¦\\¦\\x¦\n¦\r¦%¦%i¦%I¦$¦${a}¦;¦#¦-¦ OR ¦(¦)¦é";
const RULE: &str = "a¦a=1¦=¦!=¦>=¦~>¦ ¦ AND ¦ OR ¦NOT ¦(¦)¦\"¦'¦1¦.¦-¦+¦,¦*¦[¦|¦é¦${¦}¦99999999999999999999";
const TEMPLATE: &str = "{{¦}}¦{{-¦ ¦if ¦range ¦}}{{end¦}}{{else¦$a¦ := ¦.¦|¦(¦)¦\"é\"¦`¦'¦1¦-9223372036854775808¦printf ¦\"%*d\"¦loop ¦index ¦slice ¦divide ¦key ¦\n";

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn hcl(text in text("a = @", HCL, 6)) {
        checks::hcl(&text);
        checks::fmt(&text);
    }

    #[test]
    fn fmt(text in expression()) {
        checks::fmt(&text);
    }

    #[test]
    fn job(text in text(JOB, TASK, 3)) {
        checks::job(&text);
    }

    #[test]
    fn unit(text in text("[Service]\nExecStart=/bin/a @", UNIT, 10)) {
        checks::unit(&text);
    }

    #[test]
    fn selector(text in text("@", RULE, 7)) {
        checks::selector(&text);
    }

    #[test]
    fn duration(text in text("@", "0¦1¦.¦9223372036¦ns¦µs¦ms¦s¦m¦h¦-¦+¦ ", 6)) {
        checks::duration(&text);
    }

    #[test]
    fn template(text in text("{{@}}", TEMPLATE, 6)) {
        checks::template(&text);
    }

    #[test]
    fn env_file(text in text("A=@", "A=¦b¦é¦ ¦\t¦\"¦'¦\\¦#¦\n¦\r¦export ¦\0", 8)) {
        checks::env_file(&text);
    }
}
