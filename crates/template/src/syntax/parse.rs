//! Parses tokens into a tree, finding every error that can be seen without rendering.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};

use super::lex::{Lexer, Token};
use super::{Branch, Command, Kind, Literal, Node, Operand, Pipeline, Position, Term, Tree};
use crate::{BYTES_MAX, Error, did_you_mean, functions};

const NESTING_MAX: usize = 50;
const VARIABLES_MAX: usize = 2000;

type Result<T> = std::result::Result<T, Error>;

/// What ends a run of nodes. The rest of an `else` action has not been read.
#[derive(PartialEq)]
enum Ending {
    Text,
    End,
    Else,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    /// The next token, and where it is.
    token: Token<'a>,
    at: Position,
    variables: Vec<&'a str>,
    defined: BTreeMap<String, Vec<Node>>,
    included: Vec<(Position, String)>,
    functions: BTreeSet<String>,
    depth: usize,
    in_range: bool,
}

pub(crate) fn parse(text: &str, left: &str, right: &str) -> Result<Tree> {
    let mut lexer = Lexer::new(text, left, right);
    let (at, token) = lexer.next()?;
    if text.len() > BYTES_MAX {
        return Err(at.error(format_args!("the template is over the limit of {} MiB", BYTES_MAX >> 20)));
    }
    let mut parser = Parser {
        lexer,
        token,
        at,
        variables: vec![""],
        defined: BTreeMap::new(),
        included: Vec::new(),
        functions: BTreeSet::new(),
        depth: 0,
        in_range: false,
    };
    let (body, ending, at) = parser.nodes()?;
    if ending != Ending::Text {
        return Err(at.error("there is no open `if`, `range`, `with` or `define` for this to belong to"));
    }
    match parser.included.iter().find(|(_, name)| !parser.defined.contains_key(name)) {
        Some((at, name)) => Err(at.error(format_args!("no template {name:?} is defined"))),
        None => Ok(Tree { body, defined: parser.defined, functions: parser.functions }),
    }
}

