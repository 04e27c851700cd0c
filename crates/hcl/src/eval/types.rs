//! Type constraints, and conversion to them.

use super::budget::{Budget, Failure, NODE_BYTES, Result};
use super::{Evaluator, Scope};
use crate::syntax::{Expr, ExprKind};
use crate::{Attribute, Diagnostic, Node, Value};

pub(super) enum Type {
    Any,
    String,
    Number,
    Bool,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    Object(Vec<Field>),
}

pub(super) struct Field {
    name: String,
    of: Type,
    /// `Some` if the field is optional, even if the default is null.
    default: Option<Node>,
}

const NAMES: [&str; 9] = ["any", "string", "number", "bool", "list", "set", "map", "tuple", "object"];

impl Type {
    pub(super) fn read(evaluator: &Evaluator<'_>, written: &Expr) -> Result<Self> {
        evaluator.budget.spend(NODE_BYTES, written.span)?;
        let (name, arguments) = match &written.kind {
            ExprKind::Name(name) => (name.as_str(), &[][..]),
            ExprKind::Literal(Value::String(name)) => (name.0.as_str(), &[][..]),
            ExprKind::Literal(Value::Invalid) => return Err(Failure::Reported),
            ExprKind::Call { function, arguments, .. } => (function.text.as_str(), arguments.as_slice()),
            _ => ("", &[][..]),
        };
        let element = || arguments.first().map_or(Ok(Self::Any), |of| Self::read(evaluator, of)).map(Box::new);
        Ok(match (name, arguments) {
            ("any", []) => Self::Any,
            ("string", []) => Self::String,
            ("number", []) => Self::Number,
            ("bool", []) => Self::Bool,
            ("list", [] | [_]) => Self::List(element()?),
            ("set", [] | [_]) => Self::Set(element()?),
            ("map", [] | [_]) => Self::Map(element()?),
            ("tuple", [Expr { kind: ExprKind::List(items), .. }]) => {
                Self::Tuple(items.iter().map(|of| Self::read(evaluator, of)).collect::<Result<_>>()?)
            }
            ("object", [Expr { kind: ExprKind::Object(pairs), .. }]) => {
                Self::Object(pairs.iter().map(|(key, of)| Field::read(evaluator, key, of)).collect::<Result<_>>()?)
            }
            _ => {
                let diagnostic = Diagnostic::error(written.span, "this is not a type").help(
                    "types are string, number, bool, any, list(T), set(T), map(T), tuple([T]), object({ key = T })",
                );
                return Err(Failure::Fatal(diagnostic.suggest(name, NAMES.into_iter().filter(|&known| known != name))));
            }
        })
    }

    /// The type that a variable takes from its default.
    pub(super) fn like(default: &Node) -> Self {
        match default.value {
            Value::String(_) => Self::String,
            Value::Number(_) => Self::Number,
            Value::Bool(_) => Self::Bool,
            Value::List(_) => Self::List(Box::new(Self::Any)),
            Value::Object(_) => Self::Map(Box::new(Self::Any)),
            Value::Null | Value::Invalid => Self::Any,
        }
    }

    pub(super) fn convert(&self, node: Node, budget: &Budget) -> Result<Node> {
        let span = node.span;
        budget.spend(NODE_BYTES, span)?;
        let each =
            |of: &Type, items: Vec<Node>| items.into_iter().map(|item| of.convert(item, budget)).collect::<Result<_>>();
        let value = match (self, node) {
            (Self::Any, node) | (_, node @ Node { value: Value::Null, .. }) => return Ok(node),
            (_, Node { value: Value::Invalid, .. }) => return Err(Failure::Reported),
            (Self::String, node) => Value::String(node.text()?),
            (Self::Number, node) => Value::Number(node.number()?),
            (Self::Bool, node) => Value::Bool(node.boolean()?),
            (Self::List(of), Node { value: Value::List(items), .. }) => Value::List(each(of, items)?),
            (Self::Set(of), Node { value: Value::List(items), .. }) => return Ok(Node::set(each(of, items)?, span)),
            (Self::Tuple(types), Node { value: Value::List(items), .. }) if types.len() == items.len() => {
                Value::List(types.iter().zip(items).map(|(of, item)| of.convert(item, budget)).collect::<Result<_>>()?)
            }
            (Self::Tuple(types), node) => return Err(node.expected(&format!("a list of {}", types.len())).into()),
            (Self::List(_) | Self::Set(_), node) => return Err(node.expected("a list").into()),
            (Self::Map(of), Node { value: Value::Object(attributes), .. }) => {
                let convert = |Attribute { name, value }| Ok(Attribute { name, value: of.convert(value, budget)? });
                Value::Object(attributes.into_iter().map(convert).collect::<Result<_>>()?)
            }
            (Self::Object(fields), node @ Node { value: Value::Object(_), .. }) => {
                Value::object(fields.iter().map(|field| field.take_from(&node, budget)).collect::<Result<_>>()?)
            }
            (Self::Map(_) | Self::Object(_), node) => return Err(node.expected("an object").into()),
        };
        Ok(value.at(span))
    }
}

impl Field {
    fn read(evaluator: &Evaluator<'_>, key: &Expr, written: &Expr) -> Result<Self> {
        let (of, default) = match &written.kind {
            ExprKind::Call { function, arguments, .. } if function.text == "optional" => match arguments.as_slice() {
                [of] => (of, Some(Value::Null.at(written.span))),
                [of, default] => (of, Some(evaluator.value(default, Scope::EMPTY)?)),
                _ => (written, None),
            },
            _ => (written, None),
        };
        Ok(Self { name: evaluator.key(key, Scope::EMPTY)?.text, of: Type::read(evaluator, of)?, default })
    }

    fn take_from(&self, object: &Node, budget: &Budget) -> Result<Attribute> {
        let given = object.get(&self.name);
        let Some(value) = given.filter(|given| !given.is_absent()).or(self.default.as_ref()).or(given) else {
            return Err(Diagnostic::error(object.span, format!("this object needs the key `{}`", self.name)).into());
        };
        budget.spend(self.name.len(), object.span)?;
        budget.spend_on_making(value, object.span)?;
        Ok(Attribute::new(&self.name, self.of.convert(value.clone(), budget)?))
    }
}
