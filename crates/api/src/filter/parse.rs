//! Reads a filter's text.

use std::str::FromStr;

use super::{Filter, FilterError, Selector, Test};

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
        let filter = parser.either()?;
        if parser.rest.is_empty() { Ok(filter) } else { Err(parser.expected("`and`, `or` or the end")) }
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    /// It never starts with white space.
    rest: &'a str,
    depth: usize,
    loops: usize,
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || "_-./".contains(c)
}

fn negated(filter: Filter, not: bool) -> Filter {
    if not { Filter::Not(Box::new(filter)) } else { filter }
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
    fn takes(&mut self, token: &str) -> bool {
        let goes_on = |rest: &str| token.ends_with(is_in_word) && rest.starts_with(is_in_word);
        let found = self.rest.strip_prefix(token).is_some_and(|rest| !goes_on(rest));
        self.advance(if found { token.len() } else { 0 });
        found
    }

    fn require(&mut self, token: &'static str) -> Result<()> {
        if self.takes(token) { Ok(()) } else { Err(self.expected(token)) }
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
        while self.takes("[") {
            selector.push(self.value()?);
            self.require("]")?;
            if self.rest.starts_with('.') {
                selector.extend(steps(self.word("a field")?));
            }
        }
        Ok(selector)
    }

    fn series(&mut self, joint: &str, part: fn(&mut Self) -> Result<Filter>) -> Result<Vec<Filter>> {
        let mut parts = vec![part(self)?];
        while self.takes(joint) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn either(&mut self) -> Result<Filter> {
        self.series("or", |parser| parser.series("and", Self::term).map(Filter::All)).map(Filter::Any)
    }

    fn term(&mut self) -> Result<Filter> {
        if self.depth == DEPTH_MAX {
            return Err(FilterError::TooLarge(DEPTH_MAX, "levels"));
        }
        let mut inner = Self { depth: self.depth + 1, ..*self };
        let term = if inner.takes("not") {
            negated(inner.term()?, true)
        } else if inner.takes("(") {
            inner.either().and_then(|filter| inner.require(")").map(|()| filter))?
        } else if inner.takes("any") {
            inner.members(false)?
        } else if inner.takes("all") {
            inner.members(true)?
        } else {
            inner.test()?
        };
        self.rest = inner.rest;
        Ok(term)
    }

    /// All pass when none fails.
    fn members(&mut self, all: bool) -> Result<Filter> {
        self.loops += 1;
        if self.loops > LOOPS_MAX {
            return Err(FilterError::TooLarge(LOOPS_MAX, "levels of `any` and `all`"));
        }
        let of = self.selector()?;
        self.require("as")?;
        let mut names = vec![self.word("a name")?.to_owned()];
        if self.takes(",") {
            names.push(self.word("a name")?.to_owned());
        }
        self.require("{")?;
        let test = Box::new(negated(self.either()?, all));
        self.require("}")?;
        Ok(negated(Filter::Some { of, names, test }, all))
    }

    fn test(&mut self) -> Result<Filter> {
        let mut ahead = *self;
        let (value, not) = (ahead.value(), ahead.takes("not"));
        if let (Ok(value), true) = (value, ahead.takes("in")) {
            *self = ahead;
            return Ok(negated(Filter::Test(self.selector()?, Test::Contains(value)), not));
        }
        let selector = self.selector()?;
        let (is, unequal) = (self.takes("is"), self.takes("!="));
        let not = unequal || self.takes("not");
        let test = match (is, unequal) {
            (true, _) if self.takes("empty") => Test::Empty,
            (true, _) if self.takes("nil") => Test::Nil,
            (true, _) => return Err(self.expected("`empty` or `nil`")),
            _ if unequal || self.takes("==") => Test::Equals(self.value()?),
            _ if self.takes("contains") => Test::Contains(self.value()?),
            _ if self.takes("matches") => Test::Matches(drover_regex::compile(&self.value()?, &[PATTERN_BYTES_MAX])?.0),
            _ => return Err(self.expected("an operator: ==, !=, contains, in, matches or is")),
        };
        Ok(negated(Filter::Test(selector, test), not))
    }
}
