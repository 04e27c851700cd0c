//! A record as Nomad gives it, to what drover is asked to store or the reasons why it cannot be.

use drover_model::job::Problem;
use drover_model::variable::VariableKey;
use drover_model::{DEFAULT_POOL, Job};
use drover_wire::submit::JobSubmission;
use serde_json::{Map, Value, json};

use super::{Key, Kind};

pub(crate) enum Converted {
    /// The record in its [`comparable`] form.
    Record(Value),
    Job {
        job: Box<Job>,
        submission: Box<JobSubmission>,
    },
}

/// The audience that Nomad gives a task's default identity.
const DEFAULT_AUDIENCE: &str = "nomadproject.io";

/// What Nomad's servers add to a job's constraints for the features that it uses. drover works out such needs itself,
/// and its nodes do not have all of these attributes. A `*` is any text.
const IMPLIED: [[&str; 3]; 9] = [
    ["${attr.consul.version}", "semver", ">= 1.8.0"],
    ["${attr.consul.version}", "semver", ">= 1.7.0"],
    ["${attr.consul.grpc}", ">", "0"],
    ["${attr.vault.version}", "semver", ">= 0.6.1"],
    ["${attr.nomad.service_discovery}", "=", "true"],
    ["${attr.nomad.version}", "semver", ">= 1.4.0"],
    ["${attr.os.signals}", "set_contains", "*"],
    ["${attr.plugins.cni.version.*", "semver", ">= 0.4.0"],
    ["${attr.plugins.secrets.*", "is_set", "*"],
];

/// Fields that limit what may be done, so that a copy without them would allow more than the original.
const UNSUPPORTED: [(&str, &str); 4] = [
    ("Quota", "a quota"),
    ("VaultConfiguration", "a `vault` block"),
    ("ConsulConfiguration", "a `consul` block"),
    ("SchedulerConfiguration", "a `scheduler_config`"),
];

/// `None` if the record is refused, in which case the notes say why.
pub(crate) fn convert(key: &Key, record: &Value, notes: &mut Vec<String>) -> Option<Converted> {
    if key.kind == Kind::Job {
        return job(record, notes);
    }
    let unsupported = UNSUPPORTED.iter().filter(|(field, _)| !pruned(&record[field]).is_null());
    let mut refusals: Vec<_> =
        unsupported.map(|(_, what)| format!("it has {what}, which drover does not support")).collect();
    match key.kind {
        Kind::Policy => {
            let rules = record["Rules"].as_str().unwrap_or_default();
            refusals.extend(drover_policy::parse(&key.name, rules).err().map(|error| error.to_string()));
        }
        Kind::Variable if pruned(&record["Lock"]).is_null() => {
            let key = VariableKey::new(key.namespace.as_deref().unwrap_or_default(), &key.name);
            refusals.extend(key.check().err().map(|fault| fault.to_string()));
        }
        Kind::Variable => refusals.push("it is locked, and a copy would let a second holder take the lock".into()),
        _ => {}
    }
    let is_accepted = refusals.is_empty();
    notes.append(&mut refusals);
    is_accepted.then(|| Converted::Record(comparable(key.kind, record)))
}

/// Whether a record cannot be stored without another.
pub(crate) fn needs(key: &Key, record: &Value, other: &Key) -> bool {
    match other.kind {
        Kind::Namespace => key.namespace.as_ref() == Some(&other.name) || record["JobACL"]["Namespace"] == other.name,
        Kind::NodePool => record["Job"]["NodePool"] == other.name,
        Kind::Policy => record["Policies"].as_array().into_iter().flatten().any(|link| link["Name"] == other.name),
        Kind::Role | Kind::Variable | Kind::Job => false,
    }
}

/// The fields that say what a record is, in a form in which Nomad's and drover's compare equal.
pub(crate) fn comparable(kind: Kind, record: &Value) -> Value {
    let fields: &[&str] = match kind {
        Kind::Namespace => &["Name", "Description", "Meta", "Capabilities", "NodePoolConfiguration"],
        Kind::NodePool => &["Name", "Description", "Meta"],
        Kind::Policy => &["Name", "Description", "Rules", "JobACL"],
        Kind::Role => &["Name", "Description", "Policies"],
        Kind::Variable => &["Items"],
        Kind::Job => &[],
    };
    let value = |field: &str| match (field, &record[field]) {
        // An empty text is a value like any other here.
        ("Items" | "Meta", Value::Object(entries)) if !entries.is_empty() => record[field].clone(),
        ("Policies", Value::Array(links)) => {
            let mut names: Vec<_> = links.iter().filter_map(|link| link["Name"].as_str()).collect();
            names.sort_unstable();
            names.dedup();
            names.iter().map(|name| json!({ "Name": name })).collect()
        }
        ("NodePoolConfiguration", config) => node_pool_config(config),
        (_, other) => pruned(other),
    };
    fields.iter().map(|&field| (field, value(field))).filter(|(_, value)| !value.is_null()).collect()
}

