//! The files in `examples` do what their first lines say. `cli::commands` runs `hello`.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::support::docker::DockerNode;
use crate::support::http::try_request;
use crate::support::jobs::await_instances;
use crate::support::{Cluster, NO_ACL, RAW_EXEC_ONLY, client_block, fresh_ip, server_block, until, until_some};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// A cluster with a client for each name and meta, in a directory that has `examples` as a checkout does.
fn cluster(machines: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::of_servers(1, "");
    symlink(EXAMPLES, cluster.path("examples")).unwrap();
    for (name, meta) in machines {
        cluster.add_client(name, &format!("{RAW_EXEC_ONLY}meta = {meta:?}"));
    }
    cluster
}

/// What a job has printed, without the labels.
fn printed(cluster: &Cluster, job: &str) -> Vec<String> {
    let labelled = cluster.cli(&["job", "logs", "-stdout", job]).ok();
    labelled.lines().map(|line| line.split_once(" | ").unwrap().1.to_owned()).collect()
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn get_page(port: u16) -> Option<String> {
    try_request("GET", &format!("http://127.0.0.1:{port}/"), ("Accept", "*/*"), "")
}

#[test]
fn every_job_is_valid_and_laid_out() {
    let workdir = Cluster::new();
    workdir.cli(&["fmt", "-check", "-recursive", EXAMPLES]).ok();
    let files = [EXAMPLES, &format!("{EXAMPLES}/shop")].map(|dir| fs::read_dir(dir).unwrap());
    let paths = files.into_iter().flatten().map(|file| file.unwrap().path().display().to_string());
    let jobs: Vec<_> = paths.filter(|path| path.ends_with(".nomad.hcl")).collect();
    assert!(!jobs.is_empty());
    for job in jobs {
        let validated = workdir.cli(&["job", "validate", &job]);
        assert_eq!((validated.code, &*validated.stderr), (0, ""), "{job}");
    }
}

#[test]
fn each_shard_runs_on_the_machine_that_its_name_picks() {
    let cluster = cluster(&[
        ("ash", "role=db,shard=south"),
        ("elm", "role=search,shard=east"),
        ("oak", "role=search,shard=north"),
    ]);
    cluster.cli_line("fleet start examples/shard@north.service examples/shard@east.service").ok();
    until("each is on its own", || {
        cluster.running_on("shard@north.service") == ["oak"] && cluster.running_on("shard@east.service") == ["elm"]
    });
    until("it knows its shard", || printed(&cluster, "shard@north.service") == ["serving shard north"]);

    let unplaced = cluster.cli_line("fleet start examples/shard@south.service");
    assert!(unplaced.code == 2 && unplaced.text().contains("${meta.shard} = south"), "{unplaced:#?}");
    assert!(cluster.allocs("shard@south.service").is_empty());
}

#[test]
fn the_monitor_runs_on_every_machine_that_meets_its_expression() {
    let cluster = cluster(&[("ash", "role=db"), ("elm", "role=api,zone=edge"), ("oak", "role=api")]);
    cluster.cli_line("fleet start examples/monitor.service").ok();
    until("either condition is enough", || cluster.running_on("monitor.service") == ["ash", "elm"]);
    cluster.cli_line(&format!("node meta apply -node-id {} state=repair", cluster.node_id("ash"))).ok();
    until("it leaves the one in repair", || cluster.running_on("monitor.service") == ["elm"]);
}

#[test]
fn the_script_gets_the_variables_of_the_file_the_node_and_the_shell() {
    let cluster = cluster(&[("oak", "role=any")]);
    cluster.cli_line("job run -wait examples/shell.nomad.hcl").ok();
    let expected = ["from the file: photos.tar.gz", "from the node: dc1, shell", "from the shell: photos, plain"];
    assert_eq!(printed(&cluster, "shell"), expected);
}

#[test]
fn workers_under_one_name_come_and_go_one_by_one() {
    let cluster = cluster(&[("oak", "role=any")]);
    cluster.cli_line("job run -detach examples/workers.nomad.hcl").ok();
    let ports = |count| {
        let port = |instance: &Value| instance["Port"].as_u64().unwrap();
        await_instances(&cluster, "metrics", count).iter().map(port).collect::<BTreeSet<_>>()
    };
    let mut expected = ports(3);
    assert_eq!(expected.len(), 3);

    let port_of_b = cluster.cli_line("alloc exec -job workers printenv NOMAD_PORT_b").ok();
    expected.remove(&port_of_b.trim().parse().unwrap());
    cluster.cli_line("alloc exec -job workers rm local/b.ok").ok();
    assert_eq!(ports(2), expected);
}

#[test]
fn the_report_names_its_missing_variable_and_runs_once_that_is_there() {
    let cluster = cluster(&[("oak", "role=any")]);
    cluster.cli_line("job run -detach examples/report.nomad.hcl").ok();
    until("it says what it lacks", || {
        cluster.cli_line("why report").stdout.contains("variable \"nomad/jobs/report\" does not exist")
    });
    cluster.cli_line("var put nomad/jobs/report to=accounts").ok();
    cluster.await_allocs("report", "complete", 1);
    assert_eq!(printed(&cluster, "report"), ["report sent to accounts"]);
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn the_container_serves_its_page() {
    let node = DockerNode::new("");
    let port = free_port();
    let [image, port_number] = [format!("image={}", node.image), format!("port={port}")];
    let file = format!("{EXAMPLES}/container.nomad.hcl");
    node.cluster.cli(&["job", "run", "-detach", "-var", &image, "-var", &port_number, &file]).ok();
    assert_eq!(until_some("it answers", || get_page(port)), "Hello from site.web[0]\n");
}

#[test]
#[ignore = "needs nginx and python3"]
fn the_shop_is_served_through_its_proxy_across_a_release_and_fetched_by_its_nightly_job() {
    let mut cluster = Cluster::new();
    symlink(format!("{EXAMPLES}/shop"), cluster.path("shop")).unwrap();
    let agent =
        cluster.prepare("solo", fresh_ip(), &[NO_ACL, &server_block(1, ""), &client_block(RAW_EXEC_ONLY)].concat());
    agent.env.push(("PATH".into(), std::env::var("PATH").unwrap()));
    agent.start();
    cluster.node_id("solo");

    let port = free_port();
    // Submit the jobs in reverse, so that `after` has to put them in order.
    cluster.cli_line("job run shop/nightly.nomad.hcl").ok();
    assert!(cluster.cli_line("job logs nightly").stderr.contains("nightly has launched no run lately"));
    cluster.cli_line(&format!("job run -detach -var port={port} shop/proxy.nomad.hcl")).ok();
    cluster.cli_line("job run shop/web.nomad.hcl").ok();
    assert_eq!(until_some("the proxy answers", || get_page(port)), "The shop, release 1\n");

    cluster.cli_line("job run -detach -var release=2 shop/web.nomad.hcl").ok();
    until("the rollout is over", || {
        assert!(get_page(port).is_some_and(|page| page.starts_with("The shop")), "a visit failed during the rollout");
        let deployment = cluster.live().get("/v1/job/web/deployment");
        deployment["JobVersion"] == 1 && deployment["Status"] == "successful"
    });

    cluster.cli_line("job periodic force -wait nightly").ok();
    assert_eq!(printed(&cluster, "nightly"), ["The shop, release 2"]);
}
