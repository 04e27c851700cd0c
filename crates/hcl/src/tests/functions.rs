//! The built-in functions.

use std::io;

use rsa::pkcs1::{EncodeRsaPrivateKey, LineEnding};
use rsa::{BoxedUint, PrivateKey};
use serde_json::json;

use super::{fails, gives, run, run_with};
use crate::{Files, Inputs, Sources};

/// Each line is a call, then ` => `, then its result as JSON.
#[track_caller]
fn table(lines: &str) {
    for (call, result) in lines.lines().filter_map(|line| line.rsplit_once(" => ")) {
        gives(call, serde_json::from_str(result).unwrap());
    }
}

#[test]
fn collections() {
    table(
        r#"
        chunklist([1, 2, 3], 2) => [[1, 2], [3]]
        [coalesce(null, "", "b"), coalescelist([], [1])] => ["", [1]]
        compact(["a", "", null, 1]) => ["a", "1"]
        concat([1], [], [2]) => [1, 2]
        [contains([1], 1), contains([1], "1")] => [true, false]
        distinct([2, 1, 2]) => [2, 1]
        [element([1, 2], 3), element([1, 2], -1), index([7, 8], 1)] => [2, 2, 8]
        flatten([[1, [2]], [], 3]) => [1, 2, 3]
        [keys({ b = 1, a = 2 }), values({ b = 1, a = 2 }), length({ a = 1 })] => [["a", "b"], [2, 1], 1]
        [lookup({ a = 1 }, "a", 0), lookup({ a = 1 }, "b", 0)] => [1, 0]
        merge({ a = 1, b = 1 }, null, { b = 2 }) => {"a": 1, "b": 2}
        [range(2), range(3, 1), range(0, 0.3, 0.1), range(0)] => [[0, 1], [3, 2], [0, 0.1, 0.2], []]
        [reverse([1, 2]), slice([1, 2, 3], 1, 2), sort(["b", 10, 9])] => [[2, 1], [2], ["10", "9", "b"]]
        [setintersection([1, 2], [2, 3]), setunion([2], [1, 2])] => [[2], [1, 2]]
        [setproduct([1, 2], ["a", "b"]), setproduct([1], [])] => [[[1, "a"], [1, "b"], [2, "a"], [2, "b"]], []]
        zipmap(["a"], [1]) => {"a": 1}
        [try(var.pets[9], "none"), can(var.pets[0]), can(1 / 0)] => ["none", true, false]
        convert(["2", 1, 2], set(number)) => [1, 2]
        "#,
    );
    fails("element([], 0)", "empty list");
    fails("range(1, 5, -1)", "never reaches");
    fails("slice([1], 0, 2)", "a list of 1");
    fails("upper()", "takes 1 argument, but has 0");
}

