//! What reaches a task: `${...}`, escapes and the environment.

use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{NO_RETRIES, job, task};
use crate::support::{Cluster, NO_ACL, client_block, fresh_ip, server_block};

/// Runs a batch job of these blocks, and returns its allocation and what it printed.
fn output(cluster: &Cluster, blocks: &[&str]) -> (String, String) {
    cluster.run_job(&job("batch", &[&[NO_RETRIES], blocks].concat()));
    let alloc = await_alloc(cluster, "complete");
    let printed = cluster.cli(&["alloc", "logs", &alloc]).ok();
    (alloc, printed)
}

fn refusal(cluster: &Cluster, blocks: &[&str]) -> String {
    cluster.write("bad.hcl", &job("batch", blocks));
    let result = cluster.cli(&["job", "run", "-detach", "bad.hcl"]);
    assert_eq!(result.code, 1, "{result:?}");
    result.text()
}

#[test]
fn escapes_are_undone_once_and_a_shells_own_names_reach_it() {
    let cluster = Cluster::single("");
    let script = "tool=saw.old; echo '%%{rate} $${NOMAD_DC} ${NOMAD_DC}' $${tool} ${tool%.*} ${tool}";
    let (alloc, printed) = output(&cluster, &[&task("t", script, "")]);
    assert_eq!(printed, "%{rate} ${NOMAD_DC} dc1 saw.old saw saw.old\n");
    let listed: Vec<_> = task_events(&cluster, &alloc, "t", "DisplayMessage")
        .into_iter()
        .filter(|message| message.contains("${tool}"))
        .collect();
    assert_eq!(listed.len(), 1, "{listed:?}");
}

#[test]
fn values_that_refer_to_each_other_resolve_whatever_their_order() {
    let cluster = Cluster::single("meta { hall = \"east\" }");
    let meta = "meta {\n a = \"${NOMAD_META_b}/desk\"\n b = \"${meta.hall}/2\"\n}";
    let env = "env {\n A = \"${M}!\"\n M = \"${Z} ${NOMAD_META_a}\"\n Z = \"at\"\n PATH = \"/opt:${PATH}\"\n}";
    let (_, printed) = output(&cluster, &[meta, &task("t", "printenv A PATH", env)]);
    assert_eq!(printed, "at east/2/desk!\n/opt:/usr/sbin:/usr/bin:/sbin:/bin\n");

    assert!(refusal(&cluster, &[&task("t", "", "env {\n A = \"${B}\"\n B = \"x${A}\"\n}")]).contains("cycle"));
    assert!(refusal(&cluster, &[&task("t", "echo ${node.clas}", "")]).contains("node.class"));
}

#[test]
fn an_unset_name_that_no_shell_will_read_fails_the_task_by_name() {
    let cluster = Cluster::single("");
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "touch @DIR@/ran", "env { RACK = \"in ${meta.rack}\" }")]));
    let message = task_events(&cluster, &await_alloc(&cluster, "failed"), "t", "DisplayMessage");
    assert!(message.last().unwrap().contains("${meta.rack} is not set"), "{message:?}");
    assert!(!cluster.path("ran").exists());
}

#[test]
fn a_port_label_with_a_dash_has_both_spellings_and_may_not_clash() {
    let cluster = Cluster::single("");
    let script = "echo ${NOMAD_ADDR_admin-ui} ${NOMAD_ADDR_admin_ui} $NOMAD_IP_admin_ui:$NOMAD_PORT_admin_ui";
    let (_, printed) = output(&cluster, &["network {\n port \"admin-ui\" {}\n}", &task("t", script, "")]);
    let spellings: Vec<_> = printed.split_whitespace().collect();
    assert!(spellings[0].starts_with("127.0.0.1:") && spellings == [spellings[0]; 3], "{printed}");

    let message = refusal(&cluster, &["network {\n port \"a-b\" {}\n port \"a_b\" {}\n}", &task("t", "", "")]);
    assert!(message.contains("a-b") && message.contains("a_b"), "{message}");
}

#[test]
fn a_task_inherits_its_agents_environment_but_no_credential() {
    let mut cluster = Cluster::new();
    let settings = [NO_ACL, &server_block(1, ""), &client_block("")].concat();
    let agent = cluster.prepare("solo", fresh_ip(), &settings);
    let names = ["SITE", "NOMAD_TOKEN", "DROVER_TOKEN", "CONSUL_HTTP_TOKEN", "VAULT_TOKEN"];
    agent.env.extend(names.map(|name| (name.into(), "of-the-agent".into())));
    agent.start();
    cluster.node_id("solo");
    assert_eq!(output(&cluster, &[&task("t", "env | grep of-the-agent", "")]).1, "SITE=of-the-agent\n");
}
