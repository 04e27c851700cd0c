//! Deployments on real agents, through the command line.

use serde_json::{Value, json};

use crate::support::http::WebServer;
use crate::support::{Cluster, until};

/// Writes the job `web`, whose task runs `script`. Its check asks `web`, if there is one.
fn release(cluster: &Cluster, update: &str, script: &str, web: Option<&WebServer>) {
    let check = web.map(|web| {
        format!(
            r#"address = "127.0.0.1"
            check {{
              name = "alive"
              type = "http"
              port = "{}"
              path = "/"
              interval = "1s"
              timeout = "1s"
            }}"#,
            web.port
        )
    });
    let check = check.unwrap_or_default();
    let text = format!(
        r#"job "web" {{
          group "g" {{
            count = 2
            update {{
              min_healthy_time = "100ms"
              {update}
            }}
            restart {{ attempts = 0 }}
            service {{
              name = "web"
              provider = "nomad"
              tags = ["live"]
              canary_tags = ["trial"]
              {check}
            }}
            task "t" {{
              driver = "raw_exec"
              config {{
                command = "/bin/sh"
                args = ["-c", "{script}"]
              }}
            }}
          }}
        }}"#
    );
    cluster.write("web.hcl", &text);
}

fn latest(cluster: &Cluster) -> Value {
    cluster.live().get("/v1/job/web/deployment")
}

fn statuses(cluster: &Cluster) -> Value {
    let all = cluster.live().get("/v1/job/web/deployments");
    all.as_array().unwrap().iter().map(|deployment| deployment["Status"].clone()).collect()
}

fn tags(cluster: &Cluster) -> String {
    let instances = cluster.live().get("/v1/service/web");
    let mut tags: Vec<_> =
        instances.as_array().unwrap().iter().map(|instance| instance["Tags"][0].as_str().unwrap()).collect();
    tags.sort_unstable();
    tags.join(" ")
}

#[test]
fn a_canary_has_its_own_tags_until_it_is_promoted() {
    let cluster = Cluster::single("");
    release(&cluster, "canary = 1", "exec sleep 600", None);
    cluster.cli(&["run", "web.hcl"]).assert_exit(0, &["Rolling out version 0", "web is running: 2 copies"]);
    cluster.cli(&["job", "promote", "web"]).assert_exit(1, &["has ended"]);

    release(&cluster, "canary = 1", "exec sleep 601", None);
    let expected = ["2 copies replaced", "Forced by task t: Config args", "First 1 canary beside", "Then 1 step."];
    cluster.cli(&["job", "plan", "web.hcl"]).assert_exit(1, &expected);
    cluster.cli(&["run", "-detach", "web.hcl"]).ok();
    until("the canary is healthy", || latest(&cluster)["TaskGroups"]["g"]["HealthyAllocs"] == 1);
    assert_eq!(tags(&cluster), "live live trial");
    cluster.cli(&["why", "web"]).assert_exit(2, &["It is a canary.", "drover deployment promote"]);
    let canary = latest(&cluster)["TaskGroups"]["g"]["PlacedCanaries"][0].as_str().unwrap().to_owned();
    let alloc = || cluster.live().get(&format!("/v1/allocation/{canary}"));
    assert_eq!(
        (&alloc()["DeploymentID"], &alloc()["DeploymentStatus"]["Canary"]),
        (&latest(&cluster)["ID"], &json!(true))
    );

    cluster.cli(&["job", "promote", "web"]).assert_exit(0, &["version 1", "succeeded"]);
    assert_eq!((tags(&cluster).as_str(), &alloc()["ClientStatus"]), ("live live", &json!("running")));
    assert_eq!(cluster.live().get("/v1/job/web")["Stable"], true);
}

#[test]
fn a_rollout_that_fails_shows_the_check_and_goes_back() {
    let cluster = Cluster::single("");
    let good = WebServer::new(200);
    let bad = WebServer::new(503);
    release(&cluster, "", "exec sleep 600", Some(&good));
    cluster.cli(&["run", "web.hcl"]).ok();
    let short_deadlines = "auto_revert = true\nhealthy_deadline = \"2s\"\nprogress_deadline = \"5s\"";
    release(&cluster, short_deadlines, "exec sleep 601", Some(&bad));
    let expected =
        ["`progress_deadline` of 5s", "Check `alive` of service \"web\" is failing", "503", "reverted to version 0"];
    cluster.cli(&["run", "web.hcl"]).assert_exit(1, &expected);
    assert_eq!(
        (statuses(&cluster), tags(&cluster)),
        (json!(["successful", "failed", "successful"]), "live live".into())
    );
}

#[test]
fn a_rollout_that_fails_shows_the_output_and_submitting_again_tries_again() {
    let cluster = Cluster::single("");
    let script = format!("test -e {} && exec sleep 600; echo no marker >&2; exit 3", cluster.path("marker").display());
    release(&cluster, "healthy_deadline = \"4s\"\nprogress_deadline = \"5s\"", &script, None);
    cluster.cli(&["run", "web.hcl"]).assert_exit(1, &["failed", "| no marker"]);
    cluster.cli(&["job", "status", "web"]).assert_exit(0, &["Latest deployment", "tries again"]);
    cluster.write("marker", "");
    cluster.cli(&["run", "web.hcl"]).ok();
    assert_eq!(statuses(&cluster), json!(["failed", "successful"]));
}

#[test]
fn a_job_can_be_redeployed_paused_and_reverted() {
    let cluster = Cluster::single("");
    release(&cluster, "", "exec sleep 600", None);
    cluster.cli(&["run", "web.hcl"]).ok();
    cluster.cli(&["run", "-redeploy", "web.hcl"]).ok();
    assert_eq!((cluster.allocs("web").len(), statuses(&cluster)), (4, json!(["successful", "successful"])));

    release(&cluster, "health_check = \"manual\"", "exec sleep 601", None);
    cluster.cli(&["run", "-detach", "web.hcl"]).ok();
    until("it has begun", || latest(&cluster)["JobVersion"] == 2);
    let id = latest(&cluster)["ID"].as_str().unwrap().to_owned();
    cluster.cli(&["deployment", "pause", &id[..8]]).ok();
    let first = cluster.live().get(&format!("/v1/deployment/allocations/{id}"))[0]["ID"].clone();
    cluster.live().put(&format!("/v1/deployment/allocation-health/{id}"), &json!({"HealthyAllocationIDs": [first]}));
    cluster.cli(&["deployment", "status", &id]).assert_exit(0, &["is paused: 1 of 2 copies healthy."]);
    cluster.cli(&["deployment", "resume", "-detach", &id]).ok();
    cluster.cli(&["deployment", "fail", &id]).ok();
    cluster.cli(&["deployment", "status", "-monitor", &id]).assert_exit(1, &["a user marked it so"]);

    cluster.cli(&["job", "revert", "web", "9"]).assert_exit(1, &["version 9 of job web not found"]);
    cluster.cli(&["job", "revert", "web", "2"]).assert_exit(1, &["is the current one"]);
    cluster.cli(&["job", "revert", "web", "0"]).assert_exit(0, &["web is running: 2 copies"]);
    assert_eq!(statuses(&cluster), json!(["successful", "successful", "failed", "successful"]));
}
