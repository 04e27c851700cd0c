//! The functions of templates, and the fields and methods of values.

mod builtin;
mod collections;
mod consul;
mod encoding;
mod layout;
mod math;
mod methods;
mod nomad;
mod printf;
mod sockaddr;
mod strings;
mod time;
mod vault;

use std::ops::RangeInclusive;
use std::rc::Rc;

use drover_model::input::{Input, InputAnswer, MissingInput};
use serde_json::Value as Json;

pub(crate) use self::methods::field;
use crate::did_you_mean;
use crate::secrecy::{REASON_WITHHELD, Traced, conceal, holds_secrets, placeholder};
use crate::state::{Message, RenderState};
use crate::value::{Map, UNKNOWN, Value};

type Result<T = Value> = std::result::Result<T, Message>;
type Implementation = fn(&mut Call<'_, '_>) -> Result;

const ANY: usize = usize::MAX;

const TABLES: [&[Function]; 10] = [
    builtin::ALL,
    collections::ALL,
    consul::ALL,
    encoding::ALL,
    math::ALL,
    nomad::ALL,
    sockaddr::ALL,
    strings::ALL,
    time::ALL,
    vault::ALL,
];

/// Functions of consul-template that drover does not have, and why.
const REFUSED: [(&[&str], &str); 4] = [
    (&["plugin"], "it would run a program outside the task"),
    (&["writeToFile"], "give each file a `template` block of its own"),
    (&["connect", "caLeaf", "caRoots"], "it does not support Connect"),
    (
        &["partitions", "peerings", "exportedServices", "importedServices"],
        "it does not read Consul's partitions or peers",
    ),
];

pub(crate) struct Function {
    /// The function's names, separated by spaces.
    names: &'static str,
    arguments: RangeInclusive<usize>,
    pub body: Body,
}

/// A function's implementation, and how it treats absent items.
#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// Reports an absent argument as a missing input.
    Strict(Implementation),
    /// Accepts absent arguments, and is charged for the size of its arguments.
    Lenient(Implementation),
    /// Accepts absent arguments, and costs the same however big its arguments are.
    Shallow(Implementation),
    /// `and` and `or`, which evaluate their arguments only until one has this truth value.
    StopsAt(bool),
    /// `executeTemplate`.
    Include,
}

const fn strict(names: &'static str, arguments: RangeInclusive<usize>, implementation: Implementation) -> Function {
    Function { names, arguments, body: Body::Strict(implementation) }
}

const fn lenient(names: &'static str, arguments: RangeInclusive<usize>, implementation: Implementation) -> Function {
    Function { names, arguments, body: Body::Lenient(implementation) }
}

const fn shallow(names: &'static str, arguments: RangeInclusive<usize>, implementation: Implementation) -> Function {
    Function { names, arguments, body: Body::Shallow(implementation) }
}

pub(crate) fn find(name: &str) -> Result<&'static Function> {
    let all = || TABLES.into_iter().flatten();
    all().find(|function| function.is_called(name)).ok_or_else(|| {
        match REFUSED.iter().find(|(names, _)| names.contains(&name)) {
            Some((_, message)) => format!("drover does not have the function `{name}`: {message}"),
            None => {
                let hint = did_you_mean(name, all().flat_map(|function| function.names.split(' ')));
                format!("drover does not have the function `{name}`{hint}")
            }
        }
    })
}

impl Function {
    fn name(&self) -> &'static str {
        self.names.split(' ').next().unwrap_or_default()
    }

    /// Whether the function exists to put another value in the place of an empty one.
    pub(crate) fn gives_default(&self) -> bool {
        ["sprig_default", "sprig_coalesce", "sprig_ternary"].contains(&self.name())
    }

    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.names.split(' ').any(|own| own == name)
    }

    /// Checks the number of arguments.
    pub(crate) fn check(&self, given: usize) -> Result<()> {
        let wanted = match (*self.arguments.start(), *self.arguments.end()) {
            _ if self.arguments.contains(&given) => return Ok(()),
            (1, 1) => "1 argument".into(),
            (least, ANY) => format!("{least} or more arguments"),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} to {most} arguments"),
        };
        Err(format!("`{}` takes {wanted}, and is given {given}", self.name()))
    }

    pub(crate) fn call(&self, call: Call<'_, '_>) -> Result {
        call.run_body(self.body).map_err(|message| format!("`{}`: {message}", self.name()))
    }
}

/// One call of a function.
pub(crate) struct Call<'c, 'w> {
    state: &'c mut RenderState<'w>,
    /// The arguments, whose number has been checked.
    arguments: Vec<Value>,
    /// For each argument, whether a secret went into it.
    secrets: Vec<bool>,
    line: u32,
}

impl<'c, 'w> Call<'c, 'w> {
    pub(crate) fn new(state: &'c mut RenderState<'w>, arguments: Vec<Traced>, line: u32) -> Self {
        let (arguments, secrets) = arguments.into_iter().map(|argument| (argument.value, argument.is_secret)).unzip();
        Self { state, arguments, secrets, line }
    }

