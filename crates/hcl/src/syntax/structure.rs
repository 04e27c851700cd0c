//! Attributes and blocks, with what HCL 1 allowed too: quoted keys, commas, and several items on a line.

use super::cursor::{Parser, continues_name, starts_name};
use super::{Block, Expr, ExprKind, Item, Result};
use crate::{Diagnostic, Name, Value};

/// The parser gives up on a file with this many errors.
const RECOVERIES_MAX: usize = 20;

impl Parser<'_> {
    pub(super) fn file(&mut self) -> Result<Vec<Item>> {
        let items = self.items()?;
        if self.eat("}") {
            return Err(Diagnostic::error(self.since(self.at - 1), "this `}` closes no block"));
        }
        Ok(items)
    }

    /// Reads up to a `}` or the end of the text.
    fn items(&mut self) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        loop {
            self.skip_lines()?;
            if matches!(self.peek(), None | Some('}')) {
                return Ok(items);
            }
            items.push(self.item()?);
            self.accept(",")?;
        }
    }

    fn item(&mut self) -> Result<Item> {
        let key = self.key()?;
        if !self.accept("=")? {
            return self.block(&key).map(Item::Block);
        }
        let value = self.expression().or_else(|diagnostic| self.recover(&key, diagnostic))?;
        Ok(Item::Attribute { key, value })
    }

    /// A quoted string, or a bare name that may have dots in it.
    pub(super) fn key(&mut self) -> Result<Expr> {
        self.count_part()?;
        let start = self.at;
        if self.peek() == Some('"') {
            return self.quoted();
        }
        if !self.rest().starts_with(starts_name) {
            return Err(self.unexpected("a name"));
        }
        let text = self.eat_while(|c| continues_name(c) || c == '.');
        Ok(Expr { kind: ExprKind::Literal(Value::string(text)), span: self.since(start) })
    }

    fn block(&mut self, key: &Expr) -> Result<Block> {
        let kind = label(key)?;
        let mut labels = Vec::new();
        self.skip_space()?;
        while self.rest().starts_with(|c| c == '"' || starts_name(c)) {
            labels.push(label(&self.key()?)?);
            self.skip_space()?;
        }
        let header_end = self.at;
        self.skip_lines()?;
        let opening = self.at;
        if !self.eat("{") {
            self.at = header_end;
            let mut diagnostic = self.unexpected("`=` or `{`");
            diagnostic.help.get_or_insert(format!("write `{0} = value` or `{0} {{ ... }}`", kind.text));
            return Err(diagnostic);
        }
        let items = self.deeper(Self::items)?;
        if !self.eat("}") {
            let diagnostic = format!("this `{}` block is never closed by `}}`", kind.text);
            return Err(Diagnostic::error(self.span(key.span.start, opening + 1), diagnostic));
        }
        Ok(Block { kind, labels, items, span: self.since(opening) })
    }

    /// Skips a broken value, going by the file's indentation, so that later errors are found in the same pass.
    fn recover(&mut self, key: &Expr, diagnostic: Diagnostic) -> Result<Expr> {
        let indent = self.text[..key.span.start].rsplit('\n').next().unwrap_or_default();
        let in_heredoc = self.text[key.span.start..self.at].contains("<<");
        if in_heredoc || self.is_full() || !indent.trim().is_empty() || self.diagnostics.len() == RECOVERIES_MAX {
            return Err(diagnostic);
        }
        self.diagnostics.push(diagnostic);
        self.at = key.span.end;
        self.eat_while(|c| c != '\n');
        while self.eat("\n") {
            let depth = self.eat_while(|c| c == ' ' || c == '\t').len();
            let next_item = depth <= indent.len() && self.rest().starts_with(starts_name);
            let closes_block = depth < indent.len() && self.peek() == Some('}');
            if next_item || closes_block {
                break;
            }
            self.eat_while(|c| c != '\n');
        }
        Ok(Expr { kind: ExprKind::Literal(Value::Invalid), span: key.span })
    }
}

fn label(key: &Expr) -> Result<Name> {
    key.literal().ok_or_else(|| {
        Diagnostic::error(key.span, "a block's name cannot hold `${...}`")
            .help("to compute a name, use a `dynamic` block with `labels = [...]`")
    })
}
