//! Settings as people write them.

use std::time::Duration;

use drover_model::plan::Algorithm;
use drover_model::{Mhz, Mib};

use crate::address::Host;
use crate::load::load_on;
use crate::{Error, FLAGS, FlagKind, LogLevel, Request, Settings, join_address};

const SERVER: &str = "data_dir = \"/srv/d\"\nserver { enabled = true, bootstrap_expect = 1 }\n";

fn load(request: &Request) -> Result<Settings, Error> {
    let addresses = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "203.0.113.9"), ("eth1", "10.1.2.3")];
    let addresses = addresses.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap())).to_vec();
    load_on(request, &Host { name: "oak".into(), addresses })
}

fn request(dev: bool, texts: &[&str]) -> Request {
    let texts = texts.iter().enumerate().map(|(n, text)| (format!("{n}.hcl"), (*text).to_owned())).collect();
    Request { dev, texts, ..Request::default() }
}

fn with_flags(mut request: Request, flags: &[(&str, &[&str])]) -> Request {
    for (name, values) in flags {
        let flag = FLAGS.iter().find(|flag| flag.name == *name).unwrap();
        request.flags.push((flag, values.iter().map(|&value| value.to_owned()).collect()));
    }
    request
}

fn dev(text: &str) -> Settings {
    load(&request(true, &[text])).unwrap()
}

#[track_caller]
fn refused(request: &Request, words: &[&str]) {
    let errors = load(request).unwrap_err().to_string();
    assert!(words.iter().all(|word| errors.contains(word)), "{words:?} are not all in:\n{errors}");
}

#[test]
fn by_default_an_agent_listens_on_loopback_with_acls_and_without_raw_exec() {
    let settings = load(&request(false, &[SERVER, "client { enabled = true }"])).unwrap();
    assert_eq!((settings.http[0].address.to_string(), settings.http[0].tls), ("127.0.0.1:4646".into(), false));
    assert_eq!((settings.rpc.to_string(), settings.name.as_str()), ("127.0.0.1:4647".into(), "oak"));
    assert!(settings.acl.enabled);
    assert_eq!(settings.client.unwrap().raw_exec(), None);
}

