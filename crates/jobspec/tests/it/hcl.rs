//! What HCL files mean.

use drover_jobspec::{Options, check, source_map};
use drover_model::job::{FieldPath, Nanos, Operator, ScalingKind};
use drover_model::{Mhz, Mib};
use serde_json::json;

use crate::{EVERYTHING, job_of, read, with_lines};

#[test]
fn blocks_are_inherited_field_by_field_over_the_defaults_of_the_type() {
    let job = read(
        r#"job "j" {
          type = "batch"
          reschedule { attempts = 4 }
          migrate { max_parallel = 3 }
          vault { role = "outer" }
          group "g" {
            reschedule { delay = "1m" }
            restart { delay = "2s" }
            task "plain" {}
            task "own" {
              restart { attempts = 9 }
              vault { env = false }
              resources { cores = 2 }
            }
          }
        }"#,
    );
    let group = &job.groups[0];
    let day = Nanos::from_secs(86_400);
    let [plain, own] = &group.tasks[..] else { panic!("{:?}", group.tasks) };
    let reschedule = &group.reschedule;
    assert_eq!((reschedule.attempts, reschedule.delay, reschedule.interval), (4, Nanos::from_secs(60), day));
    assert_eq!((group.migrate.max_parallel, group.update.max_parallel), (3, 0));
    assert_eq!((plain.restart.attempts, own.restart.attempts), (3, 9));
    assert_eq!((own.restart.delay, own.restart.interval), (Nanos::from_secs(2), day));
    let roles = [plain, own].map(|task| task.vault.clone().unwrap().role);
    assert_eq!(roles, [Some("outer".into()), None]);
    assert_eq!((plain.resources.cpu, plain.resources.memory, own.resources.cpu), (Mhz(100), Mib(300), Mhz(0)));
}

#[test]
fn shorthands_become_their_long_forms() {
    let job = read(EVERYTHING);
    let group = &job.groups[0];
    let task = &job.groups[0].tasks[0];
    assert_eq!((&*job.id, &*job.name), ("kitchen", "Kitchen sink"));
    assert_eq!((job.constraints[0].operator, &*job.constraints[0].value), (Operator::DistinctHosts, "true"));
    assert_eq!(job.affinities[0].selector().unwrap().to_string(), r#"${node.class} regexp "^big""#);
    assert_eq!(
        Vec::from_iter(group.ports().map(|port| (&*port.label, port.static_port()))),
        [("admin", Some(8100)), ("web", None)]
    );
    assert_eq!((task.identity.as_ref().unwrap().env, task.identities.len()), (true, 1));
    assert_eq!((group.count, task.scaling_policies[0].kind), (2, ScalingKind::VerticalCpu));
    assert_eq!(read("job \"j\" {\n task \"alone\" {}\n}").groups[0].name, "alone");
}

#[test]
fn older_spellings_mean_the_same_as_todays() {
    let old = read(&with_lines(
        "max_client_disconnect = \"1h\"\nrestart = { attempts = \"1\" }",
        "env { \"A\" = 1, \"B\" = true }\nlogs { enabled = false }\nresources { cpu = 20 memory = 30 }",
    ));
    let new = read(&with_lines(
        "disconnect { lost_after = \"60m\" }\nrestart { attempts = 1 }",
        "env = { A = \"1\", B = \"true\" }\nlogs { disabled = true }\nresources {\ncpu = 20\nmemory = 30\n}",
    ));
    let meaning = |job: &drover_model::Job| {
        let group = &job.groups[0];
        let task = &job.groups[0].tasks[0];
        json!([group.disconnect, task.restart, task.env, task.logs.disabled, task.resources])
    };
    assert_eq!(meaning(&old), meaning(&new));
}

#[test]
fn a_drivers_settings_keep_the_shape_that_nomad_gives_them() {
    let config = "config {\nn = 48000000\nunset = null\nmap = { a = { b = 1 } }\nm \"x\" { k = 1 }\nm { k = 2 }\n}";
    let expected = json!({ "n": 48_000_000, "map": [{ "a": { "b": 1 } }], "m": [{ "x": [{ "k": 1 }] }, { "k": 2 }] });
    assert_eq!(json!(read(&with_lines("", config)).groups[0].tasks[0].config), expected);
}

#[test]
fn an_escape_is_kept_only_where_the_node_will_undo_it() {
    let job = read(&with_lines("", "env { A = \"$${a} %%{b}\" }\ntemplate { data = \"$${a} ${c} %%{b}\" }"));
    let task = &job.groups[0].tasks[0];
    assert_eq!((&*task.env["A"], task.templates[0].data.as_deref()), ("$${a} %{b}", Some("${a} ${c} %{b}")));
}

#[test]
fn flags_override_variable_files_which_override_the_environment() {
    let text = r#"
        variable "a" {}
        variable "b" {}
        variable "c" {}
        job "j" {
          dynamic "group" {
            for_each = [var.a, var.b, var.c]
            labels   = [group.value]
            content { count = group.key }
          }
        }"#;
    let pairs = |names: &[&str], value: &str| names.iter().map(|name| ((*name).into(), value.into())).collect();
    let options = Options {
        env: pairs(&["a", "b", "c"], "env"),
        var_files: vec![("prod.hcl".into(), "b = \"file\"\nc = \"file\"".into())],
        vars: pairs(&["c"], "flag"),
        ..Options::default()
    };
    let job = job_of(drover_jobspec::read("j.hcl", text, &options));
    assert_eq!(
        Vec::from_iter(job.groups.iter().map(|group| (&*group.name, group.count))),
        [("env", 0), ("file", 1), ("flag", 2)]
    );
}

#[test]
fn a_file_saved_on_windows_gives_the_same_job() {
    let text = with_lines("", "env {\nA = <<EOT\none\ntwo\nEOT\n}");
    assert_eq!(read(&format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"))), read(&text));
}

#[test]
fn each_rule_is_traced_to_its_line() {
    let rules = "constraint { distinct_hosts = true }\n\nconstraint {\nattribute = meta.a\nvalue = 1\n}";
    let text = with_lines(rules, "config { command = \"serve\" }");
    let outcome = check("api.nomad.hcl", &text, &Options::default());
    let map = outcome.source_map.clone();
    let job = job_of(outcome);
    let lines: Vec<_> = job.constraints_of(0).iter().map(|(path, _)| map.locate(path).unwrap().to_string()).collect();
    assert_eq!(lines, ["api.nomad.hcl:3", "api.nomad.hcl:5"]);

    // A server cannot read the client's files, and must not take the lines of some other job.
    let with_file = text.replace("\"serve\"", "file(\"command.txt\")");
    assert_eq!(source_map(&job, "api.nomad.hcl", &with_file, &Options::default()), map);
    assert_eq!(source_map(&job, "other.hcl", EVERYTHING, &Options::default()).locate(&FieldPath::root()), None);
}
