//! The pages, as somebody uses them in Chromium.

use serde_json::json;

use crate::support::acl::{User, cluster_with_acl};
use crate::support::browser::{Browser, ENTER};
use crate::support::jobspec::shell_job;
use crate::support::{Cluster, until};

const JOB: &str = r#"job "web" {
  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linus"
  }
  update { min_healthy_time = "100ms" }
  task "app" {
    driver = "raw_exec"
    config {
      command = "/bin/sh"
      args    = ["-c", "echo first; until [ -e local/go ]; do sleep 0.1; done; echo second; exec sleep 600"]
    }
  }
}
"#;

/// Clicks a button, and says yes to its question.
#[track_caller]
fn confirm(browser: &Browser, verb: &str) {
    browser.click(&format!("[data-asks='{verb}']"));
    agree(browser);
}

#[track_caller]
fn agree(browser: &Browser) {
    browser.click("dialog [type=submit]");
    until("the question is gone", || browser.run("return document.querySelector('dialog').open") == false);
}

#[track_caller]
fn plan_and_run(browser: &Browser, text: &str, plan_says: &str) {
    browser.fill("[name=source]", text);
    browser.click("#editor > form [type=submit]");
    browser.await_text("#plan", plan_says);
    browser.click("#plan [type=submit]");
    browser.await_text(".tabs", "Versions");
}

