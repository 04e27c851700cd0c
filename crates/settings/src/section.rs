//! Takes the keys out of one block, and reports those that nothing asked for. Keys match in any letter case.

use std::collections::BTreeSet;

use drover_hcl::{Block, Body, Diagnostic, Name, Node, Span, Value};

use crate::value::{FromNode, Result};

/// What reading the files has found so far.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) diagnostics: Vec<Diagnostic>,
    pub(crate) ignored: BTreeSet<String>,
}

/// One block of one file. Reading a key removes it from `body`, so that what is left at the end is unknown.
pub(crate) struct Section<'a> {
    /// The names of the enclosing blocks, each with a dot after it.
    prefix: String,
    body: Body,
    /// The keys that were asked for, to suggest for an unknown one.
    known: Vec<&'static str>,
    report: &'a mut Report,
}

impl Section<'_> {
    /// Calls `read` on the block, then reports each key that it did not take.
    pub(crate) fn read(prefix: String, body: Body, report: &mut Report, read: impl FnOnce(&mut Section<'_>)) {
        let mut section = Section { prefix, body, known: Vec::new(), report };
        read(&mut section);
        let Section { prefix, body, known, report } = section;
        let left =
            body.attributes.iter().map(|attribute| &attribute.name).chain(body.blocks.iter().map(|block| &block.kind));
        // JSON has no comments, so a key of `//` stands in for one.
        for Name { text, span } in left.filter(|name| name.text != "//") {
            report.diagnostics.push(if known.iter().any(|key| key.eq_ignore_ascii_case(text)) {
                Diagnostic::error(*span, format!("`{prefix}{text}` is not a block"))
                    .help(format!("write `{text} = ...`"))
            } else {
                Diagnostic::error(*span, format!("there is no setting `{prefix}{text}`"))
                    .suggest(text, known.iter().copied())
            });
        }
    }

    pub(crate) fn fail(&mut self, diagnostic: Diagnostic) {
        self.report.diagnostics.push(diagnostic);
    }

    pub(crate) fn has_error_at(&self, span: Span) -> bool {
        self.report.diagnostics.iter().any(|diagnostic| diagnostic.span == Some(span))
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.body.attributes.iter().any(|attribute| attribute.name.is(key))
    }

    /// Takes the value of a key. As in Nomad, an empty string counts as unset.
    pub(crate) fn node(&mut self, key: &'static str) -> Option<Node> {
        self.known.push(key);
        let mut given = self.body.attributes.extract_if(.., |attribute| attribute.name.is(key));
        let node = given.next()?.value;
        let again = |span| Diagnostic::error(span, format!("`{}{key}` is given twice", self.prefix));
        self.report.diagnostics.extend(given.map(|attribute| again(attribute.name.span)));
        let empty = matches!(&node.value, Value::String(text) if text.plain().is_empty());
        (!empty && !node.is_absent()).then_some(node)
    }

    /// Takes a key and converts it. `None` if it is unset, or if it is wrong, which is reported.
    pub(crate) fn get<T>(&mut self, key: &'static str, read: impl FnOnce(&Node) -> Result<T>) -> Option<T> {
        let node = self.node(key)?;
        match read(&node) {
            Ok(value) => Some(value),
            Err(diagnostic) => {
                self.fail(diagnostic);
                None
            }
        }
    }

    pub(crate) fn set_with<T>(&mut self, key: &'static str, target: &mut T, read: impl FnOnce(&Node) -> Result<T>) {
        if let Some(value) = self.get(key, read) {
            *target = value;
        }
    }

    pub(crate) fn set<T: FromNode>(&mut self, key: &'static str, target: &mut T) {
        self.set_with(key, target, T::from_node);
    }

    /// Sets a number or duration for which zero means "leave unchanged".
    pub(crate) fn set_nonzero<T: FromNode + Default + PartialEq, U: From<T>>(
        &mut self,
        key: &'static str,
        target: &mut U,
    ) {
        if let Some(value) = self.get(key, T::from_node).filter(|value| *value != T::default()) {
            *target = value.into();
        }
    }

    /// Sets a security switch. Nomad never lets a later file turn one off, so a file that tries to is refused.
    pub(crate) fn set_safeguard(&mut self, key: &'static str, target: &mut Option<bool>) {
        let path = format!("{}{key}", self.prefix);
        let was_on = *target == Some(true);
        self.set_with(key, target, |node| match node.boolean()? {
            false if was_on => Err(Diagnostic::error(node.span, format!("an earlier setting turns `{path}` on"))
                .help("remove one of the two")),
            on => Ok(Some(on)),
        });
    }

    /// Takes the blocks of one kind, whether written as blocks or as object attributes.
    pub(crate) fn blocks(&mut self, key: &'static str, label_count: usize) -> Vec<Block> {
        self.known.push(key);
        let mut blocks: Vec<_> = self.body.blocks.extract_if(.., |block| block.kind.is(key)).collect();
        for attribute in self.body.attributes.extract_if(.., |attribute| attribute.name.is(key)) {
            match attribute.to_blocks(label_count) {
                Ok(more) => blocks.extend(more),
                Err(diagnostic) => self.report.diagnostics.push(diagnostic),
            }
        }
        for block in blocks.extract_if(.., |block| block.labels.len() != label_count) {
            let shape = format!("{key} {}{{ ... }}", "\"name\" ".repeat(label_count));
            self.report
                .diagnostics
                .push(Diagnostic::error(block.kind.span, format!("this block is written `{shape}`")));
        }
        blocks
    }

    pub(crate) fn enter(&mut self, block: Block, read: impl FnOnce(&mut Section<'_>)) {
        let names = [&block.kind].into_iter().chain(&block.labels);
        let prefix = names.fold(self.prefix.clone(), |prefix, name| prefix + &name.text + ".");
        Section::read(prefix, block.body, self.report, read);
    }

    pub(crate) fn block(&mut self, key: &'static str, mut read: impl FnMut(&mut Section<'_>)) {
        for block in self.blocks(key, 0) {
            self.enter(block, &mut read);
        }
    }

    /// Accepts keys and blocks that have no effect in drover. `keys` are separated by white space.
    pub(crate) fn ignore(&mut self, keys: &'static str) {
        for key in keys.split_whitespace() {
            self.known.push(key);
            let attributes = self.body.attributes.extract_if(.., |attribute| attribute.name.is(key)).count();
            if attributes + self.body.blocks.extract_if(.., |block| block.kind.is(key)).count() > 0 {
                self.note_ignored(key);
            }
        }
    }

    /// Ignores the keys with these prefixes, which belong to drivers that drover does not have.
    pub(crate) fn ignore_starting_with(&mut self, starts: &[&str]) {
        let matches = |name: &Name| starts.iter().any(|start| name.text.starts_with(start));
        for attribute in self.body.attributes.extract_if(.., |attribute| matches(&attribute.name)) {
            self.report.ignored.insert(format!("{}{}", self.prefix, attribute.name.text));
        }
    }

    pub(crate) fn note_ignored(&mut self, key: &str) {
        self.report.ignored.insert(format!("{}{key}", self.prefix));
    }

    /// Refuses a key if `matters` holds for its value, since ignoring it would be unsafe. Any other value is ignored.
    pub(crate) fn refuse_if(&mut self, key: &'static str, matters: impl FnOnce(&Node) -> Result<bool>, instead: &str) {
        match self.get(key, |node| Ok(matters(node)?.then_some(node.span))) {
            Some(Some(span)) => self.refuse(&Name { text: key.to_owned(), span }, instead),
            Some(None) => self.note_ignored(key),
            None => {}
        }
    }

    pub(crate) fn refuse(&mut self, name: &Name, instead: &str) {
        let message =
            format!("drover cannot honour `{}{}`, and ignoring it would weaken security", self.prefix, name.text);
        self.fail(Diagnostic::error(name.span, message).help(instead));
    }
}
