//! The built-in functions, and the rules that every call goes by.

mod collections;
mod crypto;
mod encoding;
mod files;
mod format;
mod network;
mod numeric;
mod strings;
mod time;
mod yaml;

use std::fmt::Display;
use std::ops::RangeInclusive;

pub use files::Files;

use crate::eval::budget::{Budget, Failure, Result};
use crate::syntax::noncharacter;
use crate::text::ESCAPED_DOLLAR;
use crate::{Diagnostic, Name, Node, Span, Text, Value};

pub(crate) struct Function {
    name: &'static str,
    arity: RangeInclusive<usize>,
    body: Body,
}

/// A function's implementation.
enum Body {
    Value(fn(&Call<'_>) -> Result<Value>),
    Set(fn(&Call<'_>) -> Result<Vec<Node>>),
    /// Returns a part of its arguments, and is not charged for the rest.
    Selects(fn(&Call<'_>) -> Result<Node>),
}

/// As the upper end of an arity: no limit.
const MANY: usize = usize::MAX;

const fn builtin(name: &'static str, arity: RangeInclusive<usize>, run: fn(&Call<'_>) -> Result<Value>) -> Function {
    Function { name, arity, body: Body::Value(run) }
}

static GROUPS: [&[Function]; 10] = [
    collections::ALL,
    crypto::ALL,
    encoding::ALL,
    files::ALL,
    format::ALL,
    network::ALL,
    numeric::ALL,
    strings::ALL,
    time::ALL,
    yaml::ALL,
];

pub(crate) fn find(name: &Name) -> Result<&'static Function> {
    let all = || GROUPS.iter().copied().flatten();
    all().find(|function| function.name == name.text).ok_or_else(|| {
        let known = all().map(|function| function.name).chain(["can", "convert", "try"]);
        let diagnostic = Diagnostic::error(name.span, format!("there is no function `{}`", name.text))
            .help("if this `${` is meant for another program, write `$${`");
        Failure::Fatal(diagnostic.suggest(&name.text, known))
    })
}

/// One call of a function.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) name: &'a Name,
    pub(crate) span: Span,
    /// The arguments, whose number has been checked against the function's arity.
    pub(crate) arguments: &'a [&'a Node],
    /// A function whose result can be far larger than its arguments spends from this before it builds the result.
    pub(crate) budget: &'a Budget,
    pub(crate) files: Option<&'a dyn Files>,
}

impl Function {
    pub(crate) fn call(&self, call: &Call<'_>) -> Result<Node> {
        self.check_arity(call)?;
        let result =
            if matches!(self.body, Body::Selects(_)) { self.run(call)? } else { self.run_keeping_escapes(call)? };
        call.budget.spend_on_making(&result, call.span)?;
        Ok(result)
    }

    fn check_arity(&self, call: &Call<'_>) -> Result<()> {
        let wanted = match (*self.arity.start(), *self.arity.end()) {
            _ if self.arity.contains(&call.arguments.len()) => return Ok(()),
            (1, 1) => "1 argument".to_owned(),
            (least, most) if least == most => format!("{least} arguments"),
            (least, MANY) => format!("{least} or more arguments"),
            (least, most) => format!("{least} to {most} arguments"),
        };
        Err(call.fail(format_args!("takes {wanted}, but has {}", call.arguments.len())))
    }

    fn run(&self, call: &Call<'_>) -> Result<Node> {
        match self.body {
            Body::Value(run) => Ok(run(call)?.at(call.span)),
            Body::Set(run) => Ok(Node::set(run(call)?, call.span)),
            Body::Selects(run) => run(call),
        }
    }

    /// Runs the function on plain text, which always decides the result. If the arguments hold a `$${`, a second run
    /// on the marked text shows which `${` of the result are the escaped ones.
    fn run_keeping_escapes(&self, call: &Call<'_>) -> Result<Node> {
        let any = |test: fn(&Text) -> bool| call.arguments.iter().any(|argument| argument.any_text(&test));
        call.arguments.iter().try_for_each(|argument| call.budget.spend_on_reading(argument, call.span))?;
        if !any(Text::has_escapes) {
            return self.run_on_plain_text(call);
        }
        let mut plain: Vec<Node> = call.arguments.iter().map(|&argument| argument.clone()).collect();
        for argument in &mut plain {
            call.budget.spend_on_making(argument, call.span)?;
            argument.change_text(Text::plain);
        }
        let mut result = self.run_on_plain_text(&Call { arguments: &plain.iter().collect::<Vec<_>>(), ..*call })?;
        match self.run(call) {
            Ok(marked) if marked == result => return Ok(marked),
            Err(exhausted @ Failure::Fatal(_)) => return Err(exhausted),
            _ if any(|text| text.0.contains("${")) => {}
            _ => result.change_text(|text| text.0.replace("${", &format!("{ESCAPED_DOLLAR}{{"))),
        }
        Ok(result)
    }

    fn run_on_plain_text(&self, call: &Call<'_>) -> Result<Node> {
        let result = self.run(call)?;
        if result.any_text(&Text::has_escapes) { Err(noncharacter(call.span).into()) } else { Ok(result) }
    }
}

impl Call<'_> {
    fn fail(&self, message: impl Display) -> Failure {
        Diagnostic::error(self.span, format!("`{}` {message}", self.name.text)).into()
    }

    fn text(&self, index: usize) -> Result<String> {
        Ok(self.arguments[index].text()?.0)
    }

    fn list(&self, index: usize) -> Result<&[Node]> {
        Ok(self.arguments[index].list()?)
    }

    fn integer<T: TryFrom<i128>>(&self, index: usize) -> Result<T> {
        Ok(self.arguments[index].integer()?)
    }

    fn spend(&self, count: usize, bytes_each: usize) -> Result<()> {
        self.budget.spend(count.saturating_mul(bytes_each), self.span)
    }

    fn strings<S: Into<String>>(&self, items: impl IntoIterator<Item = S>) -> Value {
        Value::List(items.into_iter().map(|item| Value::string(item).at(self.span)).collect())
    }

    /// Applies `change` to the first argument, for a function from one string to another.
    fn map_text<S: Into<String>>(&self, change: impl FnOnce(&str) -> S) -> Result<Value> {
        Ok(Value::string(change(&self.text(0)?)))
    }

    fn utf8(&self, bytes: Vec<u8>) -> Result<Value> {
        String::from_utf8(bytes).map(Value::string).map_err(|_| self.fail("gave bytes that are not UTF-8 text"))
    }
}
