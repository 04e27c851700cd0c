//! The differences between two versions of a job, laid out.

use anyhow::Result;
use drover_command::word;
use drover_model::job::{Annotation, DiffKind, FieldDiff, JobDiff, ObjectDiff};
use drover_terminal::{BAD, GOOD, Output, PLAIN, WARN};

/// Without `verbose`, a job, group or task that is wholly new or gone shows only its name.
pub(super) fn print(out: Output, diff: &JobDiff, verbose: bool) -> Result<()> {
    for Line { kind, depth, text } in lay_out(diff, verbose) {
        let (style, sign) = match kind {
            DiffKind::None => (PLAIN, ' '),
            DiffKind::Added => (GOOD, '+'),
            DiffKind::Deleted => (BAD, '-'),
            DiffKind::Edited => (WARN, '~'),
        };
        out.styled(style, format_args!("{sign} {}{text}", "  ".repeat(depth)))?;
    }
    Ok(())
}

/// The changes for which the allocations of `group` must be replaced, as in `task web: Config args[0]`.
pub(super) fn destructive_changes(diff: &JobDiff, group: &str) -> Vec<String> {
    let mut found = Vec::new();
    find_destructive(&diff.fields, &diff.objects, "", &mut found);
    for group in diff.groups.iter().filter(|candidate| candidate.own.name == group) {
        find_destructive(&group.own.fields, &group.own.objects, "", &mut found);
        for ObjectDiff { kind, name, fields, objects } in group.tasks.iter().map(|task| &task.own) {
            match kind {
                DiffKind::Added | DiffKind::Deleted => found.push(format!("task {name}")),
                DiffKind::Edited | DiffKind::None => {
                    find_destructive(fields, objects, &format!("task {name}: "), &mut found)
                }
            }
        }
    }
    found.dedup();
    found
}

fn find_destructive(fields: &[FieldDiff], objects: &[ObjectDiff], prefix: &str, found: &mut Vec<String>) {
    let destructive = fields.iter().filter(|field| field.annotations.contains(&Annotation::Replace));
    found.extend(destructive.map(|field| format!("{prefix}{}", field.name)));
    for object in objects {
        find_destructive(&object.fields, &object.objects, &format!("{prefix}{} ", object.name), found);
    }
}

struct Line {
    kind: DiffKind,
    depth: usize,
    text: String,
}

fn lay_out(job: &JobDiff, verbose: bool) -> Vec<Line> {
    let mut layout = Layout { verbose, lines: Vec::new() };
    layout.section(job.kind, 0, format!("job {:?}", job.id), &job.fields, &job.objects);
    for group in &job.groups {
        let ObjectDiff { kind, name, fields, objects } = &group.own;
        layout.section(*kind, 1, format!("group {name:?}"), fields, objects);
        for task in &group.tasks {
            let ObjectDiff { kind, name, fields, objects } = &task.own;
            layout.section(*kind, 2, format!("task {name:?}{}", notes(&task.annotations)), fields, objects);
        }
    }
    layout.lines
}

struct Layout {
    verbose: bool,
    lines: Vec<Line>,
}

impl Layout {
    /// A job, a group or a task, without the groups or tasks in it.
    fn section(&mut self, kind: DiffKind, depth: usize, title: String, fields: &[FieldDiff], objects: &[ObjectDiff]) {
        self.lines.push(Line { kind, depth, text: title });
        if self.verbose || kind == DiffKind::Edited {
            for field in fields {
                if self.shows(field.kind) {
                    self.field(field, depth + 1);
                }
            }
            self.objects(objects, depth + 1);
        }
    }

    fn objects(&mut self, objects: &[ObjectDiff], depth: usize) {
        for object in objects {
            if !self.shows(object.kind) {
                continue;
            }
            self.lines.push(Line { kind: object.kind, depth, text: object.name.clone() });
            // A block's unchanged fields are shown too, to say which block it is.
            for field in &object.fields {
                self.field(field, depth + 1);
            }
            self.objects(&object.objects, depth + 1);
        }
    }

    fn field(&mut self, field: &FieldDiff, depth: usize) {
        let FieldDiff { kind, name, old, new, annotations } = field;
        let kind = *kind;
        let notes = notes(annotations);
        if kind == DiffKind::Edited && old.contains('\n') && new.contains('\n') && !old.lines().eq(new.lines()) {
            self.lines.push(Line { kind, depth, text: format!("{name}:{notes}") });
            let changed =
                changed_lines(old, new).map(|(kind, line)| Line { kind, depth: depth + 1, text: line.to_owned() });
            return self.lines.extend(changed);
        }
        let value = match kind {
            DiffKind::Edited => format!("{old:?} => {new:?}"),
            DiffKind::Deleted => format!("{old:?}"),
            DiffKind::Added | DiffKind::None => format!("{new:?}"),
        };
        self.lines.push(Line { kind, depth, text: format!("{name}: {value}{notes}") });
    }

    fn shows(&self, kind: DiffKind) -> bool {
        self.verbose || kind != DiffKind::None
    }
}

fn notes(annotations: &[Annotation]) -> String {
    let words: Vec<_> = annotations.iter().map(|annotation| word(*annotation)).collect();
    if words.is_empty() { String::new() } else { format!("  ({})", words.join(", ")) }
}

/// The lines between what two texts share at their start and at their end.
fn changed_lines<'a>(old: &'a str, new: &'a str) -> impl Iterator<Item = (DiffKind, &'a str)> {
    let start = old.lines().zip(new.lines()).take_while(|(a, b)| a == b).count();
    let [mut old, mut new] = [old, new].map(|text| text.lines().skip(start).collect::<Vec<_>>());
    while old.last().is_some() && old.last() == new.last() {
        old.pop();
        new.pop();
    }
    old.into_iter().map(|line| (DiffKind::Deleted, line)).chain(new.into_iter().map(|line| (DiffKind::Added, line)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changed_is_shown_and_a_long_text_by_its_lines() {
        let field = |kind, name: &str, old: &str, new: &str, annotations: &[Annotation]| FieldDiff {
            kind,
            name: name.into(),
            old: old.into(),
            new: new.into(),
            annotations: annotations.into(),
        };
        let group = |kind, name: &str, fields| drover_model::job::GroupDiff {
            own: ObjectDiff { kind, name: name.into(), fields, objects: Vec::new() },
            tasks: Vec::new(),
            updates: Default::default(),
        };
        let edits = vec![
            field(DiffKind::None, "Same", "1", "1", &[]),
            field(DiffKind::Edited, "Count", "1", "2", &[Annotation::Create]),
            field(DiffKind::Edited, "Text", "a\nb\nc\n", "a\nB\nc\n", &[]),
        ];
        let groups = vec![
            group(DiffKind::Added, "new", vec![field(DiffKind::Added, "Count", "", "1", &[])]),
            group(DiffKind::Edited, "api", edits),
        ];
        let diff =
            JobDiff { kind: DiffKind::Edited, id: "web".into(), fields: Vec::new(), objects: Vec::new(), groups };
        let texts: Vec<_> = lay_out(&diff, false).into_iter().map(|line| line.text).collect();
        let count = "Count: \"1\" => \"2\"  (forces create)";
        assert_eq!(texts, ["job \"web\"", "group \"new\"", "group \"api\"", count, "Text:", "b", "B"]);
    }
}
