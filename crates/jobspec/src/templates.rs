//! Validates a job's `template` blocks, their text included.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use drover_model::Job;
use drover_model::job::{ChangeMode, FieldPath, Problem, Task, Template};

const TEMPLATES_MAX: usize = 500;

/// A problem, and where it is in the template's text.
pub(crate) struct TemplateProblem {
    pub problem: Problem,
    /// The line at fault, and how many lines the text has.
    pub line: Option<(usize, usize)>,
}

pub(crate) fn check(job: &Job) -> Vec<TemplateProblem> {
    let mut problems = Vec::new();
    for (path, group) in FieldPath::root().each("TaskGroups", &job.groups) {
        for (path, task) in path.each("Tasks", &group.tasks) {
            check_task(task, &path, &mut problems);
        }
    }
    problems
}

fn check_task(task: &Task, path: &FieldPath, problems: &mut Vec<TemplateProblem>) {
    let mut destinations = BTreeSet::new();
    for (nth, (path, template)) in path.each("Templates", &task.templates).enumerate() {
        let destination = normalize_destination(&template.destination);
        let of_task = [
            (nth == TEMPLATES_MAX, "DestPath", "the task has more templates than the limit of 500"),
            (destination.is_none(), "DestPath", "`destination` must name a file in the task's folder or `../alloc`"),
            (
                destination.is_some_and(|steps| !destinations.insert(steps)),
                "DestPath",
                "another template has this `destination`",
            ),
        ];
        let errors = of_task.into_iter().chain(errors(template)).filter(|(applies, ..)| *applies);
        problems.extend(errors.map(|(_, field, message)| TemplateProblem {
            problem: Problem::error(path.field(field), message),
            line: None,
        }));

        let text = template.data.as_deref().unwrap_or_default();
        if let Err(error) = drover_template::Template::parse(text, &template.left_delimiter, &template.right_delimiter)
        {
            let problem = Problem::error(path.field("EmbeddedTmpl"), format_args!("in the template, at {error}"));
            problems.push(TemplateProblem { problem, line: Some((error.line as usize, text.lines().count())) });
        }
    }
}

/// Each rule about one template: whether it is broken, the field at fault, and the message.
fn errors(template: &Template) -> [(bool, &'static str, &'static str); 7] {
    let [has_source, has_data] =
        [&template.source, &template.data].map(|text| text.as_ref().is_some_and(|text| !text.is_empty()));
    let mode = |mode| template.change_mode == mode;
    let has_script = template.change_script.as_ref().is_some_and(|script| !script.command.is_empty());
    let wait = template.wait.as_ref().and_then(|wait| wait.min.zip(wait.max));
    [
        (!has_source && !has_data, "EmbeddedTmpl", "a template needs `data` or a `source`"),
        (has_source && has_data, "SourcePath", "give `data` or a `source`, not both"),
        (
            mode(ChangeMode::Signal) && template.change_signal.is_none(),
            "ChangeMode",
            "this mode needs a `change_signal`",
        ),
        (
            mode(ChangeMode::Signal) && template.env,
            "ChangeMode",
            "a signal cannot change a task's `env`: use `restart`",
        ),
        (mode(ChangeMode::Script) && !has_script, "ChangeMode", "this mode needs a `change_script` with a `command`"),
        (template.mode().is_none(), "Perms", "`perms` must be octal, from \"0000\" to \"0777\""),
        (wait.is_some_and(|(min, max)| !max.0.is_zero() && min.0 > max.0), "Wait", "`min` must not be more than `max`"),
    ]
}

/// The steps from the allocation's directory to a destination, so that two spellings of one file compare equal.
/// `None` if the destination is outside the task's directory and `alloc`.
fn normalize_destination(destination: &str) -> Option<Vec<String>> {
    const DIRS: [(&str, &str); 3] =
        [("${NOMAD_TASK_DIR}", "local"), ("${NOMAD_SECRETS_DIR}", "secrets"), ("${NOMAD_ALLOC_DIR}", "../alloc")];

    let expanded = DIRS.iter().fold(destination.to_owned(), |text, (name, dir)| text.replace(name, dir));
    let mut steps = vec![String::new()];
    for step in Path::new(&expanded).components() {
        match step {
            Component::Normal(name) => steps.push(name.to_string_lossy().into()),
            Component::ParentDir => {
                steps.pop()?;
            }
            _ => {}
        }
    }
    (steps.len() > 1 && ["", "alloc"].contains(&&*steps[0])).then_some(steps)
}