    fn run_body(mut self, body: Body) -> Result {
        let (Body::Strict(implementation) | Body::Lenient(implementation) | Body::Shallow(implementation)) = body
        else {
            return Ok(Value::Nil);
        };
        for argument in &mut self.arguments {
            if let (Value::Absent(missing), Body::Strict(_)) = (&*argument, body) {
                *argument = self.state.record_missing((**missing).clone())?;
            }
        }
        if self.arguments.iter().any(|argument| matches!(argument, Value::Unknown { .. })) {
            return Ok(UNKNOWN);
        } else if matches!(body, Body::Shallow(_)) {
            return implementation(&mut self);
        }
        self.state.charge_bytes(self.arguments.iter().map(|argument| argument.size().bytes).sum())?;
        let value = implementation(&mut self)?;
        self.state.check_size(&value)?;
        self.state.charge_bytes(value.size().bytes)?;
        Ok(value)
    }

    fn wrong_type(&self, position: usize, wanted: &str) -> Message {
        format!("argument {} is {}, where {wanted} is needed", position + 1, self.arguments[position].type_name())
    }

    fn text(&self, position: usize) -> Result<Rc<str>> {
        match self.arguments[position].plain() {
            Value::Text(text) => Ok(text.clone()),
            _ => Err(self.wrong_type(position, "a string")),
        }
    }

    /// A string argument, or the empty string if it is not given.
    fn optional_text(&self, position: usize) -> Result<Rc<str>> {
        if position < self.arguments.len() { self.text(position) } else { Ok("".into()) }
    }

    fn texts<const N: usize>(&self) -> Result<[Rc<str>; N]> {
        let texts = (0..N).map(|position| self.text(position)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|position| texts[position].clone()))
    }

    fn bytes(&self, position: usize) -> Result<&[u8]> {
        self.arguments[position].bytes().ok_or_else(|| self.wrong_type(position, "a string"))
    }

    fn integer(&self, position: usize) -> Result<i128> {
        self.arguments[position].integer().ok_or_else(|| self.wrong_type(position, "a whole number"))
    }

    fn count(&self, position: usize) -> Result<usize> {
        self.integer(position)?.try_into().map_err(|_| format!("argument {} cannot be negative", position + 1))
    }

    fn list(&self, position: usize) -> Result<Rc<[Value]>> {
        match self.arguments[position].plain() {
            Value::List(items, _) => Ok(items.clone()),
            Value::Nil => Ok(Rc::default()),
            _ => Err(self.wrong_type(position, "a list")),
        }
    }

    fn map(&self, position: usize) -> Result<Rc<Map>> {
        match &self.arguments[position] {
            Value::Map(map) => Ok(map.clone()),
            _ => Err(self.wrong_type(position, "a map")),
        }
    }

    /// A string argument for use in a message, or a placeholder if a secret went into it.
    fn shown(&self, position: usize) -> Result<String> {
        Ok(if self.secrets[position] { placeholder(self.line) } else { self.text(position)?.to_string() })
    }

    /// Reads `input`, and makes a value of it with `shape`, which gets `None` if the store has nothing. The input's
    /// name is concealed if a secret went into the first argument.
    fn read(&mut self, input: Input, shape: impl FnOnce(&mut Self, Input, Option<&Json>) -> Result) -> Result {
        let answer = self.state.answer_for(&input)?;
        let is_concealed = self.secrets.first() == Some(&true);
        self.state.has_met_secret |= holds_secrets(&input);
        let input = if is_concealed { conceal(&input, self.line) } else { input };
        let shown = |message: &str| if is_concealed { REASON_WITHHELD } else { message }.to_owned();
        match answer.as_deref() {
            None => Ok(UNKNOWN),
            Some(InputAnswer::Found(json)) => shape(self, input, Some(json)),
            Some(InputAnswer::Absent) => shape(self, input, None),
            Some(InputAnswer::Unreachable(message)) => {
                self.state.record_missing(MissingInput::Unreachable { input, why: shown(message) })
            }
            Some(InputAnswer::Denied(message)) => {
                self.state.record_missing(MissingInput::Denied { input, why: shown(message) })
            }
        }
    }

    /// Like [`Self::read`], for an input that must exist.
    fn require(&mut self, input: Input, shape: impl FnOnce(Input, &Json) -> Result) -> Result {
        self.read(input, |call, input, json| match json {
            Some(json) => shape(input, json),
            None => call.state.record_missing(MissingInput::Absent(input)),
        })
    }

    /// Like [`Self::read`], for a list. An empty list is a missing input only if `safe` is set.
    fn read_list(&mut self, input: Input, safe: bool, shape: impl FnOnce(&Json) -> Vec<Value>) -> Result {
        self.read(input, |call, input, json| match json.map(shape).unwrap_or_default() {
            items if safe && items.is_empty() => call.state.record_missing(MissingInput::Empty(input)),
            items => Ok(Value::list(items)),
        })
    }
}

/// Marks an unknown value as true once it is known, so that the body of its `with` is searched for missing inputs too.
fn true_once_known(value: Value) -> Value {
    if matches!(value, Value::Unknown { .. }) { Value::Unknown { is_true: true } } else { value }
}

fn items_of(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}

fn text_of(json: &Json) -> Value {
    json.as_str().unwrap_or_default().into()
}

fn number_of(json: &Json) -> Value {
    Value::Int(json.as_number().and_then(|number| number.as_i128()).unwrap_or_default())
}

fn sorted_texts(json: &Json) -> Value {
    let mut texts: Vec<_> = items_of(json).filter_map(Json::as_str).collect();
    texts.sort_unstable();
    Value::list(texts)
}
