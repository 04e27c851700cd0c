//! The connection flags, and what commands make of a server that is not an agent.

use crate::support::http::WebServer;
use crate::support::{Cluster, Output, drover};

fn run(cluster: &Cluster, line: &str, variables: &[(&str, &str)]) -> Output {
    Output::of(drover(&cluster.path("")).envs(variables.iter().copied()).args(line.split(' ')))
}

#[test]
fn a_connection_flag_that_would_be_dropped_is_refused_and_a_variable_is_not() {
    let cluster = Cluster::new();
    let server = WebServer::new(403);
    let plain = format!("-address=http://127.0.0.1:{}", server.port);
    let secure = plain.replace("http", "https");
    for (line, refusal) in [
        (format!("job status {plain} -ca-cert=a"), "`-ca-cert` is for TLS"),
        (format!("job status {plain} -ca-path=a"), "`-ca-path` is for TLS"),
        (format!("job status {plain} -client-cert=a -client-key=b"), "`-client-cert` is for TLS"),
        (format!("job status {plain} -tls-server-name=a"), "`-tls-server-name` is for TLS"),
        (format!("job status {plain} -tls-skip-verify"), "`-tls-skip-verify` is for TLS"),
        (format!("fleet list-units {plain} -ca-file=a"), "`-ca-file` is for TLS"),
        (format!("fleet list-units {plain} {}", plain.replace("-address", "-endpoint")), "give one of them"),
        (format!("job status {secure} -ca-cert=a -tls-skip-verify"), "`-ca-cert` has no effect"),
    ] {
        let result = run(&cluster, &line, &[]);
        assert!(result.code == 1 && result.stderr.contains(refusal), "{line}: {result:?}");
    }
    assert_eq!(server.requests(), [""; 0]);

    let variables = [("DROVER_CACERT", "a"), ("NOMAD_CLIENT_CERT", "a"), ("FLEETCTL_CA_FILE", "a")];
    for command in ["job status", "fleet list-machines"] {
        let result = run(&cluster, &format!("{command} {plain}"), &variables);
        assert!(result.stderr.starts_with("error: answer "), "{result:?}");
    }
}

#[test]
fn an_answer_that_is_no_snapshot_leaves_the_earlier_backup_alone() {
    let cluster = Cluster::new();
    let server = WebServer::new(200);
    cluster.write("backup", "earlier");
    let result =
        run(&cluster, &format!("operator snapshot save -address=http://127.0.0.1:{} backup", server.port), &[]);
    assert!(result.code == 1 && result.stderr.contains("the snapshot did not arrive whole"), "{result:?}");
    assert_eq!(cluster.read("backup"), "earlier");
}
