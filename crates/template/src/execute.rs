//! Walks a template's tree.
//!
//! The walk goes on past a missing input, with an unknown value in its place, so that all of them are found at once.

use std::mem::{replace, take};

use crate::functions::{self, Body, Call, Function};
use crate::secrecy::Traced;
use crate::state::{RenderState, check_bytes};
use crate::syntax::{Branch, Command, Kind, Literal, Node, Operand, Pipeline, Position, Term, Tree};
use crate::value::{UNKNOWN, Value};
use crate::{Error, RenderContext, Rendering};

/// The deepest nesting of blocks, brackets and included templates together.
const DEPTH_MAX: usize = 150;

type Result<T> = std::result::Result<T, Error>;

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

struct Walker<'t, 'w> {
    tree: &'t Tree,
    state: RenderState<'w>,
    variables: Vec<(&'t str, Traced)>,
    output: Vec<u8>,
    depth: usize,
}

pub(crate) fn render(tree: &Tree, dot: Value, context: &mut dyn RenderContext) -> Result<Rendering> {
    let dot = Traced { value: dot, ..Traced::default() };
    let variables = vec![("", dot.clone())];
    let mut walker = Walker { tree, state: RenderState::new(context), variables, output: Vec::new(), depth: 0 };
    let outcome = walker.block(&tree.body, &dot);
    // An error that follows a missing input may be only its consequence.
    if walker.state.is_unanswered {
        Ok(Rendering::Unanswered)
    } else if !walker.state.missing.is_empty() {
        Ok(Rendering::Missing(walker.state.missing.into_iter().collect()))
    } else {
        outcome.map(|_| Rendering::Text(walker.output))
    }
}

impl<'t> Walker<'t, '_> {
    fn step<T>(&mut self, at: Position, walk: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.state.spend(1).map_err(|message| at.error(message))?;
        if self.depth == DEPTH_MAX {
            return Err(at.error(format_args!("templates and blocks are nested deeper than the limit of {DEPTH_MAX}")));
        }
        self.depth += 1;
        let walked = walk(self);
        self.depth -= 1;
        walked
    }

    fn block(&mut self, nodes: &'t [Node], dot: &Traced) -> Result<Flow> {
        let outer = self.variables.len();
        let mut flow = Flow::Next;
        for node in nodes {
            flow = self.step(node.at, |walker| walker.node(node, dot))?;
            if flow != Flow::Next {
                break;
            }
        }
        self.variables.truncate(outer);
        Ok(flow)
    }

    fn node(&mut self, &Node { at, ref kind }: &'t Node, dot: &Traced) -> Result<Flow> {
        let outer = self.variables.len();
        let flow = match kind {
            Kind::Text(text) => self.write(at, text.as_bytes()),
            Kind::Action(pipeline) if pipeline.targets.is_empty() => {
                return self.pipeline(pipeline, dot).and_then(|result| self.print(at, &result));
            }
            Kind::Action(pipeline) => return self.pipeline(pipeline, dot).map(|_| Flow::Next),
            Kind::Choice { branches, otherwise } => self.choose(branches, otherwise, dot),
            Kind::Range { over, body, otherwise } => self.range(at, over, body, otherwise, dot),
            Kind::Include { name, dot: pipeline } => {
                let dot = pipeline.as_ref().map_or(Ok(Traced::default()), |pipeline| self.pipeline(pipeline, dot))?;
                self.include(at, name, dot)
            }
            Kind::Break => Ok(Flow::Break),
            Kind::Continue => Ok(Flow::Continue),
        };
        self.variables.truncate(outer);
        flow
    }

    fn write(&mut self, at: Position, bytes: &[u8]) -> Result<Flow> {
        check_bytes(self.output.len() + bytes.len())
            .and_then(|()| self.state.charge_bytes(bytes.len()))
            .map_err(|message| at.error(message))?;
        self.output.extend(bytes);
        Ok(Flow::Next)
    }