#[test]
fn a_key_matches_in_any_letter_case_but_only_once() {
    assert_eq!(dev(r#"{"NAME": "elm"}"#).name, "elm");
    refused(&request(true, &[r#"{"NAME": "elm", "name": "ash"}"#]), &["`name` is given twice"]);
}

#[test]
fn a_development_agent_needs_no_settings_and_still_wants_a_token() {
    let settings = dev("");
    assert!(settings.acl.enabled && settings.data_dir.is_none());
    assert_eq!(settings.server.unwrap().bootstrap_expect, 1);
    assert!(settings.client.unwrap().raw_exec().is_some());
}

#[test]
fn http_is_tls_beyond_loopback_unless_turned_off() {
    let text = r#"addresses { http = "127.0.0.1 {{ GetInterfaceIP \"eth0\" }}" }"#;
    let settings = dev(text);
    assert_eq!(settings.http.iter().map(|listener| listener.tls).collect::<Vec<_>>(), [false, true]);
    assert_eq!(settings.advertise_http, "203.0.113.9:4646");
    assert!(dev(&format!("{text}\ntls {{ http = false }}")).http.iter().all(|listener| !listener.tls));
}

#[test]
fn an_agent_on_every_address_advertises_one_that_others_can_reach() {
    let settings = dev("bind_addr = \"0.0.0.0\"\nports { rpc = 5000 }\nadvertise { http = \"fd00::1\" }");
    assert_eq!(
        (settings.advertise_rpc.as_str(), settings.advertise_http.as_str()),
        ("10.1.2.3:5000", "[fd00::1]:4646")
    );
}

#[test]
fn join_addresses_mean_the_agents_port() {
    for (given, meant) in [
        ("a.example", "a.example:4647"),
        ("10.0.0.1:4648", "10.0.0.1:4647"),
        ("[::1]:9", "[::1]:9"),
        ("::1", "[::1]:4647"),
    ] {
        assert_eq!(join_address(given).as_deref(), Ok(meant));
    }
    assert!(["provider=aws tag_key=a", "http://a:1", "a:b", "0.0.0.0"].iter().all(|bad| join_address(bad).is_err()));
}

#[test]
fn hcl_and_json_say_the_same() {
    let hcl = dev(r#"
        log_level = "WARN"
        server { heartbeat_grace = "1m30s", default_scheduler_config { scheduler_algorithm = "spread" } }
        client {
          cpu_total_compute = 4000
          reserved { memory = 256, reserved_ports = "22, 80-89" }
          host_network "inner" { cidr = "10.0.0.0/8" }
          options = { "env.denylist" = "A,B" }
        }
        plugin "raw_exec" { config { enabled = true, denied_host_uids = "0-9" } }"#);
    let json = dev(r#"{
        "//": "a comment", "log_level": "warn",
        "server": {"heartbeat_grace": "90s", "default_scheduler_config": {"scheduler_algorithm": "spread"}},
        "client": [{
          "cpu_total_compute": 4000, "reserved": {"memory": 256, "reserved_ports": "22,80-89"},
          "host_network": [{"inner": {"cidr": "10.0.0.0/8"}}], "options": {"env.denylist": "A,B"}
        }],
        "plugin": {"raw_exec": {"config": {"enabled": true, "denied_host_uids": "0-9"}}}}"#);
    assert_eq!(hcl, json);
    let server = hcl.server.unwrap();
    let client = hcl.client.unwrap();
    assert_eq!((hcl.log_level, server.heartbeat_grace), (LogLevel::Warn, Duration::from_secs(90)));
    assert_eq!(
        (server.scheduler.algorithm, client.cpu, client.reserved.memory),
        (Algorithm::Spread, Some(Mhz(4000)), Mib(256))
    );
    assert_eq!(
        (&client.reserved.ports[..], &client.raw_exec().unwrap().denied_uids[..]),
        (&[22..=22, 80..=89][..], &[0..=9][..])
    );
}

#[test]
fn files_in_a_directory_merge_in_order_of_name_and_flags_come_last() {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("b.json", r#"{"region": "b", "datacenter": "b", "client": {"servers": ["b"], "meta": {"y": "b"}}}"#),
        ("a.hcl", "\u{feff}region = \"a\"\r\nclient { servers = [\"a\"], meta { x = \"a\", y = \"a\" } }\r\n"),
        ("c.hcl.bak", "not settings"),
    ] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    let request = Request { dev: true, paths: vec![dir.path().into()], ..Request::default() };
    let settings = load(&with_flags(request, &[("dc", &["c"]), ("meta", &["z=1,2", "p=1,q=2"])])).unwrap();
    assert_eq!((settings.region.as_str(), settings.datacenter.as_str()), ("b", "c"));
    let client = settings.client.unwrap();
    assert_eq!(client.join.addresses, ["a:4647", "b:4647"]);
    assert_eq!(
        client.meta.iter().map(|(k, v)| format!("{k}={v}")).collect::<Vec<_>>(),
        ["p=1", "q=2", "x=a", "y=b", "z=1,2"]
    );
}

#[test]
fn every_flag_names_a_real_key() {
    for flag in FLAGS {
        let value = if flag.kind == FlagKind::Switch { "true" } else { "1" };
        let result = load(&with_flags(request(true, &[]), &[(flag.name, &[value])]));
        assert!(result.err().is_none_or(|errors| !errors.to_string().contains("no setting")), "{}", flag.name);
    }
}

#[test]
fn a_repeated_meta_key_is_refused_however_it_is_spelt() {
    for meta in ["meta = \"duty=a,duty=b\"", "meta { duty = 1, duty = 2 }", "meta { duty = 1 }\nmeta { duty = 2 }"] {
        let errors = load(&request(true, &[&format!("client {{\n{meta}\n}}")])).unwrap_err().to_string();
        assert_eq!(errors.matches("`duty` is set twice").count(), 1, "{errors}");
    }
    refused(&with_flags(request(true, &[]), &[("meta", &["duty=a", "duty=b"])]), &["`duty` is set twice"]);
}

#[test]
fn keys_that_mean_nothing_here_are_listed_and_misspelt_ones_refused() {
    let settings = dev("ports { serf = 1 }\ndisable_update_check = true\nplugin \"qemu\" { config { a = 1 } }");
    assert_eq!(settings.ignored, ["disable_update_check", "plugin.qemu.config", "ports.serf"]);
    let text = "client {\n  node_clas = \"a\"\n  options { \"driver.denylst\" = \"x\" }\n}\nconsul { adress = \"a\" }";
    refused(&request(true, &[text]), &["0.hcl:2:3", "`node_class`", "`driver.denylist`", "`consul.adress`"]);
    refused(&request(true, &["plugin \"raw-exec\" {}"]), &["did you mean `raw_exec`"]);
}

#[test]
fn a_log_file_is_named_and_rotated_as_in_nomad() {
    let file =
        |text: &str| dev(text).log_file.map(|file| (file.path, file.rotation.bytes, file.rotation.after.as_secs()));
    assert_eq!(file("log_file = \"/var/log/\""), Some(("/var/log/nomad.log".into(), 0, 86_400)));
    assert_eq!(
        file("log_file = \"/a\"\nlog_rotate_bytes = 9\nlog_rotate_duration = \"1m\""),
        Some(("/a".into(), 9, 60))
    );
    assert_eq!(file("log_file = \"\""), None);
}

#[test]
fn an_audit_trail_is_bounded_unless_it_is_asked_for() {
    let limits = |text: &str| dev(text).audit.map(|audit| (audit.enforced, audit.rotation.files, audit.mode));
    assert_eq!(limits(""), Some((false, 10, 0o600)));
    assert_eq!(limits("audit { enabled = true }"), Some((true, 0, 0o600)));
    assert_eq!(limits("audit { enabled = false }"), None);
    let sink = "sink \"a\" {\n delivery_guarantee = \"best-effort\"\n mode = \"0640\"\n}";
    assert_eq!(limits(&format!("audit {{\n enabled = true\n {sink}\n}}")), Some((false, 0, 0o640)));
    refused(&request(true, &["audit {\n sink \"a\" {}\n sink \"b\" {}\n}"]), &["only one sink"]);
    refused(&request(true, &["audit { sink \"a\" { type = \"syslog\" } }"]), &["expected one of file"]);
}

#[test]
fn a_safeguard_is_never_dropped() {
    for (text, name) in [
        ("tls { verify_https_client = true }", "tls.verify_https_client"),
        ("tls { tls_min_version = \"tls13\" }", "tls.tls_min_version"),
        ("keyring \"awskms\" {}", "keyring"),
        ("client { options { \"user.checked_drivers\" = \"raw_exec\" } }", "user.checked_drivers"),
    ] {
        refused(&request(true, &[text]), &[name, "weaken security"]);
    }
    refused(&request(true, &["acl { enabled = true }", "acl { enabled = false }"]), &["turns `acl.enabled` on"]);
    assert_eq!(dev("client { options { \"driver.allowlist\" = \"docker\" } }").client.unwrap().raw_exec(), None);
}

#[test]
fn settings_that_cannot_work_say_what_is_missing() {
    refused(&request(false, &[]), &["-dev"]);
    refused(&request(false, &["server { enabled = true }"]), &["data_dir"]);
    refused(&request(false, &[SERVER, "server { bootstrap_expect = 3 }"]), &["encrypt"]);
    refused(&request(false, &["data_dir = \"/d\"\nclient { enabled = true }"]), &["servers"]);
    assert!(!format!("{:?}", dev("server { encrypt = \"hush\" }")).contains("hush"));
}

#[test]
fn docker_grants_only_what_its_settings_say() {
    let plugin = |config: &str| format!("plugin \"docker\" {{\n config {{\n{config}\n }}\n}}");
    let granted = |text: &str| {
        let privileges = dev(text).client.unwrap().docker().unwrap().privileges();
        privileges.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    let text = plugin("allow_caps = [\"CAP_NET_RAW\"]\n allow_runtimes = []\n volumes { enabled = true }");
    assert_eq!(granted(&text), ["host paths", "the capability net_raw"]);
    assert_eq!(granted("client { options { \"docker.privileged.enabled\" = \"true\" } }")[0], "privileged access");
    assert_eq!(granted("")[0], "the capability chown");
    let text = plugin("allow_caps = [\"net_row\"]\n endpoint = \"tcp://127.0.0.1:2375\"\n allow_priviliged = true");
    refused(&request(true, &[&text]), &["`net_raw`", "Unix socket", "`allow_privileged`"]);
}

#[test]
fn raft_timing_claims_and_cloud_fingerprints_are_read() {
    assert_eq!(dev("server { raft_multiplier = 0 }").server.unwrap().raft_multiplier, 1);
    assert_eq!(dev("server { raft_multiplier = 5 }").server.unwrap().raft_multiplier, 5);
    refused(&request(true, &["server { raft_multiplier = 11 }"]), &["from 1 to 10"]);

    let claims = |value: &str| format!("vault {{\n default_identity {{\n extra_claims {{ a = {value:?} }}\n}}\n}}");
    assert_eq!(dev(&claims("${job.id}:${node.id}")).vault.extra_claims["a"], "${job.id}:${node.id}");
    refused(&request(true, &[&claims("${job.idd}")]), &["`job.idd`", "`job.id`"]);

    assert!(!dev("").client.unwrap().asks_for_fingerprint("env_aws"));
    let lists =
        r#"client { options = { "fingerprint.allowlist" = "env_aws,env_gce", "fingerprint.denylist" = "env_gce" } }"#;
    let client = dev(lists).client.unwrap();
    assert!(client.asks_for_fingerprint("env_aws") && !client.asks_for_fingerprint("env_gce"));
}
