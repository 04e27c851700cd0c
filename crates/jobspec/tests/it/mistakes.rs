//! What the author of a faulty file is told.

use insta::assert_snapshot;

use crate::{refusal, with_lines};

#[test]
fn every_mistake_in_hcl_is_shown_at_once() {
    let text = r#"job "shop" {
  type = "servce"
  group "web" {
    cuont = 2
    network {
      port "admin-ui" {}
      port "admin_ui" {}
    }
    task "serve" {
      driver       = "raw_exec"
      kill_timeout = "1 minute"
      memory       = 256
      env {
        WHERE = "${node.regoin}"
        PING  = "${PONG}"
        PONG  = "${PING}"
      }
      config {
        command = "serve"
        workdir = "/srv"
        args = [
          "--listen",
          "${NOMAD_ADDR_admin_iu}",
        ]
      }
      template { destination = "local/x" }
    }
  }
}"#;
    assert_snapshot!(refusal("shop.nomad.hcl", text));
}

#[test]
fn every_mistake_in_json_is_shown_at_once() {
    let text = r#"{"job": {
  "id": "shop",
  "Groups": [],
  "taskGroups": [{
    "Name": "web",
    "Count": -1,
    "Tasks": [{
      "Name": "serve",
      "Driver": "raw_exec",
      "Resources": {"Memory": 256},
      "Config": {"command": "serve", "args": ["${node.clas}"]}
    }]
  }]
}, "EnforceIndex": true}"#;
    assert_snapshot!(refusal("shop.json", text));
}

#[test]
fn one_mistake_gets_one_message() {
    let command = "config { command = \"serve\" }";
    for (text, expected) in [
        (String::new(), "j.hcl holds no job"),
        ("jb \"j\" {}".into(), "did you mean `job`?"),
        ("job \"j\" {".into(), "j.hcl:1"),
        (with_lines("", command).repeat(2), "only one job"),
        (with_lines("", command).replace("driver", "drivr"), "did you mean `driver`?"),
        (with_lines("", command).replace("task \"t\"", "task"), "`task` needs a label"),
        (with_lines("", "config { command = var.nope }"), "nope"),
        (with_lines("", "config {\ncommand = \"a\"\nargs = [var.nope]\n}"), "nope"),
        (with_lines("driver = \"raw_exec\"", command), "it belongs in `task`"),
        (with_lines("count {}", command), "write `count = ...`"),
        (with_lines("count = 1.5", command), "expected a whole number"),
        (with_lines("name = \"other\"", command), "the label of a `group` is its `name`"),
        (with_lines("restart = 3", command), "write `restart { ... }`"),
        (with_lines("restart {}\nrestart {}", command), "can hold only one `restart`"),
        (with_lines("meta { a = 1 }\nmeta { a = 2 }", command), "`a` is set twice"),
        (with_lines("meta { a = [1] }", command), "expected a string, found a list"),
        (with_lines("constraint {\nattribute = meta.a\nvalu = 1\n}", command), "did you mean `value`?"),
        (with_lines("constraint {\nattribute = meta.a\nversion = 1\noperator = \">\"\n}", command), "together with"),
    ] {
        let shown = refusal("j.hcl", &text);
        assert!(shown.contains(expected) && shown.matches("error:").count() == 1, "wanted {expected:?} in {shown}");
    }
}
