//! References: names, attributes, indexes and splats. A name that the file does not define is left for run time.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::budget::{Failure, NODE_BYTES, Result};
use super::{Evaluator, Scope};
use crate::syntax::tokens::{Kind, Token, Tokens};
use crate::syntax::{Expr, ExprKind, Step};
use crate::{Attribute, Diagnostic, Name, Node, Span, Value};

/// The most `[*]` in one reference. Each recurses, and the parser's limit on nesting does not count them.
const SPLATS_MAX: usize = 4;

impl Evaluator<'_> {
    /// Whether the file defines `name`: `var`, `local` or a loop variable.
    pub(super) fn owns(&self, name: &str, scope: Scope<'_>) -> bool {
        self.namespace(name).is_some() || scope.get(name).is_some()
    }

    fn namespace(&self, name: &str) -> Option<&BTreeMap<String, Node>> {
        match name {
            "var" => Some(&self.variables),
            "local" => Some(&self.locals),
            _ => None,
        }
    }

    pub(super) fn is_run_time_name(&self, expression: &Expr, scope: Scope<'_>) -> bool {
        match &expression.kind {
            ExprKind::Name(name) => !self.owns(name, scope),
            ExprKind::Traversal(root, _) => self.is_run_time_name(root, scope),
            ExprKind::Wrapped(interpolation) => self.is_run_time_name(&interpolation.expression, scope),
            _ => false,
        }
    }

    pub(super) fn traverse<'s>(
        &'s self,
        root: &Expr,
        steps: &[Step],
        span: Span,
        scope: Scope<'s>,
    ) -> Result<Cow<'s, Node>> {
        let ExprKind::Name(name) = &root.kind else {
            return self.walk(self.borrow(root, scope)?, steps, span, scope);
        };
        if let Some(node) = scope.get(name) {
            return self.walk(Cow::Borrowed(node), steps, span, scope);
        }
        let Some(namespace) = self.namespace(name) else {
            return self.run_time_name(name, steps, span).map(Cow::Owned);
        };
        let (member, rest) = match steps {
            [Step::Attribute(member), rest @ ..] => (member.clone(), rest),
            [Step::Index(key), rest @ ..] => (self.key(key, scope)?, rest),
            _ => return self.walk(Cow::Owned(self.as_object(namespace, span)?), steps, span, scope),
        };
        match namespace.get(&member.text) {
            Some(Node { value: Value::Invalid, .. }) => Err(Failure::Reported),
            Some(node) => self.walk(Cow::Borrowed(node), rest, span, scope),
            None => {
                let diagnostic =
                    Diagnostic::error(root.span.to(member.span), format!("`{name}.{}` is not declared", member.text));
                Err(self.suggest(diagnostic, &member.text, namespace.keys().map(String::as_str)))
            }
        }
    }

    fn as_object(&self, namespace: &BTreeMap<String, Node>, span: Span) -> Result<Node> {
        let attribute = |(name, node): (&String, &Node)| match node.value {
            Value::Invalid => Err(Failure::Reported),
            _ => Ok(Attribute::new(name, self.own(Cow::Borrowed(node), span)?)),
        };
        Ok(Value::Object(namespace.iter().map(attribute).collect::<Result<_>>()?).at(span))
    }

    fn run_time_name(&self, root: &str, steps: &[Step], span: Span) -> Result<Node> {
        self.refuse_misspelt_root(root, steps, span)?;
        if steps.iter().any(|step| matches!(step, Step::Index(index) if !matches!(index.kind, ExprKind::Literal(_)))) {
            let message = format!("`{root}` has no value while the file is read, so it cannot take a computed key");
            return Err(Diagnostic::error(span, message).into());
        }
        self.unquoted_name(span)
    }

    /// Turns a run-time name written outside a string into `${name}`, without its spaces, comments and brackets.
    fn unquoted_name(&self, span: Span) -> Result<Node> {
        self.budget.spend(span.end - span.start, span)?;
        let mut tokens = Tokens::new(self.sources.snippet(span), span.file);
        let mut name = String::new();
        loop {
            match tokens.next_in_line()? {
                Some(Token { kind: Kind::BlockComment | Kind::Comment, .. } | Token { text: "(" | ")", .. }) => {}
                Some(token) => name.push_str(token.text),
                None if tokens.next_line() => {}
                None => return Ok(Value::string(format!("${{{name}}}")).at(span)),
            }
        }
    }

    /// Refuses `vars.image` when there is a variable `image`: that is a typo, and not a name for run time.
    pub(super) fn refuse_misspelt_root(&self, root: &str, steps: &[Step], span: Span) -> Result<()> {
        let meant = match root {
            "vars" | "variable" | "variables" => "var",
            "locals" => "local",
            _ => return Ok(()),
        };
        match (steps.first(), self.namespace(meant)) {
            (Some(Step::Attribute(Name { text, .. })), Some(namespace)) if namespace.contains_key(text) => {
                let diagnostic = Diagnostic::error(span, format!("`{root}.{text}` is not declared"));
                Err(Failure::Fatal(diagnostic.help(format!("did you mean `{meant}.{text}`?"))))
            }
            _ => Ok(()),
        }
    }

    /// The source of `span`, unevaluated, inside `${}`.
    pub(super) fn verbatim(&self, span: Span) -> Result<Node> {
        self.budget.spend(span.end - span.start, span)?;
        Ok(Value::string(format!("${{{}}}", self.sources.snippet(span))).at(span))
    }

    fn walk<'s>(
        &self,
        mut node: Cow<'s, Node>,
        mut steps: &[Step],
        span: Span,
        scope: Scope<'_>,
    ) -> Result<Cow<'s, Node>> {
        self.budget.spend(steps.len() * NODE_BYTES / 4, span)?;
        if steps.iter().filter(|step| matches!(step, Step::Splat { .. })).count() > SPLATS_MAX {
            return Err(Failure::Fatal(Diagnostic::error(span, format!("this has more than {SPLATS_MAX} `*` steps"))));
        }
        while let [step, rest @ ..] = steps {
            steps = rest;
            let key = match step {
                Step::Attribute(name) => Value::string(&name.text).at(name.span),
                Step::Index(index) => self.value(index, scope)?,
                Step::Splat { attributes_only } => {
                    let taken = |step: &&Step| !attributes_only || matches!(step, Step::Attribute(_));
                    let (within, after) = rest.split_at(rest.iter().take_while(taken).count());
                    steps = after;
                    node = Cow::Owned(self.splat(&node, within, span, scope)?);
                    continue;
                }
            };
            node = match node {
                Cow::Borrowed(outer) => Cow::Borrowed(self.member(outer, &key)?),
                Cow::Owned(outer) => Cow::Owned(self.own(Cow::Borrowed(self.member(&outer, &key)?), span)?),
            };
        }
        Ok(node)
    }

    fn splat(&self, node: &Node, steps: &[Step], span: Span, scope: Scope<'_>) -> Result<Node> {
        let items = match &node.value {
            Value::Null => &[],
            Value::List(items) => items.as_slice(),
            _ => std::slice::from_ref(node),
        };
        let step_into = |item| self.own(self.walk(Cow::Borrowed(item), steps, span, scope)?, span);
        Ok(Value::List(items.iter().map(step_into).collect::<Result<_>>()?).at(span))
    }

    fn member<'n>(&self, node: &'n Node, key: &Node) -> Result<&'n Node> {
        node.index(key).map_err(|diagnostic| match (&node.value, key.text()) {
            (Value::Object(attributes), Ok(key)) => {
                self.suggest(diagnostic, &key.0, attributes.iter().map(|attribute| attribute.name.text.as_str()))
            }
            _ => diagnostic.into(),
        })
    }
}

impl Node {
    /// `node[key]`.
    pub(crate) fn index(&self, key: &Node) -> std::result::Result<&Node, Diagnostic> {
        let error = |message| Diagnostic::error(key.span, message);
        match &self.value {
            Value::List(items) => {
                let index: usize = key.integer()?;
                items.get(index).ok_or_else(|| error(format!("there is no item {index} in a list of {}", items.len())))
            }
            Value::Object(_) => {
                let name = key.text()?.plain();
                self.get(&name).ok_or_else(|| error(format!("the object has no key `{name}`")))
            }
            other => Err(error(format!("{} has no items or keys", other.kind()))),
        }
    }
}