    fn print(&mut self, at: Position, Traced { value, unset, .. }: &Traced) -> Result<Flow> {
        if let Some(name) = unset {
            return Err(
                at.error(format_args!("it prints {name:?}, which is not set; `envOrDefault` gives it a default"))
            );
        }
        match value {
            Value::Absent(missing) => {
                self.state.record_missing((**missing).clone()).map(|_| Flow::Next).map_err(|message| at.error(message))
            }
            Value::Unknown { .. } => Ok(Flow::Next),
            Value::Nil => self.write(at, b"<no value>"),
            _ if let Some(bytes) = value.bytes() => self.write(at, bytes),
            _ => self.write(at, value.to_string().as_bytes()),
        }
    }

    fn choose(&mut self, branches: &'t [Branch], otherwise: &'t [Node], dot: &Traced) -> Result<Flow> {
        for Branch { sets_dot, test, body } in branches {
            match self.pipeline(test, dot)? {
                found if found.value.is_true() => return self.block(body, if *sets_dot { &found } else { dot }),
                Traced { value: Value::Unknown { .. }, .. } => return Ok(Flow::Next),
                _ => {}
            }
        }
        self.block(otherwise, dot)
    }

    fn range(
        &mut self,
        at: Position,
        over: &'t Pipeline,
        body: &'t [Node],
        otherwise: &'t [Node],
        dot: &Traced,
    ) -> Result<Flow> {
        let Traced { value, is_secret, .. } = self.pipeline(over, dot)?;
        let iterations: Box<dyn Iterator<Item = (Value, Value)>> = match &value {
            Value::Unknown { .. } => return Ok(Flow::Next),
            Value::Nil | Value::Absent(_) => Box::new(std::iter::empty()),
            Value::Int(count) => Box::new((0..*count).map(|index| (index.into(), index.into()))),
            Value::List(items, _) => Box::new((0..).map(Value::Int).zip(items.iter().cloned())),
            Value::Map(map) if !map.is_record() => {
                Box::new(map.entries().iter().map(|(key, entry)| (Value::Text(key.clone()), entry.clone())))
            }
            other => return Err(at.error(format_args!("`range` cannot go over {}", other.type_name()))),
        };
        let mut iterations = iterations.peekable();
        if iterations.peek().is_none() {
            return self.block(otherwise, dot);
        }
        for (key, item) in iterations {
            let [key, item] = [key, item].map(|value| Traced { value, is_secret, unset: None });
            for (name, value) in over.targets.iter().rev().zip([item.clone(), key]) {
                self.assign(name, value);
            }
            if self.step(at, |walker| walker.block(body, &item))? == Flow::Break {
                break;
            }
        }
        Ok(Flow::Next)
    }

    fn include(&mut self, at: Position, name: &str, dot: Traced) -> Result<Flow> {
        let body = self.tree.defined.get(name).ok_or_else(|| at.error("no template of that name is defined"))?;
        let outer = replace(&mut self.variables, vec![("", dot.clone())]);
        self.block(body, &dot)?;
        self.variables = outer;
        Ok(Flow::Next)
    }

    fn assign(&mut self, name: &str, value: Traced) {
        if let Some((_, slot)) = self.variables.iter_mut().rfind(|(other, _)| *other == name) {
            *slot = value;
        }
    }

    /// Evaluates a value, and records what went into it.
    fn trace(&mut self, evaluate: impl FnOnce(&mut Self) -> Result<Value>) -> Result<Traced> {
        let outer = take(&mut self.state.has_met_secret);
        let value = evaluate(self)?;
        let unset = self.state.unset.take().filter(|_| value.bytes().is_some());
        let traced = Traced { value, is_secret: self.state.has_met_secret, unset };
        self.state.has_met_secret |= outer;
        Ok(traced)
    }

    /// Unwraps a stored value, marking the current pipeline as secret if the value is.
    fn untrace(&mut self, Traced { value, is_secret, unset }: Traced) -> Value {
        self.state.has_met_secret |= is_secret;
        self.state.unset = unset;
        value
    }

    fn pipeline(&mut self, pipeline: &'t Pipeline, dot: &Traced) -> Result<Traced> {
        let mut piped = None;
        for Command { head, arguments } in &pipeline.commands {
            piped = Some(self.operand(head, arguments, piped, dot)?);
        }
        let value = piped.unwrap_or_default();
        for name in &pipeline.targets {
            if pipeline.declares {
                self.variables.push((name, value.clone()))
            } else {
                self.assign(name, value.clone())
            }
        }
        Ok(value)
    }

