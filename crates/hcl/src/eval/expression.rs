//! Operators, collections, loops and calls.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::budget::{Failure, NODE_BYTES, Result};
use super::types::Type;
use super::{Binding, Evaluator, Scope};
use crate::functions::{self, Call};
use crate::syntax::{Comprehension, Expr, ExprKind, Loop, Operator};
use crate::tree::repeats;
use crate::{Attribute, Diagnostic, Name, Node, Number, Span, Value};

impl Evaluator<'_> {
    pub(super) fn value(&self, expression: &Expr, scope: Scope<'_>) -> Result<Node> {
        let mut node = self.own(self.borrow(expression, scope)?, expression.span)?;
        node.span = expression.span;
        Ok(node)
    }

    pub(super) fn own(&self, node: Cow<'_, Node>, span: Span) -> Result<Node> {
        if let Cow::Borrowed(original) = node {
            self.budget.spend_on_making(original, span)?;
        }
        Ok(node.into_owned())
    }

    /// Evaluates without copying what a name refers to, so that a loop can look into a large value cheaply.
    pub(super) fn borrow<'s>(&'s self, expression: &Expr, scope: Scope<'s>) -> Result<Cow<'s, Node>> {
        let span = expression.span;
        self.budget.spend(NODE_BYTES, span)?;
        let value = match &expression.kind {
            ExprKind::Name(_) => return self.traverse(expression, &[], span, scope),
            ExprKind::Traversal(root, steps) => return self.traverse(root, steps, span, scope),
            ExprKind::Wrapped(interpolation) => return self.interpolate(interpolation, scope),
            ExprKind::Conditional(parts) => return self.choose(parts, scope),
            ExprKind::Call { function, arguments, spread_last } => {
                return self.call(function, arguments, *spread_last, span, scope).map(Cow::Owned);
            }
            ExprKind::Literal(value) => self.literal(value, span),
            ExprKind::Template(parts) => self.template(parts, span, scope),
            ExprKind::List(items) => self.list(items, scope),
            ExprKind::Object(pairs) => self.object(pairs, scope),
            ExprKind::Not(operand) => self.condition(operand, scope).map(|flag| Value::Bool(!flag)),
            ExprKind::Negate(operand) => self.negate(operand, scope),
            ExprKind::Operations(first, rest) => self.operate(first, rest, scope),
            ExprKind::For(comprehension) => self.comprehend(comprehension, scope),
        };
        Ok(Cow::Owned(value?.at(span)))
    }

    pub(super) fn key(&self, key: &Expr, scope: Scope<'_>) -> Result<Name> {
        Ok(Name { text: self.value(key, scope)?.text()?.plain(), span: key.span })
    }

    pub(super) fn condition(&self, expression: &Expr, scope: Scope<'_>) -> Result<bool> {
        Ok(self.operand(expression, scope)?.boolean()?)
    }

    fn literal(&self, value: &Value, span: Span) -> Result<Value> {
        match value {
            Value::Invalid => Err(Failure::Reported),
            Value::String(text) => self.budget.spend(text.0.len(), span).map(|()| value.clone()),
            _ => Ok(value.clone()),
        }
    }

    fn list(&self, items: &[Expr], scope: Scope<'_>) -> Result<Value> {
        items.iter().map(|item| self.value(item, scope)).collect::<Result<_>>().map(Value::List)
    }

    fn object(&self, pairs: &[(Expr, Expr)], scope: Scope<'_>) -> Result<Value> {
        let attribute =
            |(key, value): &_| Ok(Attribute { name: self.key(key, scope)?, value: self.value(value, scope)? });
        let attributes = pairs.iter().map(attribute).collect::<Result<Vec<_>>>()?;
        for mut repeat in repeats(&attributes) {
            repeat.severity = self.repeated_key;
            self.report(repeat);
        }
        Ok(Value::object(attributes))
    }

    fn choose<'s>(&'s self, [condition, then, otherwise]: &[Expr; 3], scope: Scope<'s>) -> Result<Cow<'s, Node>> {
        let (taken, other) = if self.condition(condition, scope)? { (then, otherwise) } else { (otherwise, then) };
        let node = self.borrow(taken, scope)?;
        // The branches share one type, so a number or bool opposite a string is a string.
        if matches!(node.value, Value::Number(_) | Value::Bool(_))
            && let Some(other) = attempt(self.borrow(other, scope))?
            && matches!(other.value, Value::String(_))
        {
            return Ok(Cow::Owned(Value::String(node.text()?).at(taken.span)));
        }
        Ok(node)
    }

    /// Evaluates an operand, refusing a run-time name: comparing the text `${attr.x}` would quietly give a wrong
    /// answer.
    fn operand(&self, expression: &Expr, scope: Scope<'_>) -> Result<Node> {
        if self.is_run_time_name(expression, scope) {
            let name = self.sources.snippet(expression.span);
            return Err(Diagnostic::error(expression.span, format!("`{name}` has no value while the file is read"))
                .help("only `var.` and `local.` names and iterators can be computed with")
                .into());
        }
        self.value(expression, scope)
    }

    fn negate(&self, operand: &Expr, scope: Scope<'_>) -> Result<Value> {
        apply(Operator::Subtract, &Value::integer(0).at(operand.span), &self.operand(operand, scope)?)
    }

    fn operate(&self, first: &Expr, rest: &[(Operator, Expr)], scope: Scope<'_>) -> Result<Value> {
        let mut left = self.operand(first, scope)?;
        for (operator, right) in rest {
            let decided =
                matches!(operator, Operator::Or | Operator::And) && left.boolean()? == (*operator == Operator::Or);
            let value = if decided {
                Value::Bool(left.boolean()?)
            } else {
                apply(*operator, &left, &self.operand(right, scope)?)?
            };
            left = value.at(first.span.to(right.span));
        }
        Ok(left.value)
    }

    /// Calls `visit` with each key and value of a collection.
    pub(super) fn each(
        &self,
        collection: &Expr,
        scope: Scope<'_>,
        mut visit: impl FnMut(&Node, &Node) -> Result<()>,
    ) -> Result<()> {
        let node = self.borrow(collection, scope)?;
        let mut visit = |key: &Node, value| {
            self.budget.spend_on_making(key, collection.span)?;
            visit(key, value)
        };
        match &node.value {
            Value::List(items) if node.is_set => items.iter().try_for_each(|item| visit(item, item)),
            Value::List(items) => {
                (0..).zip(items).try_for_each(|(i, item)| visit(&Value::integer(i).at(item.span), item))
            }
            Value::Object(attributes) => attributes
                .iter()
                .try_for_each(|Attribute { name, value }| visit(&Value::string(&name.text).at(name.span), value)),
            other => {
                let message = format!("expected a list or an object to loop over, found {}", other.kind());
                Err(Diagnostic::error(collection.span, message).into())
            }
        }
    }

    pub(super) fn repeat(
        &self,
        over: &Loop,
        outer: Scope<'_>,
        mut body: impl FnMut(Scope<'_>) -> Result<()>,
    ) -> Result<()> {
        self.each(&over.collection, outer, |key, value| {
            let key = over.key.as_ref().map(|name| Binding { name, value: key, outer });
            let outer = key.as_ref().map_or(outer, |key| Scope(Some(key)));
            body(Scope(Some(&Binding { name: &over.value, value, outer })))
        })
    }

    fn comprehend(&self, each: &Comprehension, scope: Scope<'_>) -> Result<Value> {
        let mut items = Vec::new();
        let mut groups: BTreeMap<Name, Vec<Node>> = BTreeMap::new();
        self.repeat(&each.over, scope, |scope| {
            if let Some(condition) = &each.condition
                && !self.condition(condition, scope)?
            {
                return Ok(());
            }
            let group = match &each.key {
                None => &mut items,
                Some(key) => {
                    let name = self.key(key, scope)?;
                    if !each.grouped && groups.contains_key(&name) {
                        return Err(Diagnostic::error(key.span, format!("two items have the key `{}`", name.text))
                            .help("put `...` after the value to gather them into a list")
                            .into());
                    }
                    groups.entry(name).or_default()
                }
            };
            group.push(self.value(&each.value, scope)?);
            Ok(())
        })?;
        let attribute = |(name, mut group): (Name, Vec<Node>)| {
            let value = if each.grouped { Value::List(group).at(each.value.span) } else { group.swap_remove(0) };
            Attribute { name, value }
        };
        Ok(if each.key.is_some() {
            Value::object(groups.into_iter().map(attribute).collect())
        } else {
            Value::List(items)
        })
    }

    fn call(
        &self,
        function: &Name,
        arguments: &[Expr],
        spread_last: bool,
        span: Span,
        scope: Scope<'_>,
    ) -> Result<Node> {
        let misused = |usage| Err(Failure::Fatal(Diagnostic::error(span, format!("this is written `{usage}`"))));
        match (function.text.as_str(), arguments, spread_last) {
            ("can", [tried], false) => Ok(Value::Bool(attempt(self.borrow(tried, scope))?.is_some()).at(span)),
            ("can", ..) => misused("can(expression)"),
            ("try", [earlier @ .., last], false) => {
                let first = earlier.iter().find_map(|tried| attempt(self.value(tried, scope)).transpose());
                first.unwrap_or_else(|| self.value(last, scope))
            }
            ("try", ..) => misused("try(expression, fallback)"),
            ("convert", [value, to], false) => Type::read(self, to)?.convert(self.value(value, scope)?, &self.budget),
            ("convert", ..) => misused("convert(value, type)"),
            _ => self.call_built_in(function, arguments, spread_last, span, scope),
        }
    }

    fn call_built_in(
        &self,
        name: &Name,
        written: &[Expr],
        spread_last: bool,
        span: Span,
        scope: Scope<'_>,
    ) -> Result<Node> {
        let function = functions::find(name)?;
        let mut arguments = written.iter().map(|argument| self.borrow(argument, scope)).collect::<Result<Vec<_>>>()?;
        if spread_last && let Some(last) = arguments.pop() {
            let last = self.own(last, span)?;
            arguments.extend(last.list()?.iter().cloned().map(Cow::Owned));
        }
        let arguments: Vec<&Node> = arguments.iter().map(|argument| &**argument).collect();
        let call = Call { name, span, arguments: &arguments, budget: &self.budget, files: self.files };
        let result = function.call(&call)?;
        self.check_run_time_names(&call, written, &result, scope);
        Ok(result)
    }
}

