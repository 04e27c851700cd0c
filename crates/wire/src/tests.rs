//! What the types promise to clients, on answers as other releases and Nomad write them.

use std::time::Duration;

use drover_model::{EvalId, Timestamp};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::acl::Token;
use crate::drain::DrainStrategy;
use crate::event::{EventPayload, EventRecord};
use crate::job::Job;
use crate::search::SearchResults;
use crate::submit::JobReceipt;
use crate::variable::VariableLock;
use crate::{GoDuration, Time};

fn read<T: DeserializeOwned>(json: &Value) -> T {
    T::deserialize(json).unwrap()
}

/// Reads `json`, which must come out the same when it is written again.
fn round_trip<T: Serialize + DeserializeOwned>(json: Value) -> T {
    let value = read(&json);
    assert_eq!(serde_json::to_value(&value).unwrap(), json);
    value
}

fn token_from_nomad() -> Value {
    json!({
        "AccessorID": EvalId::from_bits(1), "Name": "deploy", "Type": "management", "Policies": null, "Roles": null,
        "Global": true, "Hash": "AAAA", "CreateTime": "2027-01-05T10:14:02.31+01:00",
        "CreateIndex": 7, "ModifyIndex": 7,
    })
}

#[test]
fn null_is_an_empty_list_and_unknown_fields_are_ignored() {
    let token: Token = read(&token_from_nomad());
    assert!(token.policies.is_empty() && token.roles.is_empty());
    assert_eq!(token.create_time.to_string(), "2027-01-05T09:14:02.31Z");
    let results: SearchResults = read(&json!({ "Matches": { "jobs": null }, "Truncations": null }));
    assert!(results.matches["jobs"].is_empty());
}

#[test]
fn a_field_that_is_always_sent_is_required() {
    for field in ["Name", "Policies", "Global", "CreateIndex"] {
        let mut token = token_from_nomad();
        token.as_object_mut().unwrap().remove(field);
        assert!(serde_json::from_value::<Token>(token).unwrap_err().to_string().contains(field));
    }
}

#[test]
fn an_absent_id_is_an_empty_string() {
    let receipt = |eval_id| json!({ "EvalID": eval_id, "EvalCreateIndex": 0, "JobModifyIndex": 0, "Index": 4 });
    let id = EvalId::from_bits(9);
    assert_eq!(round_trip::<JobReceipt>(receipt(String::new())).eval_id, None);
    assert_eq!(round_trip::<JobReceipt>(receipt(id.to_string())).eval_id, Some(id));
}

#[test]
fn a_drain_without_a_deadline_has_the_zero_time() {
    let strategy: DrainStrategy = round_trip(json!({
        "Deadline": 0, "IgnoreSystemJobs": false, "MoveVolumes": false, "ForceDeadline": "0001-01-01T00:00:00Z",
        "StartedAt": "1970-01-01T00:00:01Z",
    }));
    assert_eq!(strategy.force_deadline, None);
    assert_eq!(strategy.started_at, Time(Timestamp::from_seconds(1)));
}

#[test]
fn a_duration_is_a_text_or_nanoseconds() {
    let lock: VariableLock = read(&json!({ "TTL": "1m30s", "LockDelay": 2_000_000_000 }));
    assert_eq!([lock.ttl, lock.lock_delay], [90, 2].map(|seconds| GoDuration(Duration::from_secs(seconds))));
    assert!(serde_json::from_value::<GoDuration>(json!(-1)).is_err());
}

#[test]
fn a_job_from_a_newer_release_is_read_without_its_new_fields() {
    let job = json!({
        "ID": "web", "Novelty": 1, "Constraints": null,
        "TaskGroups": [{ "Count": 3, "Tasks": [{ "Novelty": {}, "Config": { "novelty": 1 } }] }],
        "Version": 2, "Stable": true, "Dispatched": false, "DispatchIdempotencyToken": "", "Payload": "aGk=",
        "Status": "running", "StatusDescription": "", "Stop": false, "ParentID": "", "SubmitTime": 1,
        "JobModifyIndex": 5, "CreateIndex": 3, "ModifyIndex": 6,
    });
    let Job { spec, version, payload, .. } = read(&job);
    assert_eq!((spec.groups[0].count, version), (3, 2));
    assert_eq!(spec.groups[0].tasks[0].config["novelty"], 1);
    assert_eq!(payload.unwrap().0, "hi");

    let event: EventPayload = read(&json!({ "Deleted": true, "Job": job }));
    assert!(event.deleted && matches!(event.record, EventRecord::Job(job) if job.spec == spec));
}