    fn operand(
        &mut self,
        operand: &'t Operand,
        arguments: &'t [Operand],
        piped: Option<Traced>,
        dot: &Traced,
    ) -> Result<Traced> {
        let Operand { at, term, fields } = operand;
        let evaluate = |walker: &mut Self| {
            walker.state.has_met_secret |= piped.as_ref().is_some_and(|piped| piped.is_secret);
            let Some((last, path)) = fields.split_last() else { return walker.term(*at, term, arguments, piped, dot) };
            let mut value = walker.term(*at, term, &[], None, dot)?;
            for name in path {
                value = walker.field(*at, &value, name, Vec::new())?;
            }
            let arguments = walker.arguments(arguments, piped, dot)?;
            walker.field(*at, &value, last, arguments)
        };
        self.step(*at, |walker| walker.trace(evaluate))
    }

    fn field(&mut self, at: Position, of: &Value, name: &str, arguments: Vec<Traced>) -> Result<Value> {
        functions::field(of, name, Call::new(&mut self.state, arguments, at.line)).map_err(|message| at.error(message))
    }

    fn arguments(&mut self, operands: &'t [Operand], piped: Option<Traced>, dot: &Traced) -> Result<Vec<Traced>> {
        operands.iter().map(|operand| self.operand(operand, &[], None, dot)).chain(piped.map(Ok)).collect()
    }

    fn term(
        &mut self,
        at: Position,
        term: &'t Term,
        arguments: &'t [Operand],
        piped: Option<Traced>,
        dot: &Traced,
    ) -> Result<Value> {
        Ok(match term {
            Term::Literal(Literal::Nil) => Value::Nil,
            Term::Literal(Literal::Bool(flag)) => Value::Bool(*flag),
            Term::Literal(Literal::Int(number)) => Value::Int(*number),
            Term::Literal(Literal::Float(number)) => Value::Float(*number),
            Term::Literal(Literal::Bytes(bytes)) => {
                self.state.charge_bytes(bytes.len()).map_err(|message| at.error(message))?;
                bytes.clone().into()
            }
            Term::Dot => self.untrace(dot.clone()),
            Term::Variable(name) => {
                let found = self.variables.iter().rfind(|(other, _)| other == name);
                self.untrace(found.map(|(_, value)| value.clone()).unwrap_or_default())
            }
            Term::Group(pipeline) => {
                let result = self.pipeline(pipeline, dot)?;
                self.untrace(result)
            }
            Term::Function(function) => self.call(at, function, arguments, piped, dot)?,
        })
    }

    fn call(
        &mut self,
        at: Position,
        function: &Function,
        operands: &'t [Operand],
        piped: Option<Traced>,
        dot: &Traced,
    ) -> Result<Value> {
        match function.body {
            Body::StopsAt(truth) => {
                let mut last = Traced::default();
                for operand in operands {
                    last = self.operand(operand, &[], None, dot)?;
                    if matches!(last.value, Value::Unknown { .. }) {
                        return Ok(UNKNOWN);
                    } else if last.value.is_true() == truth {
                        return Ok(self.untrace(last));
                    }
                }
                Ok(self.untrace(piped.unwrap_or(last)))
            }
            Body::Include => {
                let mut arguments = self.arguments(operands, piped, dot)?.into_iter();
                let name = arguments.next().unwrap_or_default();
                let outer = take(&mut self.output);
                let before = self.state.missing.len();
                self.include(at, &name.value.to_string(), arguments.next().unwrap_or_default())?;
                let text = replace(&mut self.output, outer);
                Ok(if self.state.is_unanswered || self.state.missing.len() > before { UNKNOWN } else { text.into() })
            }
            _ => {
                let arguments = self.arguments(operands, piped, dot)?;
                if !function.gives_default() {
                    self.state.unset = arguments.iter().find_map(|argument| argument.unset.clone());
                }
                function.call(Call::new(&mut self.state, arguments, at.line)).map_err(|message| at.error(message))
            }
        }
    }
}
