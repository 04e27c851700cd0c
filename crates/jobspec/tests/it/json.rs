//! Jobs in the API's JSON, and as they are stored.

use drover_jobspec::from_json;
use drover_model::Job;
use drover_model::job::{MAX_BLOCKS, MAX_REPEATS, admit};
use serde_json::json;

use crate::{EVERYTHING, read, refusal};

#[test]
fn a_job_survives_being_printed_and_being_stored() {
    for kind in ["service", "batch", "system", "sysbatch"] {
        let job = read(&EVERYTHING.replace("priority    = 60", &format!("type = \"{kind}\"")));
        assert_eq!(read(&json!({ "Job": job }).to_string()), job);
        assert_eq!(read(&format!("\n {:#}", json!(job))), job);
        assert_eq!(rmp_serde::from_slice::<Job>(&rmp_serde::to_vec_named(&job).unwrap()).unwrap(), job);
    }
}

#[test]
fn a_stored_job_with_a_field_from_the_future_is_not_half_read() {
    let stored = rmp_serde::to_vec_named(&json!({ "ID": "j", "Teleport": true })).unwrap();
    assert!(rmp_serde::from_slice::<Job>(&stored).is_err());
}

#[test]
fn what_clients_send_for_unset_and_what_servers_add_change_nothing() {
    let task = json!({ "name": "t", "DRIVER": "raw_exec", "config": { "command": "serve" } });
    let plain = from_json(&json!({ "id": "j", "taskgroups": [{ "name": "g", "tasks": [task] }] })).unwrap();
    let padded = json!({ "EnforceIndex": false, "Job": {
        "ID": "j", "Name": "", "Type": null, "Priority": 0, "Datacenters": [], "NodePool": "", "Region": "",
        "Version": 7, "Status": "running", "Outcome": null, "Stop": true, "SubmitTime": 1, "VaultToken": "secret",
        "TaskGroups": [{ "Name": "g", "Count": null, "Update": { "HealthCheck": "", "Stagger": 0 }, "Tasks": [{
            "Name": "t", "Driver": "raw_exec", "Config": { "command": "serve" }, "User": "", "KillSignal": "",
            "KillTimeout": 5e9, "Resources": { "MemoryMaxMB": 0, "Cores": 0, "IOPS": 0 }, "Spreads": null,
        }]}],
    }});
    assert_eq!(from_json(&padded).unwrap(), plain);
    assert_eq!(admit(&plain), []);
}

#[test]
fn a_key_given_in_two_letter_cases_is_refused() {
    let problems = from_json(&json!({ "ID": "a", "id": "b" })).unwrap_err();
    assert_eq!(problems[0].to_string(), "ID: `ID` is given twice, in different letter case");
}

#[test]
fn too_many_blocks_are_refused_before_they_are_filled_in() {
    for count in [MAX_REPEATS + 1, MAX_BLOCKS] {
        let problems = from_json(&json!({ "TaskGroups": vec![json!({}); count] })).unwrap_err();
        assert!(problems[0].message.contains("limit"), "{problems:?}");
    }
}

#[test]
fn a_job_that_was_saved_while_stopped_is_not_started_unasked() {
    for key in ["Stop", "stop"] {
        let shown = refusal("a.json", &format!("{{\"Job\": {{\n\"ID\": \"a\",\n\"{key}\": true\n}}}}"));
        assert!(shown.contains("remove that to run it") && shown.contains("a.json:3"), "{shown}");
    }
}
