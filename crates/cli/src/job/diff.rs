//! The differences between two versions of a job, laid out.

use anyhow::Result;

use crate::output::{BAD, GOOD, Output, PLAIN, WARY};
use crate::records::records;

records! {
    /// The API gives a job, a group, a task, a block and a field each some of these.
    struct Diff {
        #[serde(rename = "Type")]
        kind: Kind,
        #[serde(alias = "ID")]
        name: String,
        old: String,
        new: String,
        annotations: Vec<String>,
        fields: Vec<Diff>,
        objects: Vec<Diff>,
        task_groups: Vec<Diff>,
        tasks: Vec<Diff>,
    }
}

#[derive(Clone, Copy, Default, PartialEq, serde::Deserialize)]
pub(crate) enum Kind {
    #[default]
    None,
    Added,
    Deleted,
    Edited,
}

impl Diff {
    /// Without `verbose`, a job, group or task that is wholly new or gone shows only its name.
    pub(crate) fn print(&self, out: Output, verbose: bool) -> Result<()> {
        let mut lines = Vec::new();
        self.lay_out(Some("job"), 0, verbose, &mut lines);
        lines.into_iter().try_for_each(|(kind, depth, text)| {
            let (style, sign) = match kind {
                Kind::None => (PLAIN, ' '),
                Kind::Added => (GOOD, '+'),
                Kind::Deleted => (BAD, '-'),
                Kind::Edited => (WARY, '~'),
            };
            out.styled(style, format_args!("{sign} {}{text}", "  ".repeat(depth)))
        })
    }

    /// The changes in a job's diff for which the copies of `group` must be replaced, as in `task web: Config args[0]`.
    pub(crate) fn forcing(&self, group: &str) -> Vec<String> {
        let mut found = Vec::new();
        self.find_forcing("", &mut found);
        for group in self.task_groups.iter().filter(|it| it.name == group) {
            group.find_forcing("", &mut found);
            for task in &group.tasks {
                match task.kind {
                    Kind::Added | Kind::Deleted => found.push(format!("task {}", task.name)),
                    Kind::Edited | Kind::None => task.find_forcing(&format!("task {}: ", task.name), &mut found),
                }
            }
        }
        found.dedup();
        found
    }

    fn find_forcing(&self, prefix: &str, found: &mut Vec<String>) {
        let forces = |field: &&Diff| field.annotations.iter().any(|it| it == "forces create/destroy update");
        found.extend(self.fields.iter().filter(forces).map(|field| format!("{prefix}{}", field.name)));
        self.objects.iter().for_each(|object| object.find_forcing(&format!("{prefix}{} ", object.name), found));
    }

    fn lay_out(&self, keyword: Option<&str>, depth: usize, verbose: bool, lines: &mut Vec<(Kind, usize, String)>) {
        let title = keyword.map_or(self.name.clone(), |keyword| format!("{keyword} {:?}", self.name));
        lines.push((self.kind, depth, title + &self.notes()));
        if verbose || keyword.is_none() || self.kind == Kind::Edited {
            let shown = |each: &&Diff| verbose || each.kind != Kind::None;
            // A block's unchanged fields are there to say which block it is.
            let fields = self.fields.iter().filter(|field| keyword.is_none() || shown(field));
            fields.for_each(|field| field.lay_out_field(depth + 1, lines));
            self.objects.iter().filter(shown).for_each(|object| object.lay_out(None, depth + 1, verbose, lines));
        }
        self.task_groups.iter().for_each(|group| group.lay_out(Some("group"), depth + 1, verbose, lines));
        self.tasks.iter().for_each(|task| task.lay_out(Some("task"), depth + 1, verbose, lines));
    }

    fn lay_out_field(&self, depth: usize, lines: &mut Vec<(Kind, usize, String)>) {
        let Self { kind, name, old, new, .. } = self;
        if *kind == Kind::Edited && old.contains('\n') && new.contains('\n') && !old.lines().eq(new.lines()) {
            lines.push((*kind, depth, format!("{name}:{}", self.notes())));
            return lines.extend(changed_lines(old, new).map(|(kind, line)| (kind, depth + 1, line.to_owned())));
        }
        let value = match kind {
            Kind::Edited => format!("{old:?} => {new:?}"),
            Kind::Deleted => format!("{old:?}"),
            Kind::Added | Kind::None => format!("{new:?}"),
        };
        lines.push((*kind, depth, format!("{name}: {value}{}", self.notes())));
    }

    fn notes(&self) -> String {
        if self.annotations.is_empty() { String::new() } else { format!("  ({})", self.annotations.join(", ")) }
    }
}

/// The lines between what two texts share at their start and at their end.
fn changed_lines<'a>(old: &'a str, new: &'a str) -> impl Iterator<Item = (Kind, &'a str)> {
    let start = old.lines().zip(new.lines()).take_while(|(a, b)| a == b).count();
    let [mut old, mut new] = [old, new].map(|text| text.lines().skip(start).collect::<Vec<_>>());
    while old.last().is_some() && old.last() == new.last() {
        old.pop();
        new.pop();
    }
    old.into_iter().map(|line| (Kind::Deleted, line)).chain(new.into_iter().map(|line| (Kind::Added, line)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_changed_is_shown_and_a_long_text_by_its_lines() {
        let diff = json!({"Type": "Edited", "ID": "web", "TaskGroups": [
            {"Type": "Added", "Name": "new", "Fields": [{"Type": "Added", "Name": "Count", "New": "1"}]},
            {"Type": "Edited", "Name": "api", "Fields": [
                {"Type": "None", "Name": "Same", "Old": "1", "New": "1"},
                {"Type": "Edited", "Name": "Count", "Old": "1", "New": "2", "Annotations": ["forces create"]},
                {"Type": "Edited", "Name": "Text", "Old": "a\nb\nc\n", "New": "a\nB\nc\n"},
            ]},
        ]});
        let mut lines = Vec::new();
        serde_json::from_value::<Diff>(diff).unwrap().lay_out(Some("job"), 0, false, &mut lines);
        let texts: Vec<_> = lines.iter().map(|(_, _, text)| text.as_str()).collect();
        let count = "Count: \"1\" => \"2\"  (forces create)";
        assert_eq!(texts, ["job \"web\"", "group \"new\"", "group \"api\"", count, "Text:", "b", "B"]);
    }
}