#[test]
#[ignore = "needs Chromium"]
fn a_job_that_cannot_be_placed_is_understood_repaired_followed_and_stopped() {
    let cluster = cluster_with_acl("");
    let browser = Browser::start();
    let root = User::bootstrap(cluster.live());
    let url = cluster.live().url();
    browser.open(&url);
    browser.fill("[name=token]", &format!("no such token{ENTER}"));
    browser.await_text(".refusal", "ACL token not found");
    browser.fill("[name=token]", &format!("{}{ENTER}", root.token));
    browser.await_text("h1", "All quiet");
    assert_eq!(browser.run("return document.cookie"), "", "no script can read the session");

    browser.click("a[href='/ui/run']");
    browser.fill("[name=source]", "job \"web\" {\n  grup \"g\" {}\n}");
    browser.click("#editor > form [type=submit]");
    browser.await_text("#plan", "job.nomad.hcl:2");
    plan_and_run(&browser, JOB, "Not every copy of app has a node");
    browser.await_text(".masthead .badge", "cannot be placed");
    browser.click("#concern a");
    browser.await_text(".funnel", "Line 2 rules out 1");
    browser.await_text(".advice", "Did you mean \"linux\"?");
    browser.await_text("#L2", "rules out 1");

    // While the node takes no work the corrected job waits, so it starts only once its page is open.
    let node = format!("/v1/node/{}/eligibility", root.column("/v1/nodes", "ID")[0]);
    assert_eq!(root.call("PUT", &node, json!({"Eligibility": "ineligible"})).0, 200);
    browser.click("a[href$='/edit']");
    plan_and_run(&browser, &JOB.replace("linus", "linux"), "Update web?");
    browser.await_text("#concern", "node eligibility");
    browser.run("window.notReloaded = true");
    assert_eq!(root.call("PUT", &node, json!({"Eligibility": "eligible"})).0, 200);
    browser.await_text("#copies .badge", "running");
    assert_eq!(browser.run("return window.notReloaded"), true);

    browser.click("#copies a");
    browser.await_text("[data-measure=memory] output", "iB");
    browser.click(".tabs a[href$='/logs']");
    browser.await_text(".output", "first");
    for (is_hidden, status) in [(true, "Paused"), (false, "Following")] {
        browser.run(&format!(
            "Object.defineProperty(document, 'hidden', {{ value: {is_hidden}, configurable: true }});
            document.dispatchEvent(new Event('visibilitychange'))"
        ));
        browser.await_text("#logs output", status);
    }
    let alloc = &root.column("/v1/allocations", "ID")[0];
    cluster.cli(&["alloc", "exec", &format!("-token={}", root.token), alloc, "touch", "local/go"]).ok();
    browser.await_text(".output", "second");
    browser.fill("#logs input", "SEC");
    until("only the line that matches shows", || browser.text(".output").trim() == "second");

    browser.open(&format!("{url}/ui/jobs/web@default"));
    confirm(&browser, "Stop");
    browser.await_text("#copies .badge", "stopped");
    assert_eq!(root.column("/v1/allocations", "ClientStatus"), ["complete"]);

    browser.click("[data-asks='Sign out']");
    browser.click("dialog [type=submit]");
    browser.await_text("h1", "Sign in");
    assert_eq!(browser.console_errors(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_link_signs_in_once() {
    let cluster = cluster_with_acl("");
    let browser = Browser::start();
    let root = User::bootstrap(cluster.live());
    let node = &root.column("/v1/nodes", "ID")[0];
    let link = cluster.cli(&["ui", &format!("-token={}", root.token), &node[..8]]).ok();
    browser.open(link.trim());
    browser.await_text("h1", "solo");
    assert_eq!(browser.run("return location.pathname + location.search"), format!("/ui/clients/{node}"));
    browser.open(link.trim());
    browser.await_text(".refusal", "has been used");
}

#[test]
#[ignore = "needs Chromium"]
fn markup_in_names_meta_output_and_files_stays_text() {
    const MARKUP: &str = "\"'><img src=x onerror=window.ran=1><script>window.ran=1</script>";
    const NAME: &str = "\"'><svg/onload=window.ran=1>";
    let cluster = Cluster::single(&format!("meta {{ rack = {MARKUP:?} }}"));
    let browser = Browser::start();
    let script = r#"echo "$SAID"; echo "$SAID" > 'local/<img src=x>.html'; exec sleep 600"#;
    let mut job = shell_job(NAME, "service", 1, script);
    job["Job"]["Meta"] = json!({"said": MARKUP});
    job["Job"]["UI"] = json!({"Description": MARKUP, "Links": [{"Label": MARKUP, "URL": "javascript:window.ran=1"}]});
    job["Job"]["TaskGroups"][0]["Tasks"][0]["Env"] = json!({"SAID": MARKUP});
    cluster.live().put("/v1/jobs", &job);
    cluster.live().put("/v1/var/said", &json!({"Items": {"said": MARKUP}}));

    let shows = |selector: &str, text: &str| {
        browser.await_text(selector, text);
        let planted = "main :is(img, script, [onload], [href^=javascript])";
        assert_eq!(
            browser.run(&format!("return [window.ran, document.querySelector('{planted}')]")),
            json!([null, null])
        );
    };
    let url = cluster.live().url();
    browser.open(&format!("{url}/ui?by=meta.rack"));
    shows("#map", MARKUP);
    shows(".work", NAME);
    browser.click(".work a");
    shows("h1", NAME);
    shows("#details", MARKUP);
    browser.click("[data-asks=Stop]");
    shows("dialog", NAME);
    browser.click("[data-cancels]");
    browser.click(".tabs a[href$='/definition']");
    shows(".file", "<script>");
    browser.click(".tabs a[href$='/why']");
    shows(".timeline", "is running");
    browser.click(".timeline a");
    browser.click(".tabs a[href$='/logs']");
    shows(".output", MARKUP);
    browser.click(".tabs a[href$='/fs']");
    for entry in ["t", "t%2Flocal", ".html"] {
        browser.click(&format!("#files a[href$='{entry}']"));
    }
    shows("#files", MARKUP);
    browser.click(".tabs a[href$='/exec']");
    browser.click("#terminal [type=submit]");
    browser.await_text("#terminal output", "Connected");
    browser.press("#terminal textarea", &format!("echo \"$SAID\"; exit 3{ENTER}"));
    shows(".output", MARKUP);
    browser.await_text("#terminal output", "code 3");

    browser.open(&format!("{url}/ui/variables/var/said"));
    assert!(!browser.text("main").contains(MARKUP));
    browser.click("main [type=submit]");
    shows("main dl", MARKUP);
    assert_eq!(browser.console_errors(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn each_action_does_what_it_says() {
    let cluster = Cluster::single("");
    let browser = Browser::start();
    let agent = cluster.live();
    let url = cluster.live().url();
    let submit = |script| {
        let mut job = shell_job("web", "service", 1, script);
        job["Job"]["TaskGroups"][0]["Update"] = json!({"MinHealthyTime": 100_000_000, "Canary": 1});
        agent.put("/v1/jobs", &job);
    };
    let rolled_out = |version: u32| {
        let rollout = || agent.get("/v1/job/web/deployment");
        until("the rollout succeeds", || rollout()["JobVersion"] == version && rollout()["Status"] == "successful");
    };
    submit("exec sleep 600");
    rolled_out(0);
    browser.open(&format!("{url}/ui/jobs/web"));
    browser.click("[data-asks=Scale]");
    browser.fill("dialog [name=Count]", "2");
    agree(&browser);
    rolled_out(1);

    confirm(&browser, "Restart");
    let restarts =
        cluster.await_allocs("web", "running", 2).into_iter().map(|alloc| alloc["TaskStates"]["t"]["Restarts"].clone());
    assert_eq!(Vec::from_iter(restarts), [1, 1]);

    submit("exec sleep 601");
    browser.await_text("#rollout", "1 of 1 canary healthy");
    confirm(&browser, "Promote");
    rolled_out(2);
    browser.click(".tabs a[href$='/versions']");
    browser.await_text("#version-2 .diff", "exec sleep 600 → exec sleep 601");
    browser.click("#version-1 [data-asks=Revert]");
    agree(&browser);
    assert_eq!(agent.get("/v1/job/web")["TaskGroups"][0]["Tasks"][0]["Config"]["args"][1], "exec sleep 600");

    let mut job = shell_job("report", "batch", 1, "test \"$NOMAD_META_day\" = monday && grep -x é local/input");
    job["Job"]["ParameterizedJob"] = json!({"MetaRequired": ["day"], "Payload": "required"});
    job["Job"]["TaskGroups"][0]["Tasks"][0]["DispatchPayload"] = json!({"File": "input"});
    agent.put("/v1/jobs", &job);
    browser.open(&format!("{url}/ui/jobs/report"));
    browser.click("[data-asks=Dispatch]");
    browser.fill("dialog [name='Meta.day']", "monday");
    browser.fill("dialog [name=Payload]", "é");
    agree(&browser);
    browser.await_text("#runs .badge", "succeeded");

    let node = cluster.node_id("solo");
    browser.open(&format!("{url}/ui/clients/{node}"));
    confirm(&browser, "Drain");
    browser.await_text("#drain", "no other node can take it");
    assert_eq!(agent.get(&format!("/v1/node/{node}"))["DrainStrategy"]["Deadline"], 3_600_000_000_000_u64);
    confirm(&browser, "Stop draining");
    browser.await_text(".masthead .badge", "ready");

    browser.open(&format!("{url}/ui/jobs/report"));
    confirm(&browser, "Stop");
    // The page hears that its job is gone well before the action has its answer.
    browser.run(
        "const real = fetch; window.fetch = (url, how) => real(url, how).then((answer) =>
            new Promise((resolve) => setTimeout(resolve, how.method ? 1500 : 0, answer)))",
    );
    browser.click("[data-asks=Purge]");
    browser.click("dialog [type=submit]");
    browser.await_text("h1", "Jobs");
    assert_eq!(browser.console_errors(), [""; 0]);
}
