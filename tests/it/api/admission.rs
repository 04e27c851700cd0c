//! Every path to a new version of a job is held to the same rules, on the job as it will run.

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::jobspec::shell_job;
use crate::support::{Output, until};

#[track_caller]
fn assert_refused((status, message): (u16, String), wanted: u16, words: &str) {
    assert!(status == wanted && message.contains(words), "{status}: {message}");
}

fn scale(user: &User, job: &str, count: u32) -> (u16, String) {
    user.call("PUT", &format!("/v1/job/{job}/scale"), json!({"Count": count, "Target": {"Group": "g"}}))
}

#[test]
fn no_path_mounts_a_volume_that_the_token_may_not() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let rules = "namespace \"default\" { policy = \"write\" }\nhost_volume \"data[0]\" { policy = \"write\" }";
    let user = root.with_policy("first", rules);
    let autoscaler = root.with_policy("autoscaler", r#"namespace "default" { policy = "scale" }"#);
    let job = |name, count, per_alloc| {
        let mut job = shell_job(name, "service", count, "exec sleep 600");
        let group = &mut job["Job"]["TaskGroups"][0];
        group["Update"] = json!({"MaxParallel": 0});
        group["Volumes"] = json!({"v": {"Type": "host", "Source": "data", "PerAlloc": per_alloc}});
        job
    };
    assert_refused(user.call("PUT", "/v1/jobs", job("db", 3, true)), 403, "data[1]");
    assert_refused(user.call("PUT", "/v1/job/db/plan", job("db", 3, true)), 403, "data[1]");
    user.ok("PUT", "/v1/jobs", job("db", 1, true));
    assert_refused(scale(&user, "db", 3), 403, "data[1]");
    assert_eq!(scale(&root, "db", 3).0, 200);

    let mut preserving = job("db", 1, true);
    preserving["PreserveCounts"] = true.into();
    assert_refused(user.call("PUT", "/v1/jobs", preserving), 403, "data[1]");
    assert_eq!(scale(&autoscaler, "db", 2).0, 200, "fewer allocations mount nothing new");
    assert_refused(user.call("PUT", "/v1/job/db/revert", json!({"JobVersion": 1})), 403, "data[1]");
    user.ok("DELETE", "/v1/job/db", Value::Null);
    assert_refused(user.call("PUT", "/v1/job/db/start", json!({})), 403, "data[1]");

    root.ok("PUT", "/v1/jobs", job("web", 1, false));
    assert_eq!(scale(&autoscaler, "web", 3).0, 200, "the submitter has answered for that volume");
}

#[test]
fn a_disabled_network_mode_is_judged_on_where_tasks_run() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let plain = |name, kind| {
        let mut job = shell_job(name, kind, 2, "true");
        job["Job"]["Datacenters"] = json!(["nowhere"]);
        job["Job"]["TaskGroups"][0]["Update"] = if kind == "service" { json!({"MaxParallel": 0}) } else { Value::Null };
        job
    };
    let mut on_demand = plain("on-demand", "batch");
    on_demand["Job"]["ParameterizedJob"] = json!({"Payload": "optional"});
    let mut timed = plain("timed", "batch");
    timed["Job"]["Periodic"] = json!({"Enabled": true, "Spec": "* * * * * * *"});
    for job in [plain("web", "service"), on_demand, timed] {
        root.ok("PUT", "/v1/jobs", job);
    }
    root.ok("PUT", "/v1/namespace/default", json!({"Capabilities": {"DisabledNetworkModes": ["host"]}}));

    let host = "does not allow the network mode \"host\"";
    assert_refused(root.call("PUT", "/v1/jobs", plain("new", "service")), 400, host);
    assert_refused(root.call("PUT", "/v1/job/on-demand/dispatch", json!({})), 400, host);
    assert_refused(root.call("PUT", "/v1/job/timed/periodic/force", json!({})), 400, host);
    assert_refused(scale(&root, "web", 3), 400, host);
    assert_eq!(scale(&root, "web", 1).0, 200);
    until("its launches are skipped", || root.get("/v1/job/timed/why").to_string().contains("NotAllowed"));
    let option = json!({"section": "Service", "name": "ExecStart", "value": "/bin/true"});
    let unit = json!({"desiredState": "launched", "options": [option]}).to_string();
    let headers = [("X-Nomad-Token", &*root.token), ("Content-Type", "application/json")];
    assert_refused(
        root.agent.request("PUT", "/fleet/v1/units/a.service", &headers, unit.as_bytes()),
        400,
        "network mode",
    );

    let container = |mode: Option<&str>| {
        let mut job = plain("box", "service");
        let group = &mut job["Job"]["TaskGroups"][0];
        group["Tasks"][0]["Driver"] = "docker".into();
        group["Tasks"][0]["Config"] = json!({"image": "busybox:1"});
        if let Some(mode) = mode {
            group["Networks"] = json!([{"Mode": "bridge"}]);
            group["Tasks"][0]["Config"]["network_mode"] = mode.into();
        }
        root.call("PUT", "/v1/jobs", job)
    };
    assert_refused(container(Some("host")), 400, host);
    assert_refused(container(Some("${meta.network}")), 400, "only the node can name");
    assert_eq!([container(None).0, container(Some("none")).0], [200, 200]);
}

