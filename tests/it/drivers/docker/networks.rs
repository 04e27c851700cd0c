//! Which networks a container may be on.

use crate::support::docker::{DockerNode, docker, docker_task};
use crate::support::jobs::run_batch_in;
use crate::support::jobspec::{job, job_in, renamed};
use crate::support::{until, until_some};

const SERVE: &str = "echo served > /local/index.html; exec httpd -f -p 8080 -h /local";
const QUICK_STOP: &str = "kill_signal = \"SIGKILL\"";

fn fetch(address: &str) -> String {
    format!("wget -qO- http://{address}:8080/")
}

#[test]
#[ignore = "needs root, busybox and Docker"]
fn a_container_joins_the_network_of_one_in_its_own_allocation_and_of_no_other() {
    let node = DockerNode::new("");
    let sidecar = format!("{QUICK_STOP}\nlifecycle {{\n hook = \"prestart\"\n sidecar = true\n}}");
    let server = docker_task("side", &node.image, SERVE, "", &sidecar);
    let patient = format!("until {}; do sleep 0.05; done", fetch("127.0.0.1"));
    let sibling = node.task(&patient, "network_mode = \"container:side-${NOMAD_ALLOC_ID}\"", "");
    assert_eq!(run_batch_in(&node.cluster, "default", &[&server, &sibling]).0, "served\n");

    let indirect = node.task("true", "network_mode = \"container:${OTHER}\"", "env { OTHER = \"t-1\" }");
    assert!(run_batch_in(&node.cluster, "default", &[&indirect]).1.contains("allow_privileged"));
    node.cluster.run_job(&job("batch", &[&node.task("true", "network_mode = \"container:t-1\"", "")]));
    assert!(node.cluster.cli(&["why", "j"]).stdout.contains("allow_privileged"));
}

#[test]
#[ignore = "needs root, busybox and Docker"]
fn containers_of_a_namespace_have_a_network_that_no_other_joins_or_reaches() {
    let node = DockerNode::new("");
    for namespace in ["shop", "bank"] {
        node.cluster.cli(&["namespace", "apply", namespace]).ok();
    }
    let server = job_in("shop", "service", &[&node.task(SERVE, "", QUICK_STOP)]);
    node.cluster.run_job(&renamed(&server, "server"));
    let address = until_some("it has an address", || {
        let form = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        let shown = docker(&["inspect", "--format", form, node.containers().first()?]).stdout;
        shown.trim().parse::<std::net::Ipv4Addr>().ok().map(|ip| ip.to_string())
    });
    let networks =
        || docker(&["network", "ls", "--quiet", "--filter", &format!("label=drover.node={}", node.node_id)]).ok();
    let shops = networks().trim().to_owned();

    let patient = format!("until {}; do sleep 0.05; done", fetch(&address));
    assert_eq!(
        run_batch_in(&node.cluster, "shop", &[&node.task(&patient, "network_mode = \"bridge\"", "")]).0,
        "served\n"
    );
    for namespace in ["default", "bank"] {
        let brief = format!("{} & sleep 2; echo over", fetch(&address));
        assert_eq!(run_batch_in(&node.cluster, namespace, &[&node.task(&brief, "", "")]).0, "over\n");
        let (_, events) =
            run_batch_in(&node.cluster, namespace, &[&node.task("true", &format!("network_mode = {shops:?}"), "")]);
        assert!(events.contains("for this namespace"), "{events}");
    }
    // Nor does the agent fetch from there on another namespace's behalf.
    let artifact = format!("artifact {{ source = \"http://{address}/file\" }}");
    let (_, events) = run_batch_in(&node.cluster, "bank", &[&node.task("true", "", &artifact)]);
    assert!(events.contains("that address is inside the node"), "{events}");
    node.cluster.cli(&["job", "stop", "-namespace=shop", "-detach", "server"]).ok();
    until("its network is gone", || networks().is_empty());
}

#[test]
#[ignore = "needs root, busybox and Docker"]
fn an_untrusted_namespace_joins_an_operators_network_only_if_its_label_says_so() {
    let node = DockerNode::new("gc {\n dangling_containers { enabled = false }\n}");
    let network = format!("backend-{}", node.node_id);
    // With the node's label, the fixture removes the network afterwards.
    let labels = [format!("--label=drover.node={}", node.node_id), "--label=drover.allowed_namespaces=x, sh*".into()];
    docker(&["network", "create", "--internal", &labels[0], &labels[1], &network]).ok();
    let joining = node.task("echo joined", &format!("network_mode = {network:?}"), "");
    for namespace in ["shop", "bank"] {
        node.cluster.cli(&["namespace", "apply", namespace]).ok();
    }
    for namespace in ["default", "shop"] {
        assert_eq!(run_batch_in(&node.cluster, namespace, &[&joining]).0, "joined\n");
    }
    let (_, events) = run_batch_in(&node.cluster, "bank", &[&joining]);
    assert!(events.contains("drover.allowed_namespaces"), "{events}");
}
