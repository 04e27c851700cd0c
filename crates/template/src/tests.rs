//! Templates in, and text or what is missing out.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer, MissingInputs};
use serde_json::{Value, json};

use crate::{RenderContext, Rendering, Template, read_env_file};

const SECRET: &str = "pl4nted";

/// Fake stores, whose answers are keyed by the inputs' `Display`. Any other input is absent.
struct Stores(BTreeMap<String, Option<InputAnswer>>);

impl Stores {
    fn new() -> Self {
        let pair = |key: &str, value: &[u8]| json!({"Key": key, "Value": BASE64_STANDARD.encode(value)});
        let peer = |id, health, tag| json!({"ID": id, "Address": id, "Port": 80, "Health": health, "Tags": [tag]});
        let web = |node, status, tag| {
            let service =
                json!({"ID": "web", "Service": "web", "Address": "", "Port": 8080, "Tags": [tag], "Meta": {"n": "7"}});
            json!({"Node": {"Node": node, "Address": node}, "Service": service, "Checks": [{"Status": status}]})
        };
        let tree = ["app/", "app/db/host", "app/db/port", "app/name"].map(|key| pair(key, &key.as_bytes()[4..]));
        let found = [
            (r#"Consul key "name""#, json!([pair("name", b"shop")])),
            (r#"Consul key "name" (dc "east")"#, json!([pair("name", b"eastern")])),
            (r#"Consul key "doc""#, json!([pair("doc", br#"{"a": {"b": 1}}"#)])),
            (r#"Consul key "binary""#, json!([pair("binary", b"\xff\x00")])),
            (r#"Consul folder "app""#, json!(tree)),
            (r#"Consul folder "app/""#, json!(tree)),
            (
                r#"Consul service "web""#,
                json!([web("c", "passing", "x"), web("b", "critical", "x"), web("a", "passing", "y")]),
            ),
            (
                r#"service "peer""#,
                json!([peer("p2", "passing", "x"), peer("p1", "passing", "y"), peer("p3", "failing", "x")]),
            ),
            (
                r#"variable "paint""#,
                json!({"Path": "paint", "Items": {"colour": "teal", "pass": SECRET}, "CreateTime": 0}),
            ),
            (r#"variable list """#, json!([{"Path": "paint"}])),
            (
                r#"Vault secret "kv/db""#,
                json!({"lease_duration": 60, "data": {"data": {"user-name": "ann", "n": 48000000}}}),
            ),
        ];
        let others = [
            (r#"Consul key "slow""#, None),
            (r#"Consul key "far""#, Some(InputAnswer::Unreachable("no route".into()))),
            (r#"variable "theirs""#, Some(InputAnswer::Denied("no policy".into()))),
        ];
        let all = found.map(|(name, json)| (name, Some(InputAnswer::Found(json)))).into_iter().chain(others);
        Self(all.map(|(name, answer)| (name.into(), answer)).collect())
    }
}

impl RenderContext for Stores {
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>> {
        self.0.get(&input.to_string()).cloned().unwrap_or(Some(InputAnswer::Absent)).map(Arc::new)
    }

    fn env(&mut self, name: &str) -> Option<String> {
        [("HOME", "/home"), ("TOKEN", SECRET)].iter().find(|(known, _)| *known == name).map(|&(_, value)| value.into())
    }

    fn is_secret(&mut self, name: &str) -> bool {
        name == "TOKEN"
    }

    fn namespace(&self) -> &str {
        "default"
    }

    fn now(&self) -> Timestamp {
        Timestamp(1_709_622_489_500_000_000)
    }

    fn random(&mut self) -> u64 {
        1
    }

    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        vec![
            ("lo".into(), [127, 0, 0, 1].into()),
            ("eth0".into(), [10, 0, 0, 5].into()),
            ("eth1".into(), [192, 168, 5, 9].into()),
        ]
    }
}

fn render(text: &str) -> Result<Rendering, crate::Error> {
    Template::parse(text, "", "")?.render(&mut Stores::new())
}

fn outcome(text: &str) -> String {
    match render(text) {
        Ok(Rendering::Text(bytes)) => String::from_utf8(bytes).unwrap(),
        Ok(Rendering::Unanswered) => "unanswered".into(),
        Ok(Rendering::Missing(missing)) => format!("lacks: {}", MissingInputs::new(missing)),
        Err(error) => error.to_string(),
    }
}

#[track_caller]
fn check(cases: &[(&str, &str)]) {
    let outcomes = cases.iter().map(|&(text, expected)| (text, expected, outcome(text)));
    let wrong: Vec<_> = outcomes.filter(|(_, expected, got)| got != expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn go_syntax_works_in_full() {
    check(&[
        ("a \n{{- 1 -}}\n b{{/* note */}} {{- /* note */ -}} c", "a1bc"),
        (
            r#"{{"\t\x41\u00e9\101"}}{{`\n`}} {{'a'}} {{0x1F}} {{017}} {{1_000}} {{-3}} {{1.5e3}} {{.5}}"#,
            "\tAéA\\n 97 31 15 1000 -3 1500 0.5",
        ),
        ("{{if 0}}a{{else if ``}}b{{else with `c`}}{{.}}{{else}}d{{end}}", "c"),
        (
            "{{range $i, $x := split `,` `a,b,c,d`}}{{if eq $i 1}}{{continue}}{{else if eq $x `d`}}{{break}}{{end}}{{$i}}{{.}}{{end}}",
            "0a2c",
        ),
        ("{{range 3}}{{.}}{{end}}{{range loop 0}}x{{else}}none{{end}}", "012none"),
        ("{{$x := 1}}{{if true}}{{$x = 2}}{{$x := 3}}{{$x}}{{end}}{{$x}}", "32"),
        (
            r#"{{define "t"}}<{{.}}{{$}}>{{end}}{{template "t" 1}}{{block "b" 2}}{{.}}{{end}}{{executeTemplate "t" "a" | toUpper}}"#,
            "<11>2<AA>",
        ),
        (
            "{{or 0 `` `x` (index 1 1)}} {{and 1 0 (index 1 1)}} {{not 0}} {{eq 2 1 2}} {{lt `a` `b`}} {{ge 2 2.5}}",
            "x 0 true true true false",
        ),
        (
            "{{print 1 2 `a` 3}}|{{println 1 `a`}}|{{len `é`}}|{{slice `hello` 1 3}}|{{(parseJSON `[[4]]`) | len}}",
            "1 2a3|1 a\n|2|el|1",
        ),
        ("{{html `<'>`}} {{js `a'<`}} {{urlquery `a b/é`}}", r"&lt;&#39;&gt; a\'\u003C a+b%2F%C3%A9"),
        (
            r#"{{printf "%05d|%-4s|%q|%.2f|%#x|%+d|%v|%e|%%|%[2]s" -42 "ab" "a\n" 2.345 255 1 true 1500.0}}"#,
            r#"-0042|ab  |"a\n"|2.35|0xff|+1|true|1.500000e+03|%|ab"#,
        ),
    ]);
    let other_delimiters = Template::parse("{{ kept }} [[- env `HOME` ]]", "[[", "]]").unwrap();
    assert_eq!(other_delimiters.render(&mut Stores::new()), Ok(Rendering::Text("{{ kept }}/home".into())));
}

#[test]
fn helper_functions_do_as_documented() {
    check(&[
        (
            "{{5 | subtract 2}} {{10 | divide 4}} {{divide 4.0 10}} {{modulo 2 5}} {{maximum 2 5}} {{sprig_sub `9` 2}}",
            "3 2 2.5 1 5 7",
        ),
        (
            "{{`a.b` | replaceAll `.` `_`}} {{`foo.bar` | regexReplaceAll `foo([.a-z]+)` `$1`}} {{toTitle `an_a b-c`}}",
            "a_b .bar An_a B-C",
        ),
        (
            r#"{{"a\n\nb" | indent 2}}{{"c" | sprig_nindent 1}} {{sprig_snakecase "HTTPServerName"}}"#,
            "  a\n\n  b\n c http_server_name",
        ),
        (
            "{{`a:1,b:2` | splitToMap `,` `:`}} {{containsAll (split `,` `a,b`) (split `,` `b,c,a`)}}",
            "map[a:1 b:2] true",
        ),
        (
            "{{range loop `1` `3`}}{{.}}{{end}} {{len (scratch.MapValues `none`)}} {{(sprig_splitn `=` 2 `a=b=c`)._1}}",
            "12 0 b=c",
        ),
        (
            "{{sprig_ext `a.b/c.d`}}{{sprig_ext `a.b/c`}} {{sprig_all 1 ``}} {{sprig_any 1 ``}} {{sprig_pluck `a` (sprig_dict `a` 1) sprig_dict}}",
            ".d false true [1]",
        ),
        ("{{timestamp `05.999Z07:00`}} {{timestamp `05.00`}}", "09.5Z 09.50"),
        ("{{md5sum `a`}} {{base64Encode `hi?` | base64Decode}}", "0cc175b9c0f1b6a831c399e269772661 hi?"),
        (
            "{{timestamp}} {{timestamp `unix`}} {{sprig_now.Format `Mon Jan _2 3:04PM .000`}}",
            "2024-03-05T07:08:09Z 1709622489 Tue Mar  5 7:08AM .500",
        ),
        (
            "{{scratch.MapSet `m` `b/c` 1}}{{scratch.MapSetX `m` `b/c` 2}}{{scratch.Get `m` | explodeMap | toJSON}}",
            r#"{"b":{"c":1}}"#,
        ),
        ("{{toJSON `<a>`}} {{toUnescapedJSON `<a>`}} {{envOrDefault `NONE` `d`}}", r#""\u003ca\u003e" "<a>" d"#),
        (
            r#"{{parseJSON `{"a": [1, {"b": "no", "c": "5"}], "d": {"e": "10.0.0.1"}}` | toYAML}}"#,
            "a:\n- 1\n- b: \"no\"\n  c: \"5\"\nd:\n  e: 10.0.0.1",
        ),
        ("{{tree `app` | explode | toTOML}}", "name = \"name\"\n\n[db]\n  host = \"db/host\"\n  port = \"db/port\""),
        (r#"{{parseYAML "a: &x {b: 1}\nc: {<<: *x, d: '2'}" | toJSON}}"#, r#"{"a":{"b":1},"c":{"b":1,"d":"2"}}"#),
        ("{{mergeMap (sprig_dict `a` 1) (sprig_dict `a` 2 `b` 3)}} {{sprig_untilStep 5 0 -2}}", "map[a:1 b:3] [5 3 1]"),
        (
            r#"{{sockaddr "GetPrivateIP"}} {{sockaddr `GetPrivateInterfaces | include "network" "192.168.5.0/24" | attr "name"`}}"#,
            "10.0.0.5 eth1",
        ),
    ]);
}

#[test]
fn whole_numbers_come_out_as_they_went_in() {
    check(&[
        (r#"{{(parseJSON `{"cap": 48000000}`).cap}} {{parseFloat "48000000"}}"#, "48000000 48000000"),
        ("{{parseJSON `[9007199254740993, 48000000, 0.5]` | toJSON}}", "[9007199254740993,48000000,0.5]"),
        ("{{with secret `kv/db`}}{{printf `%d %v` .Data.data.n .Data.data.n}}{{end}}", "48000000 48000000"),
    ]);
}

#[test]
fn inputs_have_the_shapes_that_files_expect() {
    check(&[
        (
            "{{key `/name`}} {{key `name@east`}} {{keyOrDefault `none` `d`}} {{keyExists `none`}}",
            "shop eastern d false",
        ),
        (
            "{{range ls `app/`}}{{.Key}}={{.Value}}{{end}} {{range $k, $v := tree `app` | byKey}}{{$k}}{{len $v}}{{end}}",
            "name=name db2",
        ),
        ("{{range service `web`}}{{.Address}}:{{.Port}}{{.ServiceMeta.none}} {{end}}", "a:8080 c:8080 "),
        (
            "{{range service `x.web|any`}}{{.Node}} {{.Status}} {{.Tags.Contains `x`}},{{end}}",
            "b critical true,c passing true,",
        ),
        (
            "{{range $k, $_ := service `web` | byMeta `n|int`}}{{$k}}{{end}} {{len (service `web` | byTag).none}}",
            "00007 0",
        ),
        ("{{range nomadService `peer`}}{{.ID}}{{end}} {{range nomadService `x.peer|any`}}{{.ID}}{{end}}", "p1p2 p2p3"),
        ("{{len (nomadService 1 `me` `peer`)}} {{range nomadVarList}}{{.}}{{.Path}}{{end}}", "1 paintpaint"),
        (
            "{{with nomadVar `paint`}}{{.colour}} {{.colour.Value}} {{.colour | toJSON}} {{eq .colour `teal`}} {{.Keys}}{{end}}",
            r#"teal teal "teal" true [colour pass]"#,
        ),
        (
            "{{with nomadVar `paint`}}{{(index .Tuples 0).V}} {{.Metadata.Path}} {{.Parent.Items.colour}} {{.Metadata.CreateTime.Unix}}{{end}}",
            "teal paint teal 0",
        ),
        ("{{with secret `kv/db`}}{{index .Data.data `user-name`}} {{.LeaseDuration}}{{end}}", "ann 60"),
    ]);
    assert_eq!(render("{{key `binary`}}"), Ok(Rendering::Text(b"\xff\x00".into())));
}

#[test]
fn corners_are_rendered_as_consul_template_renders_them() {
    check(&[
        ("{{keyOrDefault `` `d`}} {{keyExists ``}} {{service ``}} {{tree ``}} {{ls ``}}", "d false [] [] []"),
        ("{{range service `web|any`}}{{.Checks.AggregatedStatus}} {{end}}", "passing critical passing "),
        ("{{toTitle `it's o'Neil a.b c-d`}}, {{sprig_title `it's`}}", "It's O'Neil A.b C-D, It'S"),
        ("{{printf `%s` 5}}", "line 1, column 3: `printf`: `%s` cannot print a number"),
        ("{{printf `%s` (secret `kv/db`).Data.data.n}}", "48000000"),
    ]);
}

#[test]
fn all_that_is_missing_is_named_at_once() {
    check(&[
        (
            "{{key `a` | parseInt | add 1}}{{with nomadVar `v`}}{{.x}}{{key `b`}}{{end}}{{key (key `a`)}}",
            r#"lacks: Consul key "a" does not exist; Consul key "b" does not exist; variable "v" does not exist"#,
        ),
        ("{{if key `a`}}{{key `b`}}{{else}}{{key `c`}}{{end}}", r#"lacks: Consul key "a" does not exist"#),
        ("{{key `a`}}{{keyOrDefault `slow` `d`}}", "unanswered"),
        ("{{keyOrDefault `far` `d`}}", r#"lacks: Consul key "far" cannot be fetched: no route"#),
        ("{{nomadVarExists `theirs`}}", r#"lacks: access to variable "theirs" is denied: no policy"#),
        ("{{safeLs `none`}}", r#"lacks: Consul folder "none" is empty"#),
        ("{{range ls `none`}}x{{end}}{{range nomadService `none`}}x{{end}}.", "."),
    ]);
}

#[test]
fn an_absent_item_is_missing_if_it_is_used_but_not_if_it_is_tested() {
    let no_color = r#"lacks: variable "paint" has no item "color""#;
    check(&[
        ("{{with nomadVar `paint`}}{{.color}}{{end}}", no_color),
        ("{{with nomadVar `paint`}}{{$c := index . `color`}}{{$c.Value | toJSON}}{{end}}", no_color),
        (
            "{{with nomadVar `paint`}}{{if .color}}a{{end}}{{or .color `b`}}{{.color | sprig_default `c`}}{{eq .color `x`}}{{end}}",
            "bcfalse",
        ),
        ("{{with nomadVar `paint`}}{{sprig_first .color}}{{end}}", no_color),
        ("{{(secret `kv/db`).Data.user}}", r#"lacks: Vault secret "kv/db" has no item "user""#),
        ("\n{{(key `doc` | parseJSON).a.c}}", r#"lacks: the value at line 2 has no item "c""#),
        ("{{(index (nomadService `none`) 0).Port}}", r#"lacks: the value at line 1 has no item "0""#),
        ("{{.Name}}", r#"line 1, column 1: there is no item "Name""#),
    ]);
}

#[test]
fn mistakes_are_found_with_their_positions() {
    check(&[
        ("a\n  {{ kye `a` }}", "line 2, column 6: drover does not have the function `kye`; did you mean `key`?"),
        (
            "{{ plugin `x` }}",
            "line 1, column 4: drover does not have the function `plugin`: it would run a program outside the task",
        ),
        ("{{ if 1 }}\n", "line 1, column 1: this block has no `end`"),
        ("{{ key `a` ", "line 1, column 1: this action has no closing `}}`"),
        ("{{ `a` | key `b` }}", "line 1, column 10: `key` takes 1 argument, and is given 2"),
        ("{{ with $a := 1 }}{{ end }}{{ $a }}", "line 1, column 31: the variable $a is not declared here"),
        ("{{ break }}", "line 1, column 1: `break` is not inside a `range`"),
        ("{{ template `t` }}", r#"line 1, column 1: no template "t" is defined"#),
        (
            "{{ range service `web` }}{{ .Adress }}{{ end }}",
            "line 1, column 29: there is no field `.Adress` here; did you mean `Address`?",
        ),
        ("{{ eq 1 `1` }}", "line 1, column 4: `eq`: a number cannot be compared with a string"),
    ]);
}

#[test]
fn no_error_quotes_a_value() {
    let uses = [
        "parseInt",
        "parseJSON",
        "printf `[%s` | parseYAML",
        "base64Decode",
        "add 1",
        "printf `%d`",
        "printf `(%s` | regexMatch `` | len",
    ];
    for function in uses {
        let error = render(&format!("{{{{ (nomadVar `paint`).pass | {function} }}}}")).unwrap_err();
        assert!(!error.message.contains(SECRET), "{error}");
    }
    let Ok(Rendering::Missing(missing)) = render("{{ secret `login` (print `password=` (nomadVar `paint`).pass) }}")
    else {
        panic!("the secret is not missed");
    };
    assert!(!format!("{missing:?}").contains(SECRET));
}

#[test]
fn a_name_made_from_a_secret_is_never_shown() {
    let hidden = r#"lacks: Consul key "<made from a secret at line 1>" does not exist"#;
    check(&[
        ("{{with nomadVar `paint`}}{{key (printf `users/%s@east` .pass)}}{{end}}", hidden),
        ("{{$p := (nomadVar `paint`).pass | base64Encode}}{{$q := ``}}{{$q = $p}}{{$q | toUpper | key}}", hidden),
        ("{{range $k, $v := nomadVar `paint`}}{{key $v}}{{end}}", hidden),
        ("{{define `t`}}{{key $}}{{end}}{{template `t` (env `TOKEN`)}}", hidden),
        ("{{define `t`}}{{env `TOKEN`}}{{end}}{{key (executeTemplate `t`)}}", hidden),
        ("{{scratch.Set `s` (or `` (env `TOKEN`))}}{{scratch.Get `s` | key}}", hidden),
        (
            "{{index (key `doc` | parseJSON) (env `TOKEN`)}}",
            r#"lacks: the value at line 1 has no item "<made from a secret at line 1>""#,
        ),
        (
            "\n{{(secret `kv/db`).Data.data | sprig_values | sprig_last | secret}}",
            r#"lacks: Vault secret "<made from a secret at line 2>" does not exist"#,
        ),
        ("{{sprig_fail (env `TOKEN`)}}", "line 1, column 3: `sprig_fail`: <made from a secret at line 1>"),
    ]);
    let named = r#"lacks: Consul key "shop/home" does not exist"#;
    check(&[
        ("{{with nomadVar `paint`}}{{.pass}}{{key (print (key `name`) (env `HOME`))}}{{end}}", named),
        ("{{print (env `TOKEN`) (key `shop/home`)}}", named),
        ("{{secret `login` (print `p=` (env `TOKEN`))}}", r#"lacks: Vault secret "login" does not exist"#),
    ]);
}

#[test]
fn regular_expressions_mean_what_they_do_in_go() {
    check(&[
        (
            r"{{regexMatch `^\w{3,200}$` `web_1`}} {{regexMatch `\w|\d` `é٣`}} {{regexMatch `a\b` `aé`}}",
            "true false true",
        ),
        (r"{{regexReplaceAll `\${(\w+)}` `<$1>` `a${b}`}} {{regexReplaceAll `\<|\>|x{,2}` `` `<a>x{,2}`}}", "a<b> a"),
        (r"{{regexReplaceAll `[[\]&&]` `` `[a]&`}} {{regexReplaceAll `[][:digit:]]` `` `a1]`}}", "a a"),
        (r"{{regexMatch `^\Qa.b\E\p{Greek}\x{41}{2}$` `a.bαAA`}} {{sprig_regexQuoteMeta `a-1.*`}}", r"true a-1\.\*"),
        ("{{range $n := 2000}}{{if regexMatch (print `^n` $n `$`) `n7`}}{{$n}}{{end}}{{end}}", "7"),
    ]);
}

#[test]
fn what_would_grow_without_end_meets_a_limit() {
    let deep = format!("{{{{ {}1{} }}}}", "(".repeat(5000), ")".repeat(5000));
    let bomb = (1..40).fold("a0: &a0 [x]\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    for text in [
        "{{ range 1000000000000 }}{{ end }}",
        "{{ loop 1000000000000 }}",
        "{{ sprig_repeat 9000000 `a` | split `` | len }}",
        "{{ sprig_repeat 600000 `0,` | printf `[%s0]` | parseJSON | len }}",
        "{{ $l := sprig_list 1 }}{{ range 19 }}{{ $l = sprig_list $l $l }}{{ end }}{{ toJSONPretty $l | len }}",
        "{{ regexMatch `(a{1000}){1000}` `a` }}",
        "{{ regexMatch (sprig_repeat 99999 `a`) `a` }}",
        "{{ sprig_repeat 9000000 `a` | regexMatch `[ab]*a[ab]{900}c` }}",
        "{{ key (sprig_repeat 9999 `a`) }}",
        "{{ index (nomadVar `paint`) (sprig_repeat 9999 `a`) }}",
        "{{ sprig_repeat 1000000000000 `ab` }}",
        "{{ $s := `ab` }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}",
        "{{ $l := 1 }}{{ range 99 }}{{ $l = sprig_list $l $l }}{{ end }}",
        "{{ $l := 1 }}{{ range 9999 }}{{ $l = sprig_list $l }}{{ end }}",
        "{{ define `t` }}{{ if 1 }}{{ executeTemplate `t` }}{{ end }}{{ end }}{{ template `t` }}",
        &format!("{{{{ parseYAML `{bomb}` }}}}"),
        &deep,
    ] {
        assert!(outcome(text).contains("the limit of"), "{text}");
    }
}

#[test]
fn a_template_cut_off_anywhere_is_refused_or_rendered() {
    let text = r#"é{{- define "t" -}}{{ range $i, $é := .a | sprig_list '\'' 1e+2 "\u00e9" }}{{/* é */}}{{ (printf `%-5[1]v` $i) }}{{ else }}{{ end }}{{ end }}"#;
    let refused = text.char_indices().filter(|&(end, _)| render(&text[..end]).is_err()).count();
    assert_eq!((refused, outcome(text)), (text.chars().count() - 3, "é".into()));
}

#[test]
fn values_reach_the_environment_as_they_are() {
    let text = "\u{feff}# note\r\n A=left#right\r\nexport B = two 'quoted' words # note\nC='a \"b\" #c' #d\nD=\"x\\n\\\"\"\nE=\nF=\"a\" \"b\"\nG=#1\n";
    let read = serde_json::to_value(read_env_file(text.as_bytes()).unwrap()).unwrap();
    let expected: Value = json!({"A": "left#right", "B": "two 'quoted' words", "C": "a \"b\" #c", "D": "x\n\"", "E": "", "F": "\"a\" \"b\"", "G": "#1"});
    assert_eq!(read, expected);
    for bad in [SECRET.to_owned(), format!("A=\"\\q{SECRET}\""), format!("a b={SECRET}")] {
        let error = read_env_file(format!("\n{bad}").as_bytes()).unwrap_err();
        assert!(error.line == 2 && !error.to_string().contains(SECRET), "{error}");
    }
}

#[test]
fn an_unset_port_or_fact_of_the_node_may_be_tested_but_not_printed() {
    for (text, name) in [
        ("{{env `NOMAD_PORT_htpp`}}", "NOMAD_PORT_htpp"),
        ("{{$rack := env `meta.rack`}}{{$rack}}", "meta.rack"),
        ("{{printf `%s:%s` (env `HOME`) (env `attr.os.nam`) | toUpper}}", "attr.os.nam"),
        ("{{or (env `OTHER`) (env `node.uniqe.name`)}}", "node.uniqe.name"),
    ] {
        let error = render(text).unwrap_err().to_string();
        assert!(error.contains(&format!("it prints {name:?}, which is not set")), "{text}: {error}");
    }
    check(&[
        ("[{{env `OTHER`}}]", "[]"),
        ("{{if env `meta.rack`}}{{env `meta.rack`}}{{else}}none{{end}} {{env `HOME`}}", "none /home"),
        (
            "{{or (env `meta.rack`) `r0`}} {{env `meta.rack` | sprig_default `r1`}} [{{or (env `meta.rack`) ``}}]",
            "r0 r1 []",
        ),
        ("{{eq (env `meta.rack`) ``}} {{envOrDefault `meta.rack` `r2`}}", "true r2"),
    ]);
}
