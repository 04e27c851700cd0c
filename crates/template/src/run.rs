//! One rendering's account: what it has found missing, and what it has spent.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_model::input::{Input, InputAnswer, MissingInput};
use drover_regex::Regex;

use crate::value::{Entries, UNKNOWN, Value};
use crate::{BYTES_MAX, RenderContext};

const STEPS_MAX: usize = 5_000_000;
/// For the few things that cost far more than their steps, such as a search that reads to the end for each match.
const TIME_MAX: Duration = Duration::from_secs(5);
/// Handling this much text counts as a step.
const BYTES_PER_STEP: usize = 32;
const INPUTS_MAX: usize = 2000;
/// What is missing is reported to the servers, so its name must be short.
const NAME_BYTES_MAX: usize = 2048;
const VALUE_DEPTH_MAX: usize = 100;
const ITEMS_MAX: usize = 500_000;
const PATTERN_BYTES_MAX: usize = 64 << 10;
/// At worst a search takes as long as the text times the expression's size. So much of that product is a step.
const SEARCH_PER_STEP: usize = 16 << 10;

/// What is wrong, without its position.
pub(crate) type Fault = String;

pub(crate) struct Run<'w> {
    pub world: &'w mut dyn RenderContext,
    pub scratch: Entries,
    pub missing: BTreeSet<MissingInput>,
    pub is_unanswered: bool,
    /// Whether a secret has gone into the pipeline that is being worked out.
    pub has_met_secret: bool,
    pub has_secret_in_scratch: bool,
    answers: BTreeMap<Input, Option<Arc<InputAnswer>>>,
    regexes: BTreeMap<Rc<str>, (Rc<Regex>, usize)>,
    steps: usize,
    began: Instant,
}

impl<'w> Run<'w> {
    pub(crate) fn new(world: &'w mut dyn RenderContext) -> Self {
        let (scratch, missing, answers, regexes) = Default::default();
        let (is_unanswered, has_met_secret, has_secret_in_scratch, steps) = Default::default();
        let began = Instant::now();
        Self {
            world,
            scratch,
            missing,
            is_unanswered,
            has_met_secret,
            has_secret_in_scratch,
            answers,
            regexes,
            steps,
            began,
        }
    }

    pub(crate) fn spend(&mut self, steps: usize) -> Result<(), Fault> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > STEPS_MAX {
            Err(format!("rendering takes more than the limit of {STEPS_MAX} steps"))
        } else if self.began.elapsed() > TIME_MAX {
            Err(format!("rendering takes longer than the limit of {} seconds", TIME_MAX.as_secs()))
        } else {
            Ok(())
        }
    }

    /// Allows for a text or value of this size. Whatever can grow quickly asks before it is made.
    pub(crate) fn afford(&mut self, bytes: usize) -> Result<(), Fault> {
        fits(bytes)?;
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Allows for a list or map of this length, before it is made.
    pub(crate) fn afford_items(&mut self, count: usize) -> Result<(), Fault> {
        fits_items(count)?;
        self.spend(count)
    }

    /// Refuses a value that could not be written out.
    pub(crate) fn admit(&self, value: &Value) -> Result<(), Fault> {
        if value.bulk().depth > VALUE_DEPTH_MAX {
            return Err(format!("a value is nested deeper than the limit of {VALUE_DEPTH_MAX}"));
        }
        fits(value.bulk().bytes)
    }

    /// One rendering sees one answer for each input.
    pub(crate) fn ask(&mut self, input: &Input) -> Result<Option<Arc<InputAnswer>>, Fault> {
        if let Some(answer) = self.answers.get(input) {
            return Ok(answer.clone());
        } else if self.answers.len() == INPUTS_MAX {
            return Err(format!("the template reads more inputs than the limit of {INPUTS_MAX}"));
        }
        if input.to_string().len() > NAME_BYTES_MAX {
            return Err(name_too_long());
        }
        let answer = self.world.input(input);
        self.is_unanswered |= answer.is_none();
        self.answers.insert(input.clone(), answer.clone());
        Ok(answer)
    }

    /// Notes what is missing, and returns what stands in for it. With no input to bring it, it is a mistake.
    pub(crate) fn miss(&mut self, mut missing: MissingInput) -> Result<Value, Fault> {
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

    /// A regular expression, with its search through `text` paid for.
    pub(crate) fn regex(&mut self, pattern: Rc<str>, text: &str) -> Result<Rc<Regex>, Fault> {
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

/// Nothing is said of what is wrong with the pattern, which may hold a secret.
fn compile(pattern: &str) -> Result<(Rc<Regex>, usize), Fault> {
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

fn name_too_long() -> Fault {
    format!("a name is over the limit of {NAME_BYTES_MAX} bytes")
}

pub(crate) fn fits_items(count: usize) -> Result<(), Fault> {
    if count > ITEMS_MAX { Err(format!("a list grows past the limit of {ITEMS_MAX} items")) } else { Ok(()) }
}

pub(crate) fn fits(bytes: usize) -> Result<(), Fault> {
    if bytes > BYTES_MAX { Err(format!("the text grows past the limit of {} MiB", BYTES_MAX >> 20)) } else { Ok(()) }
}
