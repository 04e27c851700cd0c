//! Walks `job_fields.txt`, which decides of every job field, for each driver and network mode, whether it works or
//! submission says why not.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::Job;
use drover_model::job::schema::{Schema, Spec};
use drover_model::job::{DockerConfig, ExecConfig, JavaConfig, Problem, RawExecConfig, job_driver_names};
use serde_json::{Value, json};

const TABLE: &str = include_str!("job_fields.txt");
const MODES: [&str; 4] = ["host", "bridge", "none", "cni/net"];

struct Row {
    block: &'static Block,
    field: &'static str,
    /// The first sets the field itself.
    assignments: Vec<&'static str>,
    verdicts: &'static str,
}

struct Block {
    name: &'static str,
    drivers: Vec<&'static str>,
    /// The first makes the block itself.
    assignments: Vec<&'static str>,
}

fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    let mut block = None;
    for line in TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some((head, assignments)) = line.strip_prefix('[').and_then(|line| line.split_once("] ")) {
            let mut words = head.split(' ');
            let name = words.next().unwrap();
            let assignments = assignments.split(" ; ").collect();
            block = Some(&*Box::leak(Box::new(Block { name, drivers: words.collect(), assignments })));
        } else {
            let (assignments, verdicts) = line.split_once(" -> ").unwrap_or_else(|| panic!("no verdict in: {line}"));
            let field = assignments.split(' ').next().unwrap();
            rows.push(Row { block: block.unwrap(), field, assignments: assignments.split(" ; ").collect(), verdicts });
        }
    }
    rows
}

/// Applies `PATH = JSON`, and makes the objects and lists on the way. A path without a known start is below `here`.
fn assign(job: &mut Value, here: &str, assignment: &str) {
    let (path, value) = assignment.split_once(" = ").unwrap();
    let path = if ["job", "group", "task"].contains(&path.split('/').next().unwrap()) {
        path.into()
    } else {
        format!("{here}/{path}")
    };
    let path = path.replacen("task", "group/Tasks/0", 1).replacen(
        "group",
        "job/TaskGroups/0",
        path.starts_with(['t', 'g']).into(),
    );
    let mut place = job;
    for step in path.split('/').skip(1) {
        place = match step.parse::<usize>() {
            Ok(index) => {
                let mut items = place.as_array().cloned().unwrap_or_default();
                items.resize(items.len().max(index + 1), Value::Null);
                *place = items.into();
                &mut place[index]
            }
            Err(_) => &mut place[step],
        };
    }
    match (place, serde_json::from_str(value).unwrap_or_else(|error| panic!("{assignment}: {error}"))) {
        (Value::Object(known), Value::Object(more)) => known.extend(more),
        (place, value) => *place = value,
    }
}

impl Row {
    /// The job with the row's field, and the same without it.
    fn jobs(&self, driver: &str, mode: &str) -> [Result<Job, Vec<Problem>>; 2] {
        let config = match driver {
            "docker" => json!({"image": "app:1"}),
            "java" => json!({"class": "App"}),
            _ => json!({"command": "app"}),
        };
        let task = json!({"Name": "t", "Driver": driver, "Config": config});
        let group = json!({"Name": "g", "Networks": [{"Mode": mode}], "Tasks": [task]});
        let mut without = json!({"ID": "j", "TaskGroups": [group]});
        let here = self.block.assignments[0].split(' ').next().unwrap();
        for assignment in self.block.assignments.iter().chain(&self.assignments[1..]) {
            assign(&mut without, here, assignment);
        }
        let mut with = without.clone();
        assign(&mut with, here, self.assignments[0]);
        [with, without].map(|job| Job::from_json(&job))
    }

    /// The last verdict whose drivers and modes, if it names any, include these.
    fn expected(&self, driver: &str, mode: &str) -> &'static str {
        let applies = |verdict: &&str| {
            let (modes, drivers): (Vec<_>, Vec<_>) = verdict.split(' ').skip(1).partition(|word| MODES.contains(word));
            (modes.is_empty() || modes.contains(&mode)) && (drivers.is_empty() || drivers.contains(&driver))
        };
        self.verdicts.split(", ").filter(applies).last().unwrap().split(' ').next().unwrap()
    }

    /// What submission does with the field, and what it says.
    fn actual(&self, driver: &str, mode: &str) -> (&'static str, Vec<Problem>) {
        let [with, without] = self.jobs(driver, mode);
        let problems = with.as_ref().map_or_else(Clone::clone, drover_jobspec::admit);
        let verdict = match &problems[..] {
            [] if with == without => "dropped",
            [] => "works",
            _ if problems.iter().any(Problem::is_error) => "refused",
            _ => "warned",
        };
        (verdict, problems)
    }
}

#[test]
fn submission_treats_each_field_as_the_table_says() {
    let mut wrong = Vec::new();
    for row in rows() {
        let drivers =
            job_driver_names().filter(|name| row.block.drivers.is_empty() || row.block.drivers.contains(name));
        let mut mismatches =
            drivers.flat_map(|driver| MODES.map(|mode| (driver, mode))).filter_map(|(driver, mode)| {
                let (verdict, problems) = row.actual(driver, mode);
                let said: Vec<_> = problems.iter().map(ToString::to_string).collect();
                (verdict != row.expected(driver, mode)).then(|| format!("{driver}, {mode}: {verdict} {said:?}"))
            });
        wrong.extend(mismatches.next().map(|first| format!("{}.{} with {first}", row.block.name, row.assignments[0])));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_table_has_every_field() {
    let rows = rows();
    let mut is_accepted = BTreeMap::<_, bool>::new();
    for row in &rows {
        *is_accepted.entry((row.block.name, row.field)).or_default() |= row.verdicts != "refused";
    }
    let roots = [Job::SHAPE, RawExecConfig::SHAPE, ExecConfig::SHAPE, JavaConfig::SHAPE, DockerConfig::SHAPE];
    let mut pending: Vec<&Schema> = roots.iter().filter_map(|shape| shape.schema()).collect();
    let mut fields = BTreeSet::new();
    while let Some(schema) = pending.pop() {
        for field in schema.fields.iter().filter(|field| fields.insert((schema.name, field.json))) {
            // A block that is always refused needs no rows for its own fields.
            pending
                .extend(field.shape.schema().filter(|_| is_accepted.get(&(schema.name, field.json)) != Some(&false)));
        }
    }
    let listed: BTreeSet<_> = is_accepted.into_keys().collect();
    let differences: Vec<_> = fields.symmetric_difference(&listed).collect();
    assert!(differences.is_empty(), "job_fields.txt lacks these fields, or has them in vain: {differences:?}");
}
