//! The typed client against a real agent, for the endpoints that no command uses.

use std::io::read_to_string;

use drover_client::{Client, Config};
use drover_wire::fs::ReadQuery;
use drover_wire::search::{FuzzySearchRequest, SearchRequest};
use drover_wire::submit::{ParseRequest, RegisterRequest, StabilityRequest, ValidateRequest};

use crate::support::jobspec::{job, task};
use crate::support::{Cluster, until};

fn client_of(cluster: &Cluster) -> Client {
    Client::new(Config { address: cluster.live().url().parse().unwrap(), ..Config::default() }).unwrap()
}

#[test]
fn a_job_is_parsed_validated_run_and_found() {
    let cluster = Cluster::single("");
    let client = client_of(&cluster);
    let job_hcl = job("batch", &[&task("t", "echo hello", "")]);
    let parsed = client.jobs().parse(&ParseRequest { job_hcl, ..Default::default() }).send().unwrap();
    let validation = client.jobs().validate(&ValidateRequest { job: parsed.clone(), ..Default::default() });
    assert_eq!(validation.send().unwrap().error, "");
    client.jobs().register(&RegisterRequest { job: parsed, ..Default::default() }).send().unwrap();
    cluster.await_allocs("j", "complete", 1);

    let id = client.job("j").allocs().send().unwrap()[0].id;
    let query = ReadQuery { path: Some("alloc/logs/t.stdout.0".into()), offset: 1, ..Default::default() };
    until("the log is written", || read_to_string(client.alloc(id).read_file(&query).unwrap()).unwrap() == "ello\n");
    assert_eq!(client.alloc(id).services().send().unwrap(), []);
    assert_eq!(client.job("j").services().send().unwrap(), []);
    assert!(client.eval_count().send().unwrap().count > 0);
    client.job("j").set_stability(&StabilityRequest { stable: true, ..Default::default() }).send().unwrap();
    assert!(client.job("j").get().send().unwrap().stable);

    let found = client.search(&SearchRequest { prefix: "j".into(), context: "jobs".into() }).send().unwrap();
    assert_eq!(found.matches["jobs"], ["j"]);
    let found = client.fuzzy_search(&FuzzySearchRequest { text: "efaul".into(), context: "namespaces".into() });
    assert_eq!(found.send().unwrap().matches["namespaces"][0].id, "default");
    client.nodes().gc(None).send().unwrap();
}

#[test]
fn an_agent_describes_itself() {
    let cluster = Cluster::single("");
    let client = client_of(&cluster);
    assert_eq!(client.agent().peers().send().unwrap(), [client.agent().leader().send().unwrap()]);
    assert_eq!(client.agent().regions().send().unwrap(), ["global"]);
    assert!(!client.agent().metrics().send().unwrap().gauges.is_empty());
    assert!(client.agent().openapi().send().unwrap()["paths"].is_object());
    let active = client.keyring().rotate().send().unwrap().key.key_id;
    assert!(client.keyring().public_keys().send().unwrap().keys.iter().any(|key| key.kid == active));
}
