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
use crate::run::{Fault, Run};
use crate::secrecy::{REASON_WITHHELD, Traced, conceal, holds_secrets, stand_in};
use crate::value::{Map, UNKNOWN, Value};

type Result<T = Value> = std::result::Result<T, Fault>;
type Work = fn(&mut Call<'_, '_>) -> Result;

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
    /// With spaces between them, where there are several.
    names: &'static str,
    arguments: RangeInclusive<usize>,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// To give it an absent item is to miss that item.
    Uses(Work),
    /// It takes absent items as they are, and looks through its arguments.
    Tests(Work),
    /// It takes absent items as they are, and costs the same however big its arguments are.
    Peeks(Work),
    /// `and` and `or`, which work out their arguments only until one has this truth.
    StopsAt(bool),
    Include,
}

const fn uses(names: &'static str, arguments: RangeInclusive<usize>, work: Work) -> Function {
    Function { names, arguments, body: Body::Uses(work) }
}

const fn tests(names: &'static str, arguments: RangeInclusive<usize>, work: Work) -> Function {
    Function { names, arguments, body: Body::Tests(work) }
}

const fn peeks(names: &'static str, arguments: RangeInclusive<usize>, work: Work) -> Function {
    Function { names, arguments, body: Body::Peeks(work) }
}

pub(crate) fn find(name: &str) -> Result<&'static Function> {
    let all = || TABLES.into_iter().flatten();
    all().find(|function| function.is_called(name)).ok_or_else(|| {
        match REFUSED.iter().find(|(names, _)| names.contains(&name)) {
            Some((_, why)) => format!("drover does not have the function `{name}`: {why}"),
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

    fn is_called(&self, name: &str) -> bool {
        self.names.split(' ').any(|own| own == name)
    }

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
        call.make(self.body).map_err(|why| format!("`{}`: {why}", self.name()))
    }
}

pub(crate) struct Call<'c, 'w> {
    run: &'c mut Run<'w>,
    /// There are as many as the function takes.
    arguments: Vec<Value>,
    /// For each of them, whether a secret has gone into it.
    secrets: Vec<bool>,
    line: u32,
}

impl<'c, 'w> Call<'c, 'w> {
    pub(crate) fn new(run: &'c mut Run<'w>, arguments: Vec<Traced>, line: u32) -> Self {
        let (arguments, secrets) = arguments.into_iter().map(|it| (it.value, it.is_secret)).unzip();
        Self { run, arguments, secrets, line }
    }

    fn make(mut self, body: Body) -> Result {
        let (Body::Uses(work) | Body::Tests(work) | Body::Peeks(work)) = body else { return Ok(Value::Nil) };
        for argument in &mut self.arguments {
            if let (Value::Absent(missing), Body::Uses(_)) = (&*argument, body) {
                *argument = self.run.miss((**missing).clone())?;
            }
        }
        if self.arguments.iter().any(|argument| matches!(argument, Value::Unknown { .. })) {
            return Ok(UNKNOWN);
        } else if matches!(body, Body::Peeks(_)) {
            return work(&mut self);
        }
        self.run.afford(self.arguments.iter().map(|argument| argument.bulk().bytes).sum())?;
        let value = work(&mut self)?;
        self.run.admit(&value)?;
        self.run.afford(value.bulk().bytes)?;
        Ok(value)
    }

    fn wrong(&self, position: usize, wanted: &str) -> Fault {
        format!("argument {} is {}, where {wanted} is needed", position + 1, self.arguments[position].sort())
    }

    fn text(&self, position: usize) -> Result<Rc<str>> {
        match self.arguments[position].plain() {
            Value::Text(text) => Ok(text.clone()),
            _ => Err(self.wrong(position, "a string")),
        }
    }

    /// The empty string if it is not given.
    fn optional_text(&self, position: usize) -> Result<Rc<str>> {
        if position < self.arguments.len() { self.text(position) } else { Ok("".into()) }
    }

    fn texts<const N: usize>(&self) -> Result<[Rc<str>; N]> {
        let texts = (0..N).map(|position| self.text(position)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|position| texts[position].clone()))
    }

    fn bytes(&self, position: usize) -> Result<&[u8]> {
        self.arguments[position].bytes().ok_or_else(|| self.wrong(position, "a string"))
    }

    fn whole(&self, position: usize) -> Result<i128> {
        self.arguments[position].whole().ok_or_else(|| self.wrong(position, "a whole number"))
    }

    fn count(&self, position: usize) -> Result<usize> {
        self.whole(position)?.try_into().map_err(|_| format!("argument {} cannot be negative", position + 1))
    }

    fn list(&self, position: usize) -> Result<Rc<[Value]>> {
        match self.arguments[position].plain() {
            Value::List(items, _) => Ok(items.clone()),
            Value::Nil => Ok(Rc::default()),
            _ => Err(self.wrong(position, "a list")),
        }
    }

    fn map(&self, position: usize) -> Result<Rc<Map>> {
        match &self.arguments[position] {
            Value::Map(map) => Ok(map.clone()),
            _ => Err(self.wrong(position, "a map")),
        }
    }

    /// A string argument, as it may be said in a message.
    fn shown(&self, position: usize) -> Result<String> {
        Ok(if self.secrets[position] { stand_in(self.line) } else { self.text(position)?.to_string() })
    }

    /// Makes a value of what the store has for `input`, which is `None` if it has nothing. Its name is taken
    /// to come from the first argument.
    fn read(&mut self, input: Input, shape: impl FnOnce(&mut Self, Input, Option<&Json>) -> Result) -> Result {
        let (answer, is_concealed) = (self.run.ask(&input)?, self.secrets.first() == Some(&true));
        self.run.has_met_secret |= holds_secrets(&input);
        let input = if is_concealed { conceal(&input, self.line) } else { input };
        let shown = |why: &str| if is_concealed { REASON_WITHHELD } else { why }.to_owned();
        match answer.as_deref() {
            None => Ok(UNKNOWN),
            Some(InputAnswer::Found(json)) => shape(self, input, Some(json)),
            Some(InputAnswer::Absent) => shape(self, input, None),
            Some(InputAnswer::Unreachable(why)) => self.run.miss(MissingInput::Unreachable { input, why: shown(why) }),
            Some(InputAnswer::Denied(why)) => self.run.miss(MissingInput::Denied { input, why: shown(why) }),
        }
    }

    /// The same for an input that must exist.
    fn require(&mut self, input: Input, shape: impl FnOnce(Input, &Json) -> Result) -> Result {
        self.read(input, |call, input, json| match json {
            Some(json) => shape(input, json),
            None => call.run.miss(MissingInput::Absent(input)),
        })
    }

    /// The same for a list, which is only missing if it is empty and must be `safe`.
    fn read_list(&mut self, input: Input, safe: bool, shape: impl FnOnce(&Json) -> Vec<Value>) -> Result {
        self.read(input, |call, input, json| match json.map(shape).unwrap_or_default() {
            items if safe && items.is_empty() => call.run.miss(MissingInput::Empty(input)),
            items => Ok(Value::list(items)),
        })
    }
}

/// For a value that is true whenever it exists, so that the body of its `with` can be looked through meanwhile.
fn sure_to_be_true(value: Value) -> Value {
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