/// Turns a recoverable failure into `None`.
fn attempt<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Failure::Recoverable(_)) => Ok(None),
        other => other.map(Some),
    }
}

fn apply(operator: Operator, left: &Node, right: &Node) -> Result<Value> {
    let order = || Ok::<_, Diagnostic>(left.number()?.cmp(&right.number()?));
    let calculate = |operation: fn(Number, Number) -> Option<Number>| {
        let a = left.number()?;
        let b = right.number()?;
        let message = if b == 0.into() { "this divides by zero" } else { "the result is too large" };
        operation(a, b).map(Value::Number).ok_or_else(|| Diagnostic::error(left.span.to(right.span), message))
    };
    Ok(match operator {
        Operator::Or => Value::Bool(left.boolean()? || right.boolean()?),
        Operator::And => Value::Bool(left.boolean()? && right.boolean()?),
        Operator::Equal => Value::Bool(left == right),
        Operator::NotEqual => Value::Bool(left != right),
        Operator::Less => Value::Bool(order()?.is_lt()),
        Operator::LessOrEqual => Value::Bool(order()?.is_le()),
        Operator::Greater => Value::Bool(order()?.is_gt()),
        Operator::GreaterOrEqual => Value::Bool(order()?.is_ge()),
        Operator::Add => calculate(Number::add)?,
        Operator::Subtract => calculate(Number::subtract)?,
        Operator::Multiply => calculate(Number::multiply)?,
        Operator::Divide => calculate(Number::divide)?,
        Operator::Remainder => calculate(Number::remainder)?,
    })
}
