//! Reads a filter's text.

use std::str::FromStr;

use super::{Expression, Filter, FilterError, Selector, Test};

const BYTES_MAX: usize = 8 << 10;
const DEPTH_MAX: usize = 32;
/// Each `any` or `all` within another multiplies the work.
const LOOPS_MAX: usize = 3;
const PATTERN_BYTES_MAX: usize = 256 << 10;

type Result<T> = std::result::Result<T, FilterError>;

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > BYTES_MAX {
            return Err(FilterError::TooLarge(BYTES_MAX, "bytes"));
        }
        let mut parser = Parser { rest: text.trim(), depth: 0, loops: 0 };
        let filter = parser.expression()?;
        if parser.rest.is_empty() { Ok(Self(filter)) } else { Err(parser.expected("`and`, `or` or the end")) }
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    /// The text still to read. It never starts with white space.
    rest: &'a str,
    depth: usize,
    loops: usize,
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || "_-./".contains(c)
}

fn negated(filter: Expression, not: bool) -> Expression {
    if not { Expression::Not(Box::new(filter)) } else { filter }
}

impl<'a> Parser<'a> {
    fn expected(&self, expected: &'static str) -> FilterError {
        FilterError::Syntax { expected, found: self.rest.chars().take(20).collect() }
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        taken
    }

    /// Takes a sign or a whole word, if it comes next.
    fn eat(&mut self, token: &str) -> bool {
        let goes_on = |rest: &str| token.ends_with(is_in_word) && rest.starts_with(is_in_word);
        let found = self.rest.strip_prefix(token).is_some_and(|rest| !goes_on(rest));
        self.advance(if found { token.len() } else { 0 });
        found
    }

    fn require(&mut self, token: &'static str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn word(&mut self, expected: &'static str) -> Result<&'a str> {
        match self.rest.find(|c| !is_in_word(c)).unwrap_or(self.rest.len()) {
            0 => Err(self.expected(expected)),
            length => Ok(self.advance(length)),
        }
    }

    fn value(&mut self) -> Result<String> {
        let mut quoted = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        if let Some((raw, _)) = self.rest.strip_prefix('`').and_then(|rest| rest.split_once('`')) {
            self.advance(raw.len() + 2);
            Ok(raw.to_owned())
        } else if let Some(Ok(text)) = quoted.next() {
            self.advance(quoted.byte_offset());
            Ok(text)
        } else {
            self.word("a value").map(str::to_owned)
        }
    }

    fn selector(&mut self) -> Result<Selector> {
        let steps = |word: &'a str| word.trim_matches('.').split('.').map(str::to_owned);
        let mut selector: Selector = steps(self.word("a field")?).collect();
        while self.eat("[") {
            selector.push(self.value()?);
            self.require("]")?;
            if self.rest.starts_with('.') {
                selector.extend(steps(self.word("a field")?));
            }
        }
        Ok(selector)
    }

    fn series(&mut self, joint: &str, part: fn(&mut Self) -> Result<Expression>) -> Result<Vec<Expression>> {
        let mut parts = vec![part(self)?];
        while self.eat(joint) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn expression(&mut self) -> Result<Expression> {
        self.series("or", |parser| parser.series("and", Self::term).map(Expression::And)).map(Expression::Or)
    }

    fn term(&mut self) -> Result<Expression> {
        if self.depth == DEPTH_MAX {
            return Err(FilterError::TooLarge(DEPTH_MAX, "levels"));
        }
        let mut inner = Self { depth: self.depth + 1, ..*self };
        let term = if inner.eat("not") {
            negated(inner.term()?, true)
        } else if inner.eat("(") {
            inner.expression().and_then(|filter| inner.require(")").map(|()| filter))?
        } else if inner.eat("any") {
            inner.quantifier(false)?
        } else if inner.eat("all") {
            inner.quantifier(true)?
        } else {
            inner.test()?
        };
        self.rest = inner.rest;
        Ok(term)
    }

    /// Reads `any` or `all`. `all` becomes "not any fails".
    fn quantifier(&mut self, all: bool) -> Result<Expression> {
        self.loops += 1;
        if self.loops > LOOPS_MAX {
            return Err(FilterError::TooLarge(LOOPS_MAX, "levels of `any` and `all`"));
        }
        let of = self.selector()?;
        self.require("as")?;
        let mut names = vec![self.word("a name")?.to_owned()];
        if self.eat(",") {
            names.push(self.word("a name")?.to_owned());
        }
        self.require("{")?;
        let test = Box::new(negated(self.expression()?, all));
        self.require("}")?;
        Ok(negated(Expression::Any { of, names, test }, all))
    }

    fn test(&mut self) -> Result<Expression> {
        let mut ahead = *self;
        let value = ahead.value();
        let not = ahead.eat("not");
        if let Ok(value) = value
            && ahead.eat("in")
        {
            *self = ahead;
            return Ok(negated(Expression::Test(self.selector()?, Test::Contains(value)), not));
        }
        let selector = self.selector()?;
        let is = self.eat("is");
        let unequal = self.eat("!=");
        let not = unequal || self.eat("not");
        let test = match (is, unequal) {
            (true, _) if self.eat("empty") => Test::Empty,
            (true, _) if self.eat("nil") => Test::Nil,
            (true, _) => return Err(self.expected("`empty` or `nil`")),
            _ if unequal || self.eat("==") => Test::Equals(self.value()?),
            _ if self.eat("contains") => Test::Contains(self.value()?),
            _ if self.eat("matches") => Test::Matches(drover_regex::compile(&self.value()?, &[PATTERN_BYTES_MAX])?.0),
            _ => return Err(self.expected("an operator: ==, !=, contains, in, matches or is")),
        };
        Ok(negated(Expression::Test(selector, test), not))
    }
}
