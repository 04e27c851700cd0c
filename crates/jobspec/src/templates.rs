//! Validates a job's `template` blocks, their text included.

use std::collections::BTreeMap;

use drover_model::Job;
use drover_model::job::{ChangeMode, FieldPath, Group, Problem, Task, Template, check_printed_name};

const TEMPLATES_MAX: usize = 500;
/// How many names of one template are checked at submission. The node checks all that it prints.
const PRINTED_NAMES_MAX: usize = 100;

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
            check_task(job, group, task, &path, &mut problems);
        }
    }
    problems
}

fn check_task(job: &Job, group: &Group, task: &Task, path: &FieldPath, problems: &mut Vec<TemplateProblem>) {
    for (nth, (path, template)) in path.each("Templates", &task.templates).enumerate() {
        let of_task = [(nth == TEMPLATES_MAX, "DestPath", "the task has more templates than the limit of 500")];
        let errors = of_task.into_iter().chain(errors(template)).filter(|(applies, ..)| *applies);
        problems.extend(errors.map(|(_, field, message)| TemplateProblem {
            problem: Problem::error(path.field(field), message),
            line: None,
        }));

        let text = template.data.as_deref().unwrap_or_default();
        let path = path.field("EmbeddedTmpl");
        let on_line =
            |line: u32, problem| TemplateProblem { problem, line: Some((line as usize, text.lines().count())) };
        match drover_template::Template::parse(text, &template.left_delimiter, &template.right_delimiter) {
            Ok(parsed) => {
                let printed: BTreeMap<_, _> = parsed.printed_variables().collect();
                for (name, line) in printed.into_iter().take(PRINTED_NAMES_MAX) {
                    let found = check_printed_name(job, group, task, name, &path);
                    problems.extend(found.into_iter().map(|problem| on_line(line, problem)));
                }
            }
            Err(error) => {
                problems.push(on_line(error.line, Problem::error(path, format_args!("in the template, at {error}"))));
            }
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