/// A job that no node takes, so that nothing runs.
fn unplaced_job(name: &str, kind: &str, fields: Value) -> Value {
    let mut job = shell_job(name, kind, 1, "true");
    job["Job"]["Datacenters"] = json!(["nowhere"]);
    job["Job"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

#[test]
fn a_namespace_keeps_its_work_in_its_node_pools() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let cli =
        |line: &str| Output::of(cluster.command(&Vec::from_iter(line.split(' '))).env("DROVER_TOKEN", &root.token));
    let pool_of = |job: &str| root.get(&format!("/v1/job/{job}"))["NodePool"].clone();
    let in_pool = |pool: &str| root.call("PUT", "/v1/jobs", unplaced_job("web", "service", json!({"NodePool": pool})));
    for pool in ["blue", "gpu-1", "red"] {
        root.ok("PUT", "/v1/node/pools", json!({"Name": pool}));
    }
    let every_second = json!({"Periodic": {"Enabled": true, "Spec": "* * * * * * *"}, "NodePool": "red"});
    root.ok("PUT", "/v1/jobs", unplaced_job("timed", "batch", every_second));
    root.ok("PUT", "/v1/jobs", unplaced_job("earlier", "service", json!({"NodePool": "red"})));

    cluster
        .write("pools.hcl", "name = \"default\"\nnode_pool_config {\n default = \"blue\"\n allowed = [\"gpu-*\"]\n}\n");
    cli("namespace apply pools.hcl").ok();
    // Changing the description, or applying what `inspect` prints, keeps the limits.
    cli("namespace apply -description=Blue default").ok();
    cluster.write("saved.json", &cli("namespace inspect default").ok());
    cli("namespace apply saved.json").ok();
    assert!(cli("namespace status default").ok().contains("gpu-*"));

    for pool in ["red", "default", "all"] {
        assert_refused(in_pool(pool), 400, &format!("does not allow the node pool {pool:?}"));
    }
    assert_refused(scale(&root, "earlier", 2), 400, "node pool");
    until("its launches are skipped", || root.get("/v1/job/timed/why").to_string().contains("NodePoolNotAllowed"));
    assert_eq!([in_pool("gpu-1").0, in_pool("").0], [200, 200]);
    assert_eq!(pool_of("web"), "blue");

    let task = "task \"t\" {\n driver = \"raw_exec\"\n config { command = \"true\" }\n}";
    cluster.write("filed.hcl", &format!("job \"filed\" {{\n group \"g\" {{\n{task}\n}}\n}}\n"));
    cli("job run -detach filed.hcl").ok();
    assert_eq!(pool_of("filed"), "blue");
    let option = json!({"section": "Service", "name": "ExecStart", "value": "/bin/true"});
    let unit = json!({"desiredState": "inactive", "options": [option]}).to_string();
    let headers = [("X-Nomad-Token", &*root.token), ("Content-Type", "application/json")];
    assert_eq!(root.agent.request("PUT", "/fleet/v1/units/a.service", &headers, unit.as_bytes()).0, 201);
    assert_eq!(pool_of("a.service"), "blue");

    let create = |volume: Value| root.call("PUT", "/v1/volume/host/create", json!({"Volume": volume}));
    let node = root.get("/v1/nodes")[0]["ID"].clone();
    assert_refused(create(json!({"Name": "data"})), 400, "none is in the pool \"blue\"");
    for volume in [json!({"Name": "data", "NodePool": "default"}), json!({"Name": "data", "NodeID": node})] {
        assert_refused(create(volume), 400, "in a pool that the namespace allows");
    }

    let both = json!({"NodePoolConfiguration": {"Allowed": [], "Denied": ["red"]}});
    assert_refused(root.call("PUT", "/v1/namespace/default", both), 400, "not both");
    root.ok("PUT", "/v1/namespace/default", json!({"NodePoolConfiguration": {"Allowed": null, "Denied": ["gpu-*"]}}));
    assert_eq!(["gpu-1", "all", "red"].map(|pool| in_pool(pool).0), [400, 400, 200]);
    assert_eq!(create(json!({"Name": "data"})).0, 200);
}

#[test]
fn a_namespace_limits_the_priority_of_jobs_and_of_dispatched_runs() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    assert_refused(root.call("PUT", "/v1/namespace/default", json!({"MaxPriority": 101})), 400, "from 1 to 100");
    root.ok("PUT", "/v1/namespace/default", json!({"MaxPriority": 60}));
    let job = |priority: u32| {
        unplaced_job("on-demand", "batch", json!({"Priority": priority, "ParameterizedJob": {"Payload": "optional"}}))
    };
    let too_high = "does not allow the priority 61";
    assert_refused(root.call("PUT", "/v1/jobs", job(61)), 400, too_high);
    assert_refused(root.call("PUT", "/v1/job/on-demand/plan", job(61)), 400, too_high);
    root.ok("PUT", "/v1/jobs", job(60));
    assert_refused(root.call("PUT", "/v1/job/on-demand/dispatch", json!({"Priority": 61})), 400, too_high);
    root.ok("PUT", "/v1/job/on-demand/dispatch", json!({}));
}

