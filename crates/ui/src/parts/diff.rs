//! What an edit changes in a job.

use drover_model::job::{Annotation, DiffKind, FieldDiff, JobDiff, ObjectDiff};
use maud::{Markup, html};

use super::counted;

const LINES_MAX: usize = 200;
const VALUE_BYTES_MAX: usize = 2000;

enum Line<'a> {
    /// The block that the next fields are in, as in `group web › task api › Config`.
    Block(String, DiffKind),
    Field(&'a FieldDiff),
}

pub(crate) fn diff(job: &JobDiff) -> Markup {
    let mut lines = Vec::new();
    gather("job".into(), DiffKind::Edited, &job.fields, &[], &mut lines);
    for object in &job.objects {
        block(object.name.clone(), object, &mut lines);
    }
    for group in &job.groups {
        let path = format!("group {}", group.own.name);
        block(path.clone(), &group.own, &mut lines);
        for task in group.tasks.iter().filter(|_| is_detailed(group.own.kind)) {
            block(format!("{path} › task {}", task.own.name), &task.own, &mut lines);
        }
    }
    html! {
        @if lines.is_empty() { p.note { "Nothing in the job differs." } } @else {
            ol.diff {
                @for line in lines.iter().take(LINES_MAX) { li { (show(line)) } }
                @if lines.len() > LINES_MAX {
                    li.soft { "and " (counted(lines.len() - LINES_MAX, "more line", "more lines")) }
                }
            }
        }
    }
}

/// Whether to list a block's contents. Those of a deleted block are left out.
fn is_detailed(kind: DiffKind) -> bool {
    kind != DiffKind::Deleted
}

fn block<'a>(path: String, object: &'a ObjectDiff, lines: &mut Vec<Line<'a>>) {
    if is_detailed(object.kind) {
        gather(path, object.kind, &object.fields, &object.objects, lines)
    } else {
        lines.push(Line::Block(path, object.kind))
    }
}

fn gather<'a>(
    path: String,
    kind: DiffKind,
    fields: &'a [FieldDiff],
    inner: &'a [ObjectDiff],
    lines: &mut Vec<Line<'a>>,
) {
    let changed: Vec<_> = fields.iter().filter(|field| field.kind != DiffKind::None).map(Line::Field).collect();
    if kind == DiffKind::Added || !changed.is_empty() {
        lines.push(Line::Block(path.clone(), kind));
        lines.extend(changed);
    }
    for object in inner.iter() {
        block(format!("{path} › {}", object.name), object, lines);
    }
}

fn show(line: &Line) -> Markup {
    let cut = |text: &str| match text.len() {
        ..=VALUE_BYTES_MAX => text.to_owned(),
        _ => format!("{}…", &text[..text.floor_char_boundary(VALUE_BYTES_MAX)]),
    };
    html! {
        @match line {
            Line::Block(path, DiffKind::Added) => { b { (path) } " " ins { "added" } },
            Line::Block(path, DiffKind::Deleted) => { b { (path) } " " del { "removed" } },
            Line::Block(path, _) => b { (path) },
            Line::Field(field) => {
                "  " (field.name) " "
                @if field.kind != DiffKind::Added { del { (cut(&field.old)) } }
                @if field.kind == DiffKind::Edited { " → " }
                @if field.kind != DiffKind::Deleted { ins { (cut(&field.new)) } }
                @if field.annotations.contains(&Annotation::Replace) { " " small { "replaces copies" } }
            },
        }
    }
}
