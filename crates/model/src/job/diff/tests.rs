//! What plans show, and which edits replace allocations.

use super::*;
use crate::job::{Constraint, Nanos, Signal};

fn job() -> Job {
    let task = json!({ "Name": "t", "Driver": "raw_exec", "Config": { "command": "serve", "args": ["-v"] } });
    let constraints =
        json!([{ "LTarget": "${meta.zone}", "RTarget": "a" }, { "LTarget": "${meta.disk}", "RTarget": "ssd" }]);
    let group =
        |name| json!({ "Name": name, "Tasks": [task], "Networks": [{ "DynamicPorts": [{ "Label": "http" }] }] });
    Job::from_json(&json!({ "ID": "web", "Constraints": constraints, "TaskGroups": [group("g"), group("other")] }))
        .unwrap()
}

fn edited(edit: impl FnOnce(&mut Job)) -> Job {
    let mut job = job();
    edit(&mut job);
    job
}

fn task(job: &mut Job) -> &mut Task {
    &mut job.groups[0].tasks[0]
}

#[test]
fn many_edited_blocks_are_paired_by_what_sets_them_apart_or_else_in_order() {
    let blocks = |data| Vec::from_iter((0..200).map(|n| json!({ "Mode": "restart", "Dest": n, "Data": data })));
    let old = blocks("old");
    let new = blocks("new");
    let paired = origins(&Vec::from_iter(&old), &Vec::from_iter(new.iter().rev()));
    assert_eq!(paired, Vec::from_iter((0..200).rev().map(Some)));
    let moved = Vec::from_iter((200..400).map(|n| json!({ "Mode": "restart", "Dest": n })));
    assert_eq!(origins(&Vec::from_iter(&old), &Vec::from_iter(&moved)), Vec::from_iter((0..200).map(Some)));
}

#[test]
fn whatever_a_running_task_would_see_replaces_it() {
    let edits: [fn(&mut Job); 9] = [
        |job| job.meta = [("a".into(), String::new())].into(),
        |job| job.name = "renamed".into(),
        |job| job.groups[0].networks[0].dynamic_ports[0].label = "web".into(),
        |job| job.groups[0].tasks.push(Task::default()),
        |job| task(job).env = [("A".into(), "1".into())].into(),
        |job| task(job).config.extend([("args".into(), json!(["-v", ""]))]),
        |job| task(job).resources.memory = crate::Mib(1),
        |job| task(job).user = Some("nobody".into()),
        |job| task(job).lifecycle = Some(Default::default()),
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        assert_eq!(change(&job(), &edited(edit), "g"), Change::Replace, "edit {number}");
    }
}

#[test]
fn policies_and_counts_change_in_place() {
    let edits: [fn(&mut Job); 5] = [
        |job| job.priority = 70,
        |job| job.datacenters = vec!["east".into()],
        |job| job.groups[0].count = 3,
        |job| job.groups[0].update.stagger = Nanos::ZERO,
        |job| task(job).kill_signal = Some(Signal::SigQuit),
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        assert_eq!(change(&job(), &edited(edit), "g"), Change::InPlace, "edit {number}");
    }
}

#[test]
fn an_edit_to_one_group_leaves_the_others_alone() {
    assert_eq!(change(&job(), &edited(|job| task(job).leader = true), "other"), Change::None);
    assert_eq!(diff(Some(&job()), &job()).kind, DiffKind::None);
    assert_eq!(diff(None, &job()).kind, DiffKind::Added);
}

#[test]
fn a_plan_shows_only_what_changed_and_which_field_forces_replacement() {
    let new = edited(|job| {
        task(job).kill_timeout = Nanos::from_secs(90);
        task(job).config.insert("args".into(), json!(["-q"]));
    });
    let forces = ["forces create/destroy update"];
    let args = json!({ "Type": "Edited", "Name": "args[0]", "Old": "-v", "New": "-q", "Annotations": forces });
    let expected = json!([{
        "Type": "Edited", "Name": "t", "Annotations": forces,
        "Fields": [{ "Type": "Edited", "Name": "KillTimeout", "Old": "5s", "New": "1m30s", "Annotations": [] }],
        "Objects": [{ "Type": "Edited", "Name": "Config", "Fields": [args], "Objects": [] }],
    }]);
    let shown = diff(Some(&job()), &new);
    assert_eq!(json!(shown)["TaskGroups"][0]["Tasks"], expected);
    assert_eq!(shown.groups[1].own.kind, DiffKind::None);
    assert_eq!(serde_json::from_value::<JobDiff>(json!(shown)).unwrap(), shown);
}

#[test]
fn repeated_blocks_are_paired_by_similarity_not_position() {
    let new = edited(|job| {
        job.constraints.reverse();
        job.constraints[1].value = "b".into();
        job.constraints.insert(0, Constraint { attribute: "${node.class}".into(), ..job.constraints[0].clone() });
    });
    let objects = diff(Some(&job()), &new).objects;
    let shown: Vec<_> = objects
        .iter()
        .map(|object| (object.kind, object.fields[0].old.as_str(), object.fields[0].new.as_str()))
        .collect();
    assert_eq!(shown, [(DiffKind::Added, "", "${node.class}"), (DiffKind::Edited, "${meta.zone}", "${meta.zone}")]);
    let edited: Vec<_> = objects[1].fields.iter().map(|field| (field.kind, field.new.as_str())).collect();
    assert_eq!(edited, [(DiffKind::None, "${meta.zone}"), (DiffKind::Edited, "b")]);
}
