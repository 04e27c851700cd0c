//! The settings of a container, as people write them.

use drover_model::job::DockerConfig;

use crate::{read, refusal};

/// A job whose task has this, from line 7 on, in its `config`.
fn with_config(config: &str) -> String {
    let task = format!("task \"t\" {{\ndriver = \"docker\"\nconfig {{\nimage = \"app:1\"\n{config}\n}}\n}}");
    format!("job \"j\" {{\ngroup \"g\" {{\n{task}\nnetwork {{\nport \"http\" {{}}\n}}\n}}\n}}\n")
}

fn config(config: &str) -> DockerConfig {
    DockerConfig::read(&read(&with_config(config)).groups[0].tasks[0].config).expect("the config is sound")
}

#[test]
fn a_block_and_an_object_say_the_same() {
    let blocks = config("logging {\n type = \"syslog\"\n config { tag = 1 }\n}\nmount { target = \"/a\" }");
    let objects = config("logging = { type = \"syslog\", config = { tag = \"1\" } }\nmount = [{ target = \"/a\" }]");
    assert_eq!(blocks, objects);
    assert_eq!(blocks.logging.expect("it is given").config["tag"], "1");
    assert_eq!(config("logging = []"), config(""));
}

#[test]
fn a_mistake_is_shown_on_its_line() {
    let cases = [
        ("priviliged = true", "did you mean `privileged`?"),
        ("ports = [\"htpp\"]", "did you mean `http`?"),
        ("cap_add = [\"net_admn\"]", "did you mean `net_admin`?"),
        ("auth { user = \"a\" }", "unknown key `user`"),
        ("mount { target = \"data\" }", "must be an absolute path"),
        ("volumes = [\"local/data\"]", "SOURCE:/TARGET"),
        ("ulimit { nofile = \"many\" }", "SOFT:HARD"),
        ("dns_servers = [\"dns.test\"]", "an IP address"),
        ("memory_hard_limit = 100", "at least `memory`"),
        ("image_pull_timeout = \"5 minutes\"", "duration"),
    ];
    for (line, words) in cases {
        let shown = refusal("j.hcl", &with_config(line));
        assert!(shown.contains("j.hcl:7:") && shown.contains(words), "{shown}");
    }
}

#[test]
fn a_directory_that_looks_like_a_named_volume_is_refused_with_both_spellings() {
    for source in ["pgdata", "alloc", "pg.data", "pg-${NOMAD_ALLOC_INDEX}", "${NOMAD_JOB_NAME}-data"] {
        let shown = refusal("j.hcl", &with_config(&format!("volumes = [\"{source}:/data:rw\"]")));
        let words = ["j.hcl:7:", "volume_driver = \"local\"", &format!("\"./{source}:/data:rw\"")];
        assert!(words.iter().all(|word| shown.contains(word)), "{shown}");
    }
    config("volumes = [\"pgdata:/data\"]\nvolume_driver = \"local\"");
    for source in ["./pgdata", "local", "local/x", "secrets", ".", "../alloc/x", "/srv", "${meta.folder}"] {
        config(&format!("volumes = [\"{source}:/data\"]"));
    }
    let template = "template {\ndata = \"x\"\ndestination = \"./app.conf\"\n}\nconfig {";
    read(&with_config("volumes = [\"app.conf:/etc/app.conf\"]").replace("config {", template));
}

#[test]
fn only_what_reaches_beyond_the_allocation_needs_a_privilege() {
    let needs = |text: &str| {
        config(text).privileges().iter().map(|(key, privilege)| format!("{key}: {privilege}")).collect::<Vec<_>>()
    };
    let harmless = "volumes = [\"local:/a\", \"../alloc/data:/b:ro\"]\ncap_drop = [\"all\"]\nipc_mode = \"private\"\n\
                    security_opt = [\"no-new-privileges\"]\nnetwork_mode = \"host\"";
    assert_eq!(needs(harmless), [""; 0]);
    assert_eq!(needs("volumes = [\"local/../../../x:/a\"]"), ["volumes: host paths"]);
    assert_eq!(needs("mount {\n source = \"named\"\n target = \"/a\"\n}"), ["mount: host paths"]);
    assert_eq!(needs("pid_mode = \"host\""), ["pid_mode: privileged access"]);
    for option in ["apparmor=unconfined", "apparmor=runc", "label=type:spc_t", "seccomp=/etc/lax.json"] {
        assert_eq!(needs(&format!("security_opt = [{option:?}]")), ["security_opt: privileged access"]);
    }
    assert_eq!(needs("cap_add = [\"CAP_SYS_TIME\"]"), ["cap_add: the capability sys_time"]);
}
