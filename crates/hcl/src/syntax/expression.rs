//! Expressions.

use super::cursor::{Newlines, Parser, starts_name};
use super::{Comprehension, Expr, ExprKind, Loop, Operator, Result, Step};
use crate::{Diagnostic, Number, Value};

/// Each operator with its precedence. The first match wins, so a longer token must come before its prefix.
const OPERATORS: [(&str, Operator, u8); 13] = [
    ("||", Operator::Or, 1),
    ("&&", Operator::And, 2),
    ("==", Operator::Equal, 3),
    ("!=", Operator::NotEqual, 3),
    ("<=", Operator::LessOrEqual, 4),
    (">=", Operator::GreaterOrEqual, 4),
    ("<", Operator::Less, 4),
    (">", Operator::Greater, 4),
    ("+", Operator::Add, 5),
    ("-", Operator::Subtract, 5),
    ("*", Operator::Multiply, 6),
    ("/", Operator::Divide, 6),
    ("%", Operator::Remainder, 6),
];

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Expr> {
        let condition = self.operations(0)?;
        if !self.accept("?")? {
            return Ok(condition);
        }
        let then = self.deeper(Self::expression)?;
        self.expect(":")?;
        let otherwise = self.deeper(Self::expression)?;
        let span = condition.span.to(otherwise.span);
        Ok(Expr { kind: ExprKind::Conditional(Box::new([condition, then, otherwise])), span })
    }

    /// Reads operands joined by operators that bind more tightly than `floor`.
    fn operations(&mut self, floor: u8) -> Result<Expr> {
        let first = self.unary()?;
        let mut rest = Vec::new();
        while let Some((operator, precedence)) = self.operator(floor)? {
            rest.push((operator, self.deeper(|parser| parser.operations(precedence))?));
        }
        if rest.is_empty() {
            return Ok(first);
        }
        Ok(Expr { span: self.since(first.span.start), kind: ExprKind::Operations(Box::new(first), rest) })
    }

    fn operator(&mut self, floor: u8) -> Result<Option<(Operator, u8)>> {
        let before = self.at;
        self.skip_space()?;
        let found = OPERATORS.iter().find(|(token, _, precedence)| *precedence > floor && self.eat(token));
        if found.is_none() {
            self.at = before;
        }
        Ok(found.map(|&(_, operator, precedence)| (operator, precedence)))
    }

    fn unary(&mut self) -> Result<Expr> {
        self.count_part()?;
        self.skip_space()?;
        let start = self.at;
        let kind = if self.eat("!") {
            ExprKind::Not(Box::new(self.deeper(Self::unary)?))
        } else if self.eat("-") {
            ExprKind::Negate(Box::new(self.deeper(Self::unary)?))
        } else {
            let root = self.term()?;
            let steps = self.steps()?;
            if steps.is_empty() {
                return Ok(root);
            }
            ExprKind::Traversal(Box::new(root), steps)
        };
        Ok(Expr { kind, span: self.since(start) })
    }

    fn steps(&mut self) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        loop {
            let before = self.at;
            self.skip_space()?;
            steps.push(if self.eat("[") {
                self.nested(Newlines::Ignored, Self::bracket_step)?
            } else if !self.rest().starts_with("...") && self.eat(".") {
                self.dot_step()?
            } else {
                self.at = before;
                return Ok(steps);
            });
            self.count_part()?;
        }
    }

    fn bracket_step(&mut self) -> Result<Step> {
        let step =
            if self.accept("*")? { Step::Splat { attributes_only: false } } else { Step::Index(self.expression()?) };
        self.expect("]")?;
        Ok(step)
    }

    fn dot_step(&mut self) -> Result<Step> {
        if self.eat("*") {
            return Ok(Step::Splat { attributes_only: true });
        }
        let start = self.at;
        if self.eat_while(|c| c.is_ascii_digit()).is_empty() {
            return self.name("a name after `.`").map(Step::Attribute);
        }
        Ok(Step::Index(Expr { kind: ExprKind::Literal(self.number_since(start)?), span: self.since(start) }))
    }

    fn term(&mut self) -> Result<Expr> {
        let start = self.at;
        let kind = match self.peek() {
            Some('"') => return self.quoted(),
            Some('<') if self.eat("<<") => return self.heredoc(start),
            Some('(') if self.eat("(") => self.nested(Newlines::Ignored, |parser| {
                let inner = parser.expression()?;
                parser.expect(")").map(|()| inner.kind)
            })?,
            Some('[') if self.eat("[") => self.nested(Newlines::Ignored, Self::list)?,
            Some('{') if self.eat("{") => self.nested(Newlines::EndExpressions, Self::object)?,
            Some(c) if c.is_ascii_digit() => ExprKind::Literal(self.number()?),
            _ => self.word()?,
        };
        Ok(Expr { kind, span: self.since(start) })
    }

    pub(super) fn number(&mut self) -> Result<Value> {
        let start = self.at;
        self.eat("-");
        self.eat_while(|c| c.is_ascii_digit());
        self.digits_after(&["."]);
        self.digits_after(&["e", "e+", "e-", "E", "E+", "E-"]);
        if self.rest().starts_with(starts_name) || self.digits_after(&["."]) {
            let word = self.eat_while(|c| c.is_alphanumeric() || c == '_' || c == '.');
            let whole = format!("{}{word}", &self.text[start..self.at - word.len()]);
            return Err(Diagnostic::error(self.since(start), "this is not a number")
                .help(format!("text needs quotes: \"{whole}\"")));
        }
        self.number_since(start)
    }

    fn digits_after(&mut self, prefixes: &[&str]) -> bool {
        let rest = self.rest();
        let has_digit = |after: &str| after.starts_with(|c: char| c.is_ascii_digit());
        let found = prefixes.iter().any(|prefix| rest.strip_prefix(prefix).is_some_and(has_digit) && self.eat(prefix));
        found && !self.eat_while(|c| c.is_ascii_digit()).is_empty()
    }

    fn number_since(&self, start: usize) -> Result<Value> {
        Number::parse(&self.text[start..self.at])
            .map(Value::Number)
            .ok_or_else(|| Diagnostic::error(self.since(start), "this number is out of range"))
    }

    fn word(&mut self) -> Result<ExprKind> {
        let name = self.name("a value")?;
        if self.accept("(")? {
            let (arguments, spread_last) = self.nested(Newlines::Ignored, Self::arguments)?;
            return Ok(ExprKind::Call { function: name, arguments, spread_last });
        }
        Ok(match name.text.as_str() {
            "true" => ExprKind::Literal(Value::Bool(true)),
            "false" => ExprKind::Literal(Value::Bool(false)),
            "null" => ExprKind::Literal(Value::Null),
            _ => ExprKind::Name(name.text),
        })
    }

    fn arguments(&mut self) -> Result<(Vec<Expr>, bool)> {
        let mut spread_last = false;
        let arguments = self.separated(")", |parser| {
            if spread_last {
                return Err(parser.unexpected("`)` after `...`"));
            }
            let argument = parser.expression()?;
            spread_last = parser.accept("...")?;
            Ok(argument)
        })?;
        Ok((arguments, spread_last))
    }

    /// Reads items with commas between them, and perhaps after the last, up to and including `close`.
    pub(super) fn separated<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close)? {
            items.push(item(self)?);
            self.skip_space()?;
            if !self.eat(",") && !self.rest().starts_with(close) {
                return Err(self.unexpected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn list(&mut self) -> Result<ExprKind> {
        if self.accept("for")? {
            self.comprehension("]")
        } else {
            self.separated("]", Self::expression).map(ExprKind::List)
        }
    }

    fn object(&mut self) -> Result<ExprKind> {
        self.skip_lines()?;
        let start = self.at;
        if self.accept("for")? && self.rest().trim_start().starts_with(starts_name) {
            return self.nested(Newlines::Ignored, |parser| parser.comprehension("}"));
        }
        self.at = start;
        let mut pairs = Vec::new();
        while !self.eat("}") {
            pairs.push(self.pair()?);
            self.skip_lines()?;
            self.eat(",");
            self.skip_lines()?;
        }
        Ok(ExprKind::Object(pairs))
    }

    fn pair(&mut self) -> Result<(Expr, Expr)> {
        let start = self.at;
        if self.rest().is_empty() {
            return Err(self.unexpected("`}`"));
        }
        if self.rest().starts_with(starts_name) {
            let key = self.key()?;
            self.skip_space()?;
            // `{ var.name = 1 }` could mean the variable or the text. Other dotted keys can only be text.
            if ["var.", "local."].iter().any(|root| self.text[start..].starts_with(root))
                && self.rest().starts_with(['=', ':'])
            {
                return Err(Diagnostic::error(key.span, "this key could be a reference or plain text")
                    .help("put it in (brackets) for its value, or in \"quotes\" for the text"));
            }
            if self.rest().starts_with(['=', ':', '{']) {
                return self.pair_value(key);
            }
            self.at = start;
        }
        let key = self.expression()?;
        self.pair_value(key)
    }

    /// Older files leave out the `=` before a nested object.
    fn pair_value(&mut self, key: Expr) -> Result<(Expr, Expr)> {
        self.skip_space()?;
        if self.peek() != Some('{') && !self.eat(":") {
            self.expect("=")?;
        }
        Ok((key, self.expression()?))
    }

    /// Reads what follows the word `for`, up to the end of the collection.
    pub(super) fn loop_header(&mut self) -> Result<Loop> {
        let first = self.name("a name after `for`")?.text;
        let (key, value) =
            if self.accept(",")? { (Some(first), self.name("a second name")?.text) } else { (None, first) };
        self.expect("in")?;
        Ok(Loop { key, value, collection: self.expression()? })
    }

    fn comprehension(&mut self, close: &str) -> Result<ExprKind> {
        let over = self.loop_header()?;
        self.expect(":")?;
        let mut key = None;
        if close == "}" {
            key = Some(self.expression()?);
            self.expect("=>")?;
        }
        let value = self.expression()?;
        let grouped = key.is_some() && self.accept("...")?;
        let condition = if self.accept("if")? { Some(self.expression()?) } else { None };
        self.expect(close)?;
        Ok(ExprKind::For(Box::new(Comprehension { over, key, value, grouped, condition })))
    }
}