impl<'a> Parser<'a> {
    fn advance(&mut self) -> Result<Token<'a>> {
        let (at, token) = self.lexer.next()?;
        self.at = at;
        Ok(replace(&mut self.token, token))
    }

    fn accept(&mut self, token: Token<'_>) -> Result<bool> {
        if self.token == token { self.advance().map(|_| true) } else { Ok(false) }
    }

    fn close(&mut self) -> Result<()> {
        if self.accept(Token::Close)? { Ok(()) } else { Err(self.at.error("expected the end of the action here")) }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == NESTING_MAX {
            return Err(self.at.error(format_args!("this is nested deeper than the limit of {NESTING_MAX}")));
        }
        self.depth += 1;
        let read = read(self);
        self.depth -= 1;
        read
    }

    fn nodes(&mut self) -> Result<(Vec<Node>, Ending, Position)> {
        let mut nodes = Vec::new();
        loop {
            let at = self.at;
            let kind = match self.advance()? {
                Token::End => return Ok((nodes, Ending::Text, at)),
                Token::Text(text) => Some(Kind::Text(text.into())),
                _ if self.accept(Token::Word("end"))? => return self.close().map(|()| (nodes, Ending::End, at)),
                _ if self.accept(Token::Word("else"))? => return Ok((nodes, Ending::Else, at)),
                _ => self.action(at)?,
            };
            nodes.extend(kind.map(|kind| Node { at, kind }));
        }
    }

    /// The body of the block that opens `at`, and whether an `else` follows.
    fn body(&mut self, at: Position) -> Result<(Vec<Node>, bool)> {
        self.close()?;
        let outer = self.variables.len();
        let (body, ending, _) = self.nested(Self::nodes)?;
        self.variables.truncate(outer);
        if ending == Ending::Text {
            Err(at.error("this block has no `end`"))
        } else {
            Ok((body, ending == Ending::Else))
        }
    }

    fn last_body(&mut self, at: Position) -> Result<Vec<Node>> {
        match self.body(at)? {
            (body, false) => Ok(body),
            (_, true) => Err(self.at.error("expected `end`, and found an `else`")),
        }
    }

    fn action(&mut self, at: Position) -> Result<Option<Kind>> {
        const KEYWORDS: [&str; 8] = ["if", "with", "range", "define", "block", "template", "break", "continue"];

        let Some(keyword) = KEYWORDS.into_iter().find(|word| self.token == Token::Word(word)) else {
            let pipeline = self.pipeline(1)?;
            return self.close().map(|()| Some(Kind::Action(pipeline)));
        };
        self.advance()?;
        let outer = self.variables.len();
        let kind = match keyword {
            "if" | "with" => self.choice(at, keyword == "with")?,
            "range" => self.range(at)?,
            "define" => return self.name().and_then(|name| self.define(at, name)).map(|()| None),
            "block" | "template" => self.include(at, keyword == "block")?,
            _ if !self.in_range => return Err(at.error(format_args!("`{keyword}` is not inside a `range`"))),
            _ => self.close().map(|()| if keyword == "break" { Kind::Break } else { Kind::Continue })?,
        };
        self.variables.truncate(outer);
        Ok(Some(kind))
    }

    fn choice(&mut self, at: Position, mut sets_dot: bool) -> Result<Kind> {
        let mut branches = Vec::new();
        loop {
            let test = self.pipeline(1)?;
            let (body, has_else) = self.body(at)?;
            branches.push(Branch { sets_dot, test, body });
            sets_dot = has_else && self.accept(Token::Word("with"))?;
            let is_chained = sets_dot || (has_else && self.accept(Token::Word("if"))?);
            if !is_chained {
                return Ok(Kind::Choice {
                    branches,
                    otherwise: if has_else { self.last_body(at)? } else { Vec::new() },
                });
            }
        }
    }

    fn range(&mut self, at: Position) -> Result<Kind> {
        let over = self.pipeline(2)?;
        let was_in_range = replace(&mut self.in_range, true);
        let (body, has_else) = self.body(at)?;
        self.in_range = was_in_range;
        let otherwise = if !has_else {
            Vec::new()
        } else if self.accept(Token::Word("if"))? {
            vec![Node { at, kind: self.nested(|parser| parser.choice(at, false))? }]
        } else {
            self.last_body(at)?
        };
        Ok(Kind::Range { over, body, otherwise })
    }

    fn name(&mut self) -> Result<String> {
        let at = self.at;
        match self.advance()? {
            Token::Literal(Literal::Bytes(name)) => Ok(String::from_utf8_lossy(&name).into()),
            _ => Err(at.error("expected a template's name, in quotes")),
        }
    }

    fn define(&mut self, at: Position, name: String) -> Result<()> {
        let outer_variables = replace(&mut self.variables, vec![""]);
        let was_in_range = take(&mut self.in_range);
        let body = self.last_body(at)?;
        self.variables = outer_variables;
        self.in_range = was_in_range;
        let is_blank =
            |body: &[Node]| body.iter().all(|node| matches!(&node.kind, Kind::Text(text) if text.trim().is_empty()));
        match self.defined.get(&name) {
            Some(earlier) if !is_blank(earlier) && !is_blank(&body) => {
                return Err(at.error(format_args!("the template {name:?} is defined twice")));
            }
            Some(earlier) if !is_blank(earlier) => {}
            _ => {
                self.defined.insert(name, body);
            }
        }
        Ok(())
    }

    fn include(&mut self, at: Position, defines: bool) -> Result<Kind> {
        let name = self.name()?;
        let dot = if self.token == Token::Close { None } else { Some(self.pipeline(0)?) };
        if defines { self.define(at, name.clone()) } else { self.close() }?;
        self.included.push((at, name.clone()));
        Ok(Kind::Include { name, dot })
    }

    fn pipeline(&mut self, targets_max: usize) -> Result<Pipeline> {
        let at = self.at;
        let mut targets = Vec::new();
        let mut declares = false;
        let mut head = None;
        while let Token::Variable(name) = self.token {
            self.advance()?;
            if !matches!(self.token, Token::Punctuation("," | ":=" | "=")) && targets.is_empty() {
                head = Some(self.known(at, name).and_then(|term| self.with_fields(at, term))?);
                break;
            }
            targets.push(name);
            declares = self.accept(Token::Punctuation(":="))?;
            if declares || self.accept(Token::Punctuation("="))? {
                break;
            } else if targets.len() == targets_max || !self.accept(Token::Punctuation(","))? {
                return Err(at.error("expected `:=` after the variable, or after two in a `range`"));
            }
        }
        let mut commands = vec![self.command(head, false)?];
        while self.accept(Token::Punctuation("|"))? {
            commands.push(self.command(None, true)?);
        }
        for &name in &targets {
            if declares {
                self.variables.push(name);
            } else {
                self.known(at, name)?;
            }
        }
        if self.variables.len() > VARIABLES_MAX {
            return Err(at.error(format_args!("there are more variables than the limit of {VARIABLES_MAX}")));
        }
        Ok(Pipeline { targets: targets.into_iter().map(String::from).collect(), declares, commands })
    }

    fn command(&mut self, head: Option<Operand>, is_piped: bool) -> Result<Command> {
        let head = head.map_or_else(|| self.operand(), Ok)?;
        let mut arguments = Vec::new();
        while !matches!(self.token, Token::Close | Token::Punctuation("|" | ")")) {
            arguments.push(self.operand().and_then(|operand| check_call(&operand, 0).map(|()| operand))?);
        }
        check_call(&head, arguments.len() + usize::from(is_piped))?;
        Ok(Command { head, arguments })
    }

    fn operand(&mut self) -> Result<Operand> {
        let at = self.at;
        if let Token::Field(_, touches) = &mut self.token {
            *touches = true;
            return self.with_fields(at, Term::Dot);
        }
        let term = match self.advance()? {
            Token::Literal(literal) => Term::Literal(literal),
            Token::Punctuation(".") => Term::Dot,
            Token::Variable(name) => self.known(at, name)?,
            Token::Word(name) => {
                self.functions.insert(name.into());
                Term::Function(functions::find(name).map_err(|message| at.error(message))?)
            }
            Token::Punctuation("(") => {
                let pipeline = self.nested(|parser| parser.pipeline(1))?;
                self.accept(Token::Punctuation(")"))?
                    .then_some(Term::Group(pipeline))
                    .ok_or(at.error("this `(` is never closed"))?
            }
            _ => return Err(at.error("expected a value here")),
        };
        self.with_fields(at, term)
    }

    fn with_fields(&mut self, at: Position, term: Term) -> Result<Operand> {
        let mut fields = Vec::new();
        while let Token::Field(name, true) = self.token {
            fields.push(name.to_owned());
            self.advance()?;
        }
        Ok(Operand { at, term, fields })
    }

    fn known(&self, at: Position, name: &str) -> Result<Term> {
        if self.variables.contains(&name) {
            return Ok(Term::Variable(name.into()));
        }
        let hint = did_you_mean(name, self.variables.iter().copied().filter(|name| !name.is_empty()));
        Err(at.error(format_args!("the variable ${name} is not declared here{hint}")))
    }
}

/// Checks that `operand` can take this many arguments. If it has fields they go to the last, which may be a method.
fn check_call(operand: &Operand, arguments: usize) -> Result<()> {
    let arguments = if operand.fields.is_empty() { arguments } else { 0 };
    match operand.term {
        Term::Function(function) => function.check(arguments).map_err(|message| operand.at.error(message)),
        _ if arguments > 0 => Err(operand.at.error("this is not a function, so it takes no arguments")),
        _ => Ok(()),
    }
}
