//! Datacenters, constraints, affinities and spreads.

use super::names::clashes;
use crate::job::problem::Problems;
use crate::job::{Affinity, Constraint, FieldPath, Job, Operand, Pattern, Rule, RuleError, Selector, Spread};

/// The most memory that a job's regular expressions may take once compiled. This also bounds the time to compile them.
pub(super) const MAX_PATTERN_BYTES: usize = 128 << 20;

/// Whether the job's regular expressions fit [`MAX_PATTERN_BYTES`]. Compiling stops as soon as they do not.
pub(super) fn patterns_fit(job: &Job) -> bool {
    let tasks = job.groups.iter().flat_map(|group| &group.tasks).map(|task| (&task.constraints, &task.affinities));
    let groups = job.groups.iter().map(|group| (&group.constraints, &group.affinities));
    let blocks = tasks.chain(groups).chain([(&job.constraints, &job.affinities)]);
    let mut rules = blocks.flat_map(|(constraints, affinities)| {
        constraints
            .iter()
            .map(Constraint::rule)
            .chain(affinities.iter().map(|affinity| affinity.selector().map(Rule::Select)))
    });
    let bytes = |rule| match rule {
        Ok(Rule::Select(Selector::Regexp(_, pattern))) => pattern.bytes,
        Err(RuleError::BadPattern(_)) => Pattern::MAX_BYTES,
        _ => 0,
    };
    rules.try_fold(MAX_PATTERN_BYTES, |left, rule| left.checked_sub(bytes(rule))).is_some()
}

pub(super) fn check(job: &Job, problems: &mut Problems) {
    let root = FieldPath::root();
    for (path, datacenter) in root.each("Datacenters", &job.datacenters) {
        check_plain("a datacenter", datacenter, path, problems);
    }
    check_block(job, &root, &job.constraints, &job.affinities, &job.spreads, problems);
    for (path, group) in root.each("TaskGroups", &job.groups) {
        check_block(job, &path, &group.constraints, &group.affinities, &group.spreads, problems);
        for (path, task) in path.each("Tasks", &group.tasks) {
            check_block(job, &path, &task.constraints, &task.affinities, &[], problems);
            for (path, constraint) in path.each("Constraints", &task.constraints) {
                if let Ok(Rule::DistinctHosts | Rule::DistinctProperty { .. }) = constraint.rule() {
                    let message = format_args!("`{}` does not apply to a single task", constraint.operator);
                    problems.error(path, message).help("move it to the group or the job");
                }
            }
        }
    }
}

fn check_block(
    job: &Job,
    path: &FieldPath,
    constraints: &[Constraint],
    affinities: &[Affinity],
    spreads: &[Spread],
    problems: &mut Problems,
) {
    for (path, constraint) in path.each("Constraints", constraints) {
        check_rule(constraint.rule(), &constraint.attribute, path, problems);
    }
    for (path, affinity) in path.each("Affinities", affinities) {
        let is_in_range = affinity.weight != 0 && (-100..=100).contains(&affinity.weight);
        problems.require(is_in_range, path.field("Weight"), "`weight` must be from -100 to 100, and not 0");
        check_rule(affinity.selector().map(Rule::Select), &affinity.attribute, path, problems);
    }
    for (path, spread) in path.each("Spreads", spreads) {
        check_spread(spread, &path, problems);
    }
    for (list, name, count) in [("Affinities", "affinity", affinities.len()), ("Spreads", "spread", spreads.len())] {
        let message = format_args!("a {} job runs on every node that matches, so it takes no `{name}`", job.kind);
        problems.require(count == 0 || !job.kind.is_system(), path.item(list, 0), message);
    }
}

fn check_rule(rule: Result<Rule, RuleError>, attribute: &str, path: FieldPath, problems: &mut Problems) {
    match rule {
        Ok(Rule::Select(
            Selector::Compare(Operand::Text(_), _, Operand::Text(_)) | Selector::Regexp(Operand::Text(_), _),
        )) => {
            problems
                .warning(
                    path.field("LTarget"),
                    "this rule reads nothing from the node, so it is the same on all of them",
                )
                .help("a fact about a node is written like \"${meta.rack}\"");
        }
        Ok(_) => {}
        Err(error) => {
            let in_attribute = error.faulty_reference().is_some_and(|text| attribute.contains(text));
            let field = match error {
                RuleError::Missing { .. } | RuleError::Unwanted { .. } | RuleError::NotAPreference(_) => path,
                _ => path.field(if in_attribute { "LTarget" } else { "RTarget" }),
            };
            refuse(&error, field, problems);
        }
    }
}

fn check_spread(spread: &Spread, path: &FieldPath, problems: &mut Problems) {
    if let Err(error) = spread.target() {
        refuse(&error, path.field("Attribute"), problems);
    }
    problems.require((1..=100).contains(&spread.weight), path.field("Weight"), "`weight` must be from 1 to 100");
    let total: u64 = spread.targets.iter().map(|target| u64::from(target.percent)).sum();
    problems.require(total <= 100, path.clone(), format_args!("the targets add up to {total} percent"));
    let targets: Vec<_> = path.each("SpreadTarget", &spread.targets).collect();
    for (path, target) in &targets {
        check_plain("a spread's target", &target.value, path.clone(), problems);
    }
    for (_, (path, target)) in clashes(&targets, |(_, target)| &target.value) {
        problems.error(path.clone(), format_args!("the target {:?} is given twice", target.value));
    }
}

/// Checks a text that is compared with a node's literally, and so cannot hold a `${...}`.
fn check_plain(what: &str, text: &str, path: FieldPath, problems: &mut Problems) {
    if text.trim().is_empty() || text.contains("${") {
        problems.error(path, format_args!("{what} must be a plain name, not {text:?}"));
    }
}

fn refuse(error: &RuleError, path: FieldPath, problems: &mut Problems) {
    let problem = problems.error(path, error);
    if let Some(suggestion) = error.suggestion() {
        problem.help(suggestion);
    }
}
