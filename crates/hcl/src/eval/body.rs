//! Bodies, and the `dynamic` blocks in them.

use super::budget::{NODE_BYTES, Result};
use super::{Binding, Evaluator, Scope};
use crate::syntax::{self, Expr, ExprKind, Item};
use crate::tree::repeats;
use crate::{Attribute, Block, Body, Diagnostic, Name, Span, Value};

/// The contents of a block that belongs to HCL itself, such as `dynamic` or `variable`.
pub(super) struct Fields<'a> {
    attributes: Vec<(Name, &'a Expr)>,
    pub(super) blocks: Vec<&'a syntax::Block>,
}

impl<'a> Fields<'a> {
    pub(super) fn get(&self, name: &str) -> Option<&'a Expr> {
        self.attributes.iter().find(|(key, _)| key.text == name).map(|&(_, value)| value)
    }

    pub(super) fn require(&self, name: &str, block: &syntax::Block) -> Result<&'a Expr> {
        let missing = || Diagnostic::error(block.kind.span, format!("this `{}` block needs `{name}`", block.kind.text));
        Ok(self.get(name).ok_or_else(missing)?)
    }
}

pub(super) fn only_label(block: &syntax::Block) -> Result<&Name> {
    match block.labels.as_slice() {
        [label] => Ok(label),
        _ => Err(Diagnostic::error(block.kind.span, format!("a `{}` block takes one name", block.kind.text))
            .help(format!("write `{} \"name\" {{ ... }}`", block.kind.text))
            .into()),
    }
}

impl Evaluator<'_> {
    pub(super) fn body(&self, items: &[Item], span: Span, scope: Scope<'_>) -> Body {
        let mut body = Body { span, ..Body::default() };
        for item in items {
            match item {
                Item::Attribute { key, value } => {
                    let name = self.ok(self.key(key, scope));
                    let value = self.or_invalid(self.value(value, scope), value.span);
                    body.attributes.extend(name.map(|name| Attribute { name, value }));
                }
                Item::Block(block) if block.kind.text == "dynamic" => {
                    self.ok(self.expand(block, scope, &mut body.blocks));
                }
                Item::Block(block) => body.blocks.extend(self.ok(self.block(&block.kind, &block.labels, block, scope))),
            }
        }
        for repeat in repeats(&body.attributes) {
            self.report(repeat);
        }
        body
    }

    fn block(&self, kind: &Name, labels: &[Name], content: &syntax::Block, scope: Scope<'_>) -> Result<Block> {
        let size = labels.iter().chain([kind]).map(|name| 2 * NODE_BYTES + name.text.len()).sum();
        self.budget.spend(size, kind.span)?;
        Ok(Block { kind: kind.clone(), labels: labels.to_vec(), body: self.body(&content.items, content.span, scope) })
    }

    fn expand(&self, dynamic: &syntax::Block, scope: Scope<'_>, blocks: &mut Vec<Block>) -> Result<()> {
        self.budget.spend(dynamic.items.len() * NODE_BYTES, dynamic.kind.span)?;
        let kind = only_label(dynamic)?;
        let fields = self.fields(dynamic, &["for_each", "iterator", "labels"], "content");
        let [content] = fields.blocks[..] else {
            return Err(Diagnostic::error(dynamic.kind.span, "a `dynamic` block needs one `content` block").into());
        };
        let iterator = match fields.get("iterator") {
            None => kind.text.clone(),
            Some(Expr { kind: ExprKind::Name(name), .. }) => name.clone(),
            Some(other) => other.literal().ok_or_else(|| Diagnostic::error(other.span, "expected a name"))?.text,
        };
        self.budget.spend(iterator.len(), kind.span)?;
        self.each(fields.require("for_each", dynamic)?, scope, |key, value| {
            let pair = vec![Attribute::new("key", key.clone()), Attribute::new("value", value.clone())];
            let pair = Value::object(pair).at(value.span);
            self.budget.spend_on_making(&pair, kind.span)?;
            let binding = Binding { name: &iterator, value: &pair, outer: scope };
            let scope = Scope(Some(&binding));
            let labels = fields.get("labels").map(|labels| self.labels(labels, scope)).transpose()?;
            blocks.push(self.block(kind, &labels.unwrap_or_default(), content, scope)?);
            Ok(())
        })
    }

    fn labels(&self, labels: &Expr, scope: Scope<'_>) -> Result<Vec<Name>> {
        let labels = self.value(labels, scope)?;
        labels.list()?.iter().map(|label| Ok(Name { text: label.text()?.plain(), span: label.span })).collect()
    }

    /// Collects the given attributes, and the inner blocks of one kind, and reports anything else.
    pub(super) fn fields<'b>(&self, block: &'b syntax::Block, attributes: &[&str], inner_kind: &str) -> Fields<'b> {
        let mut fields = Fields { attributes: Vec::new(), blocks: Vec::new() };
        let unknown = |name: &Name| {
            Diagnostic::error(name.span, format!("a `{}` block cannot hold this `{}`", block.kind.text, name.text))
                .suggest(&name.text, attributes.iter().copied().chain([inner_kind]).filter(|&known| known != name.text))
        };
        for item in &block.items {
            match item {
                Item::Block(inner) if inner.kind.text == inner_kind => fields.blocks.push(inner),
                Item::Block(inner) => self.report(unknown(&inner.kind)),
                Item::Attribute { key, value } => match self.ok(self.key(key, Scope::EMPTY)) {
                    Some(name) if fields.get(&name.text).is_some() => {
                        self.report(Diagnostic::error(name.span, format!("`{}` is set twice", name.text)));
                    }
                    Some(name) if attributes.contains(&name.text.as_str()) => fields.attributes.push((name, value)),
                    Some(name) => self.report(unknown(&name)),
                    None => {}
                },
            }
        }
        fields
    }

    /// The attributes of a block in which each one defines a name.
    pub(super) fn definitions<'b>(&self, block: &'b syntax::Block) -> Vec<(Name, &'b Expr)> {
        let define = |item: &'b Item| match item {
            Item::Attribute { key, value } => Ok((self.key(key, Scope::EMPTY)?, value)),
            Item::Block(inner) => {
                Err(Diagnostic::error(inner.kind.span, format!("a `{}` block cannot hold blocks", block.kind.text))
                    .help(format!("write `{} = {{ ... }}`", inner.kind.text))
                    .into())
            }
        };
        block.items.iter().filter_map(|item| self.ok(define(item))).collect()
    }
}
