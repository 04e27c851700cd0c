//! Strings, and which `${...}` in them are ours to evaluate.

use std::borrow::Cow;

use super::budget::{Failure, NODE_BYTES, Result};
use super::{Evaluator, Scope};
use crate::syntax::{Expr, ExprKind, Interpolation, Part};
use crate::{Diagnostic, Node, Span, Value};

impl Evaluator<'_> {
    pub(super) fn template(&self, parts: &[Part], span: Span, scope: Scope<'_>) -> Result<Value> {
        let mut text = String::new();
        self.write(parts, span, scope, &mut text)?;
        Ok(Value::string(text))
    }

    fn write(&self, parts: &[Part], span: Span, scope: Scope<'_>, text: &mut String) -> Result<()> {
        self.budget.spend(parts.len() * NODE_BYTES / 4, span)?;
        parts.iter().try_for_each(|part| match part {
            Part::Literal(literal) => self.append(literal, span, text),
            Part::Interpolation(interpolation) => {
                let at = interpolation.expression.span;
                let piece =
                    self.interpolate(interpolation, scope)?.text().map_err(|diagnostic| diagnostic.moved_to(at))?;
                self.append(&piece.0, span, text)
            }
            Part::Foreign { root, diagnostic } => match scope.get(root) {
                Some(_) => Err(Failure::Fatal(Diagnostic::clone(diagnostic))),
                None => Ok(()),
            },
            Part::If { condition, then, otherwise } => {
                self.write(if self.condition(condition, scope)? { then } else { otherwise }, span, scope, text)
            }
            Part::For { over, body } => self.repeat(over, scope, |scope| self.write(body, span, scope, text)),
        })
    }

    fn append(&self, piece: &str, span: Span, text: &mut String) -> Result<()> {
        self.budget.spend(piece.len(), span)?;
        text.push_str(piece);
        Ok(())
    }

    pub(super) fn interpolate<'s>(&'s self, interpolation: &Interpolation, scope: Scope<'s>) -> Result<Cow<'s, Node>> {
        let Interpolation { expression, inner } = interpolation;
        if self.is_for_run_time(expression, scope)? {
            return self.verbatim(*inner).map(Cow::Owned);
        }
        if let (ExprKind::Literal(Value::Number(_)), [digit]) =
            (&expression.kind, self.sources.snippet(*inner).as_bytes())
        {
            let digit = char::from(*digit);
            let warning = Diagnostic::warning(*inner, format!("`${{{digit}}}` is read as the number {digit}"));
            self.report(warning.help(format!("for a shell's argument or a pattern's group, write `$${{{digit}}}`")));
        }
        self.borrow(expression, scope)
    }

    /// Whether an expression starts with a name and uses none that the file defines, so that it is passed on
    /// unevaluated. A shell's `${A/x/y}` parses as HCL only by chance.
    fn is_for_run_time(&self, expression: &Expr, scope: Scope<'_>) -> Result<bool> {
        match &expression.kind {
            // A lone `${var}` is far more likely a shell's variable than the object of all the file's variables.
            ExprKind::Name(name) => return Ok(scope.get(name).is_none()),
            ExprKind::Traversal(root, steps) => {
                if let ExprKind::Name(name) = &root.kind
                    && scope.get(name).is_none()
                {
                    self.refuse_misspelt_root(name, steps, expression.span)?;
                }
            }
            _ => {}
        }
        let mut owned = false;
        let mut visited = 0;
        expression.visit(&mut |inner| {
            visited += 1;
            owned |= match &inner.kind {
                ExprKind::Name(name) => self.owns(name, scope),
                ExprKind::Call { .. } | ExprKind::For(_) => true,
                _ => false,
            };
            !owned
        });
        self.budget.spend(visited, expression.span)?;
        Ok(!owned && starts_with_name(expression))
    }
}

fn starts_with_name(expression: &Expr) -> bool {
    match &expression.kind {
        ExprKind::Name(_) => true,
        ExprKind::Traversal(first, _) | ExprKind::Operations(first, _) | ExprKind::Not(first) => {
            starts_with_name(first)
        }
        ExprKind::Conditional(parts) => starts_with_name(&parts[0]),
        _ => false,
    }
}