#[test]
fn a_plan_counts_the_preempted_allocations_that_it_may_not_name() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    root.ok("PUT", "/v1/namespace/shop", json!({}));
    let with_memory = |mut job: Value, priority: u32, memory: u32| {
        job["Job"]["Priority"] = json!(priority);
        job["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = json!(memory);
        job
    };
    root.ok(
        "PUT",
        "/v1/jobs?namespace=shop",
        with_memory(shell_job("till", "service", 2, "exec sleep 8731"), 10, 8000),
    );
    until("it is placed", || root.column("/v1/job/till/allocations?namespace=shop", "ID").len() == 2);
    cluster.write("big.json", &with_memory(shell_job("big", "system", 1, "true"), 90, 16000).to_string());
    let plan = |user: &User| cluster.cli_as(&user.token, &["job", "plan", "big.json"]);

    let limited = plan(&root.with_policy("own", r#"namespace "default" { policy = "write" }"#));
    limited.assert_exit(1, &["2 copies of jobs that this token may not read are stopped to make room."]);
    assert!(!limited.text().contains("till") && !limited.text().contains("shop"), "{limited:?}");
    let full = plan(&root);
    full.assert_exit(1, &["till.g[0]", "till.g[1]"]);
    assert!(!full.text().contains("may not read"), "{full:?}");
}

#[test]
fn namespace_apply_lists_the_live_jobs_that_break_its_rules() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    for (namespace, name, priority) in
        [("shop", "high", 70), ("shop", "low", 20), ("shop", "gone", 70), ("zoo", "far", 70)]
    {
        root.ok("PUT", &format!("/v1/namespace/{namespace}"), json!({}));
        let job = unplaced_job(name, "service", json!({"Priority": priority}));
        root.ok("PUT", &format!("/v1/jobs?namespace={namespace}"), job);
    }
    root.ok("DELETE", "/v1/job/gone?namespace=shop", Value::Null);
    root.ok("PUT", "/v1/namespace/zoo", json!({"MaxPriority": 60}));
    let apply = |max: u32| {
        cluster.write("shop.hcl", &format!("name = \"shop\"\nmax_priority = {max}\n"));
        cluster.cli_as(&root.token, &["namespace", "apply", "shop.hcl"]).ok()
    };
    let printed = apply(60);
    let [_, _, job] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(job.starts_with("  high: ") && job.contains("60"), "{printed}");
    assert_eq!(apply(70), "The namespace shop is stored.\n");
}

#[test]
fn a_command_refuses_a_general_flag_that_it_would_drop() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let cli = |line: &str| {
        let mut command = cluster.command(&Vec::from_iter(line.split(' ')));
        Output::of(command.env("DROVER_TOKEN", &root.token).env("DROVER_NAMESPACE", "default"))
    };
    for line in ["acl token create -type=management -namespace=shop", "-namespace=shop node status", "version -token=x"]
    {
        let result = cli(line);
        assert!(result.code == 1 && result.stderr.contains("so it takes no `-"), "{line}: {result:#?}");
    }
    assert_eq!(root.column("/v1/acl/tokens", "AccessorID").len(), 1);
    cli("node status -region=global -no-color").ok();

    cluster.write("rules.hcl", r#"node { policy = "read" }"#);
    cli("acl policy apply loose rules.hcl").ok();
    cli("namespace apply shop").ok();
    cli("acl policy apply -namespace=shop attached rules.hcl").ok();
    assert_eq!(root.get("/v1/acl/policy/loose")["JobACL"], Value::Null);
    assert_eq!(root.get("/v1/acl/policy/attached")["JobACL"]["Namespace"], "shop");
}
