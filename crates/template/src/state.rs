//! The state of one rendering: what it has found missing, and what it has spent.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_model::input::{Input, InputAnswer, MissingInput};
use drover_regex::Regex;

use crate::value::{Entries, UNKNOWN, Value};
use crate::{BYTES_MAX, RenderContext};

const STEPS_MAX: usize = 5_000_000;
/// A backstop for what costs far more than its steps, such as a search that scans to the end for each match.
const TIME_MAX: Duration = Duration::from_secs(5);
/// Handling this much text counts as a step.
const BYTES_PER_STEP: usize = 32;
const INPUTS_MAX: usize = 2000;
/// The longest name of an input. Missing inputs are reported to the servers, so their names must be short.
const NAME_BYTES_MAX: usize = 2048;
const VALUE_DEPTH_MAX: usize = 100;
const ITEMS_MAX: usize = 500_000;
const PATTERN_BYTES_MAX: usize = 64 << 10;
/// At worst a search costs the text's length times the expression's size. This much of that product is one step.
const SEARCH_PER_STEP: usize = 16 << 10;

/// The text of an error, which the walker shows at the position that it has reached.
pub(crate) type Message = String;

pub(crate) struct RenderState<'w> {
    pub context: &'w mut dyn RenderContext,
    pub scratch: Entries,
    pub missing: BTreeSet<MissingInput>,
    pub is_unanswered: bool,
    /// Whether a secret has gone into the pipeline that is being evaluated.
    pub has_met_secret: bool,
    pub has_secret_in_scratch: bool,
    /// [`crate::secrecy::Traced::unset`], for the operand that is being evaluated.
    pub unset: Option<Rc<str>>,
    answers: BTreeMap<Input, Option<Arc<InputAnswer>>>,
    regexes: BTreeMap<Rc<str>, (Rc<Regex>, usize)>,
    steps: usize,
    began: Instant,
}

impl<'w> RenderState<'w> {
    pub(crate) fn new(context: &'w mut dyn RenderContext) -> Self {
        Self {
            context,
            scratch: Entries::new(),
            missing: BTreeSet::new(),
            is_unanswered: false,
            has_met_secret: false,
            has_secret_in_scratch: false,
            unset: None,
            answers: BTreeMap::new(),
            regexes: BTreeMap::new(),
            steps: 0,
            began: Instant::now(),
        }
    }

    pub(crate) fn spend(&mut self, steps: usize) -> Result<(), Message> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > STEPS_MAX {
            Err(format!("rendering takes more than the limit of {STEPS_MAX} steps"))
        } else if self.began.elapsed() > TIME_MAX {
            Err(format!("rendering takes longer than the limit of {} seconds", TIME_MAX.as_secs()))
        } else {
            Ok(())
        }
    }

    /// Charges for a text or value of this size. A function whose result can grow quickly calls this first.
    pub(crate) fn charge_bytes(&mut self, bytes: usize) -> Result<(), Message> {
        check_bytes(bytes)?;
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Charges for a list or map of this length, before it is made.
    pub(crate) fn charge_items(&mut self, count: usize) -> Result<(), Message> {
        check_items(count)?;
        self.spend(count)
    }

    /// Refuses a value that is too deep or too large to write out.
    pub(crate) fn check_size(&self, value: &Value) -> Result<(), Message> {
        if value.size().depth > VALUE_DEPTH_MAX {
            return Err(format!("a value is nested deeper than the limit of {VALUE_DEPTH_MAX}"));
        }
        check_bytes(value.size().bytes)
    }

    /// The store's answer for `input`. It is cached, so that one rendering sees one answer for each input.
    pub(crate) fn answer_for(&mut self, input: &Input) -> Result<Option<Arc<InputAnswer>>, Message> {
        if let Some(answer) = self.answers.get(input) {
            return Ok(answer.clone());
        } else if self.answers.len() == INPUTS_MAX {
            return Err(format!("the template reads more inputs than the limit of {INPUTS_MAX}"));
        }
        if input.to_string().len() > NAME_BYTES_MAX {
            return Err(name_too_long());
        }
        let answer = self.context.input(input);
        self.is_unanswered |= answer.is_none();
        self.answers.insert(input.clone(), answer.clone());
        Ok(answer)
    }

    /// Records a missing input, and returns the unknown value that stands in for it. If the template has read no input,
    /// nothing could ever supply a missing item, so that is an error.
    pub(crate) fn record_missing(&mut self, mut missing: MissingInput) -> Result<Value, Message> {
        if let MissingInput::Absent(Input::Secret { data, .. })
        | MissingInput::Item { of: Some(Input::Secret { data, .. }), .. }
        | MissingInput::Unreachable { input: Input::Secret { data, .. }, .. }
        | MissingInput::Denied { input: Input::Secret { data, .. }, .. } = &mut missing
        {
            // What is written to Vault may be a secret itself.
            data.clear();
        }
        match missing {
            MissingInput::Item { name, .. } if name.len() > NAME_BYTES_MAX => Err(name_too_long()),
            MissingInput::Item { name, .. } if self.answers.is_empty() => Err(format!("there is no item {name:?}")),
            missing => {
                self.spend(BYTES_PER_STEP)?;
                self.missing.insert(missing);
                Ok(UNKNOWN)
            }
        }
    }

    /// Compiles a regular expression, and charges for a search through `text`.
    pub(crate) fn regex(&mut self, pattern: Rc<str>, text: &str) -> Result<Rc<Regex>, Message> {
        let (regex, size) = match self.regexes.get(&pattern) {
            Some(known) => known.clone(),
            None => {
                let compiled = compile(&pattern)?;
                self.spend(compiled.1 / BYTES_PER_STEP * 4 + pattern.len())?;
                self.regexes.entry(pattern).or_insert(compiled).clone()
            }
        };
        self.spend(text.len().saturating_mul(size) / SEARCH_PER_STEP)?;
        Ok(regex)
    }
}

/// The error does not say what is wrong with the pattern, which may hold a secret.
fn compile(pattern: &str) -> Result<(Rc<Regex>, usize), Message> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(format!("its regular expression is over the limit of {} KiB", PATTERN_BYTES_MAX >> 10));
    }
    match drover_regex::compile(pattern, &drover_regex::SIZES) {
        Ok((regex, size)) => Ok((Rc::new(regex), size)),
        Err(drover_regex::Error::Invalid(_)) => Err("its regular expression is not valid".into()),
        Err(drover_regex::Error::TooLarge(size)) => {
            Err(format!("its regular expression compiles to more than the limit of {} MiB", size >> 20))
        }
    }
}

fn name_too_long() -> Message {
    format!("a name is over the limit of {NAME_BYTES_MAX} bytes")
}

pub(crate) fn check_items(count: usize) -> Result<(), Message> {
    if count > ITEMS_MAX { Err(format!("a list grows past the limit of {ITEMS_MAX} items")) } else { Ok(()) }
}

pub(crate) fn check_bytes(bytes: usize) -> Result<(), Message> {
    if bytes > BYTES_MAX { Err(format!("the text grows past the limit of {} MiB", BYTES_MAX >> 20)) } else { Ok(()) }
}