#[test]
fn strings() {
    table(
        r#"
        [chomp("a\r\n\n"), trimspace(" a\n"), trim("?a!", "!?")] => ["a", "a", "a"]
        [trimprefix("aab", "a"), trimsuffix("abb", "b")] => ["ab", "ab"]
        [lower("ÉA"), upper("éa"), title("ab-c d_e")] => ["éa", "ÉA", "Ab-C D_e"]
        [indent(2, "a\nb"), join("-", [1], ["b"]), replace("aXa", "a", "")] => ["a\n  b", "1-b", "X"]
        regex_replace("v1.2", "(\\d)\\.(\\d)", "$${2}_$1") => "v2_1"
        [split(",", "a,"), split(",", ""), split("", "ab")] => [["a", ""], [""], ["a", "b"]]
        [strlen("e\u0301x"), strrev("ab"), substr("hello", -3, -1), substr("hello", 1, 2)] => [2, "ba", "llo", "el"]
        format("%5.2f|%q|%v|%05d|%#x|%-3s|%e|%t|%%", 1.234, "a", [1], -12, 255, "a", 12345.678, true) => " 1.23|\"a\"|[1]|-0012|0xff|a  |1.234568e+04|true|%"
        format("%[2]s %[1]v %.3g", 48000000, 1234.5) => "1234.5 48000000 1.23e+03"
        formatlist("%s=%d", "n", [1, 2]) => ["n=1", "n=2"]
        "#,
    );
    fails("format(\"%s %s\", 1)", "no value for `%s`");
    fails("format(\"%s\", 1, 2)", "uses 1");
    gives(r#"regex_replace("é-ab\\w", "\\w{2,63}|\\\\w", "x")"#, json!("é-xx"));
    gives(r#"regex_replace("{a} <b> 1+1", "{a}|\\<b\\>|\\Q1+1\\E", "x")"#, json!("x x x"));
    fails("regex_replace(\"a\", \"(\", \"\")", "bad pattern");
}

#[test]
fn numbers_times_and_addresses() {
    table(
        r#"
        [abs(-1.5), ceil(1.1), floor(-1.1), signum(-3), log(16, 2), max([1, 3]...), min(2, 1)] => [1.5, 2, -2, -1, 4, 3, 1]
        [pow(3, 39), pow(4, 0.5), parseint("-Ff", 16), parseint("A", 62)] => [4052555153018976267, 2, -255, 36]
        formatdate("EEE D MMM YY, H 'o''clock' aa ZZZ", "2021-03-04T15:06:07-08:00") => "Thu 4 Mar 21, 3 o'clock pm -0800"
        [timeadd("2021-12-31T23:30:00Z", "1.5h"), timeadd("2021-01-01T00:00:00+02:00", "-1m30s")] => ["2022-01-01T01:00:00Z", "2020-12-31T23:58:30+02:00"]
        [cidrhost("10.1.2.9/24", 5), cidrhost("10.1.2.0/24", -2), cidrnetmask("10.0.0.0/20")] => ["10.1.2.5", "10.1.2.254", "255.255.240.0"]
        [cidrsubnet("10.0.0.0/16", 8, 3), cidrsubnet("fd00::/48", 16, 10)] => ["10.0.3.0/24", "fd00:0:0:a::/64"]
        cidrsubnets("10.0.0.0/16", 8, 4, 8) => ["10.0.0.0/24", "10.0.16.0/20", "10.0.32.0/24"]
        "#,
    );
    fails("cidrhost(\"10.0.0.0/30\", 4)", "no room");
    fails("cidrsubnet(\"10.0.0.0/16\", 1, 2)", "no room");
    fails("cidrsubnets(\"255.255.255.0/24\", 1, 1, 1)", "no room for subnet 3");
    fails("cidrsubnet(\"10.0.0.0/30\", 3, 0)", "no room");
    gives(
        "[cidrhost(\"::/0\", -1), cidrsubnet(\"::/0\", 0, 0)]",
        json!(["ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "::/0"]),
    );
    fails("log(0, 2)", "no finite result");
}

#[test]
fn encodings() {
    table(
        r#"
        [base64encode("é"), base64decode("w6k="), urlencode("a b~*/é")] => ["w6k=", "é", "a+b~%2A%2F%C3%A9"]
        csvdecode("a,b\n1,\"x,y\"") => [{"a": "1", "b": "x,y"}]
        jsonencode({ b = "<", a = 1e21 }) => "{\"a\":1000000000000000000000,\"b\":\"\\u003c\"}"
        jsondecode("{\"a\": [1.5, null, \"\\n\"]}") => {"a": [1.5, null, "\n"]}
        yamldecode("a: &x {p: yes, q: '1'}\nb: {<<: *x, q: 2}") => {"a": {"p": true, "q": "1"}, "b": {"p": true, "q": 2}}
        yamlencode({ a = [1, { c = "x\ny" }], d = {}, e = { f = [[1, 2]] } }) => "\"a\":\n- 1\n- \"c\": |-\n    x\n    y\n\"d\": {}\n\"e\":\n  \"f\":\n  - - 1\n    - 2\n"
        [for v in [[" a\n\n", "a \nb\t", join("  ", range(60))]] : yamldecode(yamlencode(v)) == v] => [true]
        "#,
    );
    fails("csvdecode(\"a,a\\n1,2\")", "two columns");
    fails("yamldecode(\"&a [*a]\")", "its own anchor");
}

#[test]
fn hashes_match_their_published_vectors() {
    table(
        r#"
        [md5("abc"), sha1("abc")] => ["900150983cd24fb0d6963f7d28e17f72", "a9993e364706816aba3e25717850c26c9cd0d89d"]
        [substr(sha256("abc"), 0, 16), substr(sha512("abc"), 0, 16)] => ["ba7816bf8f01cfea", "ddaf35a193617aba"]
        uuidv5("dns", "www.example.com") => "2ed6657d-e927-568b-95e1-2665a8aea6a2"
        [uuidv4() == uuidv4(), substr(uuidv4(), 14, 1)] => [false, "4"]
        "#,
    );
    let hash = run("it = bcrypt(\"quince\", 4)").unwrap();
    assert!(bcrypt::verify("quince", hash["it"].as_str().unwrap()).unwrap());
}

#[test]
fn rsadecrypt_undoes_encryption() {
    // Primes just below round numbers make a key that is plainly nobody's secret.
    let all_ones = BoxedUint::max(512);
    let one = BoxedUint::one_with_precision(512);
    let p = all_ones.wrapping_sub(BoxedUint::from(568u32));
    let q = all_ones.wrapping_sub(one << 500u32).wrapping_sub(BoxedUint::from(1120u32));
    let key = PrivateKey::from_p_q(p, q, 65537u32.into()).unwrap();
    let pem = key.to_pkcs1_pem(LineEnding::LF).unwrap();
    let sealed = "wCHqqNdcPBfS2pNSMaQv3ijUKYkSfd4lcUSB7bHzzzNg3zf3+lXlZBxlsSwAJ1MZcBWMAEJAh3gKaSPgfU6RdY\
                  5mm4JexwgU+XPzuWEAlzlTKn5yfqX0lt1sMr9vgcdmU4RYR0qyJD/tiLAvHDgTZC0Yo8BB0z3Io9YMdJmYsYI=";
    gives(&format!("rsadecrypt(\"{sealed}\", <<KEY\n{}KEY\n)", *pem), json!("quince"));
    fails("rsadecrypt(\"eA==\", \"no key\")", "RSA private key");
}

struct FakeFiles;

impl Files for FakeFiles {
    fn read(&self, path: &str, _: usize) -> io::Result<Vec<u8>> {
        if self.is_file(path)? { Ok(b"hi ${NAME} $${kept}".to_vec()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    fn is_file(&self, path: &str) -> io::Result<bool> {
        Ok(path == "a.txt")
    }

    fn list(&self, _: &str, _: usize) -> io::Result<Vec<String>> {
        Ok(["sub/c.txt", "b.md", "a.txt"].map(String::from).to_vec())
    }

    fn absolute(&self, path: &str) -> io::Result<String> {
        Ok(format!("/jobs/{path}"))
    }

    fn home(&self) -> Option<String> {
        Some("/home/me".into())
    }
}

#[test]
fn files_are_seen_only_through_the_callers_reader() {
    let text = r#"
        text  = replace(file("a.txt"), "$${NAME}", "you")
        facts = [fileexists("b"), abspath("x/../y"), pathexpand("~/k"), basename("a/b/"), dirname("a/b/c"), dirname("a")]
        sets  = [fileset(".", "*.{txt,md}"), fileset(".", "**/*.txt")]
    "#;
    let expected = json!({
        "text": "hi you $${kept}",
        "facts": [false, "/jobs/y", "/home/me/k", "b", "a/b", "."],
        "sets": [["a.txt", "b.md"], ["a.txt", "sub/c.txt"]],
    });
    assert_eq!(
        run_with(Sources::default(), text, &Inputs { files: Some(&FakeFiles), ..Inputs::default() }),
        Ok(expected)
    );
    for call in
        ["try(file(\"a.txt\"), 1)", "filebase64(\"a\")", "fileexists(\"a\")", "abspath(\"a\")", "pathexpand(\"~\")"]
    {
        fails(call, "no file may be read");
    }
}

#[test]
fn a_function_that_reads_a_run_time_name_is_refused_or_warned_of() {
    for call in [r#"upper("${NOMAD_DC}")"#, r#"trimprefix(node.datacenter, "dc")"#, r#"coalesce(meta.rack, "none")"#] {
        fails(call, "not the value that it has at run time");
    }
    let warnings = |text: &str| {
        let mut sources = crate::Sources::default();
        let file = sources.add("test.hcl", text);
        let diagnostics = crate::evaluate(&mut sources, file, &crate::Inputs::default()).diagnostics;
        assert!(diagnostics.iter().all(|diagnostic| !diagnostic.is_error()), "{text}");
        diagnostics.len()
    };
    assert_eq!(warnings(r#"a = lower("App-${node.class}")"#), 1);
    assert_eq!(warnings("locals { dc = node.datacenter }\na = title(local.dc)"), 1);
    assert_eq!(warnings(r#"a = contains(["x"], node.class)"#), 1);
    for carries in
        [r#"format("%s:80", NOMAD_IP_web)"#, r#"replace("@IP@", "@IP@", NOMAD_IP_web)"#, r#"upper("$${NOMAD_DC}")"#]
    {
        assert_eq!(warnings(&format!("a = {carries}")), 0, "{carries}");
    }
}
