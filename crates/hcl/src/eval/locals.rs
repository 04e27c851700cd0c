//! `locals` blocks, evaluated in the order that they depend on each other.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::{Evaluator, Scope};
use crate::syntax::{Expr, ExprKind, Item, Step};
use crate::{Diagnostic, Name, Value};

/// How many names of a cycle a message lists.
const CYCLE_NAMES_MAX: usize = 10;

struct Local<'a> {
    name: Name,
    expression: &'a Expr,
    /// The locals that this one uses and that have no value yet.
    waits_for: BTreeSet<usize>,
    used_by: Vec<usize>,
    /// Whether it computes the name of a local, and so is evaluated as late as possible.
    uses_any: bool,
}

impl Evaluator<'_> {
    pub(super) fn define_locals(&mut self, items: &[Item]) {
        let mut locals = self.gather_locals(items);
        let mut ready = VecDeque::new();
        let enqueue = |ready: &mut VecDeque<usize>, index, local: &Local<'_>| {
            if !local.waits_for.is_empty() {
                return;
            }
            if local.uses_any { ready.push_back(index) } else { ready.push_front(index) }
        };
        for (index, local) in locals.iter().enumerate() {
            enqueue(&mut ready, index, local);
        }
        while let Some(index) = ready.pop_front() {
            let Local { name, expression, .. } = &locals[index];
            let value = self.or_invalid(self.value(expression, Scope::EMPTY), expression.span);
            self.locals.insert(name.text.clone(), value);
            for user in std::mem::take(&mut locals[index].used_by) {
                locals[user].waits_for.remove(&index);
                enqueue(&mut ready, user, &locals[user]);
            }
        }
        if let Some(stuck) = locals.iter().position(|local| !local.waits_for.is_empty()) {
            self.report(cycle(&locals, stuck));
        }
        for Local { name, .. } in locals {
            self.locals.entry(name.text).or_insert(Value::Invalid.at(name.span));
        }
    }

    fn gather_locals<'b>(&self, items: &'b [Item]) -> Vec<Local<'b>> {
        let blocks = items.iter().filter_map(|item| match item {
            Item::Block(block) if block.kind.text == "locals" => Some(block),
            _ => None,
        });
        let mut locals: Vec<Local<'b>> = Vec::new();
        let mut indexes = HashMap::new();
        for (name, expression) in blocks.flat_map(|block| self.definitions(block)) {
            if let Some(first) = indexes.insert(name.text.clone(), locals.len()) {
                let diagnostic = Diagnostic::error(name.span, format!("`local.{}` is defined twice", name.text));
                self.report(diagnostic.also(locals[first].name.span, "first defined here"));
            }
            locals.push(Local { name, expression, waits_for: BTreeSet::new(), used_by: Vec::new(), uses_any: false });
        }
        for user in 0..locals.len() {
            let (names, uses_any) = locals_named_in(locals[user].expression);
            locals[user].uses_any = uses_any;
            for &used in names.iter().filter_map(|name| indexes.get(name)) {
                locals[user].waits_for.insert(used);
                locals[used].used_by.push(user);
            }
        }
        locals
    }
}

/// The locals that an expression names, and whether it may use others too.
fn locals_named_in(expression: &Expr) -> (BTreeSet<String>, bool) {
    let is_local = |root: &Expr| matches!(&root.kind, ExprKind::Name(name) if name == "local");
    let mut names = Vec::new();
    let mut mentions = 0;
    expression.visit(&mut |inner| {
        mentions += usize::from(is_local(inner));
        if let ExprKind::Traversal(root, steps) = &inner.kind
            && is_local(root)
        {
            names.extend(match steps.first() {
                Some(Step::Attribute(name)) => Some(name.text.clone()),
                Some(Step::Index(key)) => key.literal().map(|name| name.text),
                _ => None,
            });
        }
        true
    });
    let uses_any = mentions > names.len();
    (names.into_iter().collect(), uses_any)
}

/// The error for a dependency cycle, found by following what the local at `stuck` waits for.
fn cycle(locals: &[Local<'_>], stuck: usize) -> Diagnostic {
    let path = |from| std::iter::successors(Some(from), |&index: &usize| locals[index].waits_for.first().copied());
    let mut seen = BTreeSet::new();
    let start = path(stuck).find(|&index| !seen.insert(index)).unwrap_or(stuck);
    let members = path(start).skip(1).take_while(|&index| index != start).take(CYCLE_NAMES_MAX);
    let names: Vec<_> =
        [start].into_iter().chain(members).chain([start]).map(|index| &*locals[index].name.text).collect();
    Diagnostic::error(locals[start].name.span, format!("locals depend on themselves: {}", names.join(" -> ")))
}