/// An empty `Allowed` is a restriction, so it is not pruned. A `Default` of `default` is the same as none.
fn node_pool_config(config: &Value) -> Value {
    let mut kept = pruned(config);
    if config["Allowed"] == json!([]) {
        kept["Allowed"] = json!([]);
    }
    if kept == json!({ "Default": DEFAULT_POOL }) { Value::Null } else { kept }
}

/// The value without its empty parts; null if nothing is left.
fn pruned(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields.iter().map(|(name, field)| (name.clone(), pruned(field)));
            let kept: Map<_, _> = kept.filter(|(_, field)| !field.is_null()).collect();
            if kept.is_empty() { Value::Null } else { kept.into() }
        }
        Value::String(text) if text.is_empty() => Value::Null,
        Value::Array(items) if items.is_empty() => Value::Null,
        other => other.clone(),
    }
}

fn job(record: &Value, notes: &mut Vec<String>) -> Option<Converted> {
    let mut json = record["Job"].clone();
    // Nomad has merged the job's `update` block into each group's, and left zeros that are no settings.
    if let Some(update) = json.get_mut("Update") {
        *update = Value::Null;
    }
    floats_to_integers(&mut json);
    for group in members(&mut json, "TaskGroups") {
        drop_implied(group);
        for task in members(group, "Tasks") {
            drop_implied(task);
        }
    }
    let (job, problems) = match drover_jobspec::from_json(&json) {
        Ok(job) => {
            let problems = drover_jobspec::admit(&job);
            (Some(job), problems)
        }
        Err(problems) => (None, problems),
    };
    if problems.iter().any(Problem::is_error) {
        notes.extend(problems.iter().filter(|problem| problem.is_error()).map(Problem::to_string));
        return None;
    }
    notes.extend(problems.iter().map(Problem::to_string));
    if json["Stop"] == true {
        notes.push("it is stopped in Nomad too".into());
    } else if json["Status"] == "dead" && job.as_ref().is_some_and(|job| job.kind.is_batch()) {
        notes.push("it has ended in Nomad, and to start it here would run it again".into());
    }
    let file = &record["Submission"];
    let text = |field: &str| file[field].as_str().unwrap_or_default().to_owned();
    let submission = Box::new(JobSubmission {
        source: text("Source"),
        format: text("Format"),
        variable_flags: serde_json::from_value(file["VariableFlags"].clone()).unwrap_or_default(),
        variables: text("Variables"),
        ..JobSubmission::default()
    });
    // The job takes the region of the cluster that it moves to.
    Some(Converted::Job { job: Box::new(Job { region: None, ..job? }), submission })
}

fn members<'a>(object: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
}

/// In a `config`, Nomad gives `80` as `80.0`.
fn floats_to_integers(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for inner in fields.values_mut() {
                floats_to_integers(inner);
            }
        }
        Value::Array(items) => {
            for inner in items.iter_mut() {
                floats_to_integers(inner);
            }
        }
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok()) {
                *number = whole.into();
            }
        }
        _ => {}
    }
}

/// Takes out of a group or task what Nomad put there unasked. Left in, it would differ from the job's own file.
fn drop_implied(block: &mut Value) {
    let fits = |pattern: &str, part: &Value| {
        let text = part.as_str().unwrap_or_default();
        pattern.strip_suffix('*').map_or(text == pattern, |start| text.starts_with(start))
    };
    let is_implied = |rule: &Value| {
        let parts = ["LTarget", "Operand", "RTarget"].map(|part| &rule[part]);
        IMPLIED.iter().any(|patterns| patterns.iter().zip(parts).all(|(pattern, part)| fits(pattern, part)))
    };
    if let Some(Value::Array(rules)) = block.get_mut("Constraints") {
        rules.retain(|rule| !is_implied(rule));
    }
    for artifact in members(block, "Artifacts") {
        unset(artifact, "RelativeDest", json!("local/"));
    }
    for scaling in members(block, "ScalingPolicies") {
        unset(scaling, "Max", json!(-1));
    }
    if let Some(identity) = block.get_mut("Identity") {
        unset(identity, "Name", json!("default"));
        unset(identity, "Audience", json!([DEFAULT_AUDIENCE]));
    }
    unset(block, "Identity", json!({ "Env": false, "File": false, "TTL": 0 }));
}

fn unset(block: &mut Value, field: &str, implied: Value) {
    if let Some(value) = block.get_mut(field).filter(|value| pruned(value) == implied) {
        *value = Value::Null;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(kind: Kind, record: Value) -> Result<Converted, Vec<String>> {
        let key = Key { kind, namespace: Some("default".into()), name: "a".into() };
        let mut notes = Vec::new();
        convert(&key, &record, &mut notes).ok_or(notes)
    }

    #[test]
    fn what_nomad_leaves_null_and_drover_leaves_empty_is_the_same() {
        let nomads = json!({"Name": "a", "Meta": null, "Capabilities": null, "Quota": "", "Hash": "x"});
        let drovers = json!({"Name": "a", "Meta": {}, "Description": "", "Capabilities": {"EnabledTaskDrivers": []}});
        assert_eq!(comparable(Kind::Namespace, &nomads), comparable(Kind::Namespace, &drovers));
        assert_eq!(comparable(Kind::Variable, &json!({"Items": {"a": ""}})), json!({"Items": {"a": ""}}));
    }

    #[test]
    fn a_policy_needs_the_namespace_that_it_is_attached_to() {
        let key = |kind, name: &str| Key { kind, namespace: None, name: name.into() };
        let policy = json!({"JobACL": {"Namespace": "shop"}});
        let is_needed = |namespace| needs(&key(Kind::Policy, "a"), &policy, &key(Kind::Namespace, namespace));
        assert_eq!(["shop", "bank"].map(is_needed), [true, false]);
    }

    #[test]
    fn a_restriction_is_never_dropped_from_a_copy() {
        let refusals = converted(Kind::Namespace, json!({"Name": "a", "Quota": "small"}));
        assert_eq!(refusals.err().unwrap(), ["it has a quota, which drover does not support"]);
        for config in [json!({"Denied": ["gpu"]}), json!({"Allowed": []})] {
            let namespace = json!({"Name": "a", "NodePoolConfiguration": config});
            assert_eq!(comparable(Kind::Namespace, &namespace), namespace);
        }
        assert!(converted(Kind::Variable, json!({"Items": {"a": "b"}, "Lock": {"TTL": "15s"}})).is_err());
    }

    #[test]
    fn a_task_comes_as_its_author_wrote_it() {
        let job = |task: Value| json!({"ID": "a", "TaskGroups": [{"Name": "g", "Tasks": [task]}]});
        let written = job(json!({
            "Name": "t", "Driver": "raw_exec", "Config": {"command": "serve", "args": [8080, 1.5]},
            "Artifacts": [{"GetterSource": "https://example.com/a"}],
            "Identity": {"Env": true},
            "ScalingPolicies": [{"Type": "vertical_cpu"}],
        }));
        let given = job(json!({
            "Name": "t", "Driver": "raw_exec", "Config": {"command": "serve", "args": [8080.0, 1.5]},
            "Artifacts": [{"GetterSource": "https://example.com/a", "RelativeDest": "local/"}],
            "Identity": {"Env": true, "Name": "default", "Audience": ["nomadproject.io"]},
            "ScalingPolicies": [{"Type": "vertical_cpu", "Max": -1}],
        }));
        let Ok(Converted::Job { job, .. }) = converted(Kind::Job, json!({ "Job": given })) else {
            panic!("it is refused")
        };
        assert_eq!(*job, Job { region: None, ..drover_jobspec::from_json(&written).unwrap() });
    }

    #[test]
    fn constraints_that_nomad_added_go_and_the_authors_stay() {
        let rule = |left, operand, right| json!({"LTarget": left, "Operand": operand, "RTarget": right});
        let rules = [
            rule("${attr.consul.version}", "semver", ">= 1.8.0"),
            rule("${attr.plugins.cni.version.bridge}", "semver", ">= 0.4.0"),
            rule("${attr.consul.version}", "semver", ">= 1.15.0"),
        ];
        let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}});
        let job = json!({"Job": {"ID": "a", "TaskGroups": [{"Name": "g", "Constraints": rules, "Tasks": [task]}]}});
        let Ok(Converted::Job { job, .. }) = converted(Kind::Job, job) else { panic!("it is refused") };
        assert_eq!(json!(job.groups[0].constraints), json!([rules[2]]));
    }
}
