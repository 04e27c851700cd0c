//! One rendering's account: what it has found missing, and what it has spent.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use drover_model::input::{Answer, Input, Missing};
use regex::{Regex, RegexBuilder};

use crate::value::{Entries, UNKNOWN, Value};
use crate::{BYTES_MAX, World};

const STEPS_MAX: usize = 5_000_000;
/// Handling this much text counts as a step.
const BYTES_PER_STEP: usize = 32;
const INPUTS_MAX: usize = 2000;
/// What is missing is reported to the servers, so its name must be short.
const NAME_BYTES_MAX: usize = 2048;
const VALUE_DEPTH_MAX: usize = 100;
const REGEX_BYTES_MAX: usize = 1 << 20;
const REGEX_STEPS: usize = 10_000;

/// What is wrong, without its position.
pub(crate) type Fault = String;

pub(crate) struct Run<'w> {
    pub world: &'w mut dyn World,
    pub scratch: Entries,
    pub missing: BTreeSet<Missing>,
    pub is_unanswered: bool,
    answers: BTreeMap<Input, Option<Arc<Answer>>>,
    regexes: BTreeMap<Rc<str>, Rc<Regex>>,
    steps: usize,
}

impl<'w> Run<'w> {
    pub(crate) fn new(world: &'w mut dyn World) -> Self {
        let (scratch, missing, answers, regexes) = Default::default();
        Self { world, scratch, missing, is_unanswered: false, answers, regexes, steps: 0 }
    }

    pub(crate) fn spend(&mut self, steps: usize) -> Result<(), Fault> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > STEPS_MAX {
            Err(format!("rendering takes more than the limit of {STEPS_MAX} steps"))
        } else {
            Ok(())
        }
    }

    /// Allows for a text or value of this size. Whatever can grow quickly asks before it is made.
    pub(crate) fn afford(&mut self, bytes: usize) -> Result<(), Fault> {
        fits(bytes)?;
        self.spend(bytes / BYTES_PER_STEP)
    }

    /// Refuses a value that could not be written out.
    pub(crate) fn admit(&self, value: &Value) -> Result<(), Fault> {
        if value.bulk().depth > VALUE_DEPTH_MAX {
            return Err(format!("a value is nested deeper than the limit of {VALUE_DEPTH_MAX}"));
        }
        fits(value.bulk().bytes)
    }

    /// One rendering sees one answer for each input.
    pub(crate) fn ask(&mut self, input: &Input) -> Result<Option<Arc<Answer>>, Fault> {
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
    pub(crate) fn miss(&mut self, mut missing: Missing) -> Result<Value, Fault> {
        if let Missing::Absent(Input::Secret { data, .. })
        | Missing::Item { of: Some(Input::Secret { data, .. }), .. }
        | Missing::Unreachable { input: Input::Secret { data, .. }, .. }
        | Missing::Denied { input: Input::Secret { data, .. }, .. } = &mut missing
        {
            // What is written to Vault may be a secret itself.
            data.clear();
        }
        match missing {
            Missing::Item { name, .. } if name.len() > NAME_BYTES_MAX => Err(name_too_long()),
            Missing::Item { name, .. } if self.answers.is_empty() => Err(format!("there is no item {name:?}")),
            missing => {
                self.spend(BYTES_PER_STEP)?;
                self.missing.insert(missing);
                Ok(UNKNOWN)
            }
        }
    }

    pub(crate) fn regex(&mut self, pattern: Rc<str>) -> Result<Rc<Regex>, Fault> {
        if let Some(regex) = self.regexes.get(&pattern) {
            return Ok(regex.clone());
        }
        self.spend(REGEX_STEPS)?;
        let regex = RegexBuilder::new(&pattern).size_limit(REGEX_BYTES_MAX).build();
        let regex = Rc::new(regex.map_err(|_| "its regular expression is not valid, or is too large")?);
        self.regexes.insert(pattern, regex.clone());
        Ok(regex)
    }
}

fn name_too_long() -> Fault {
    format!("a name is over the limit of {NAME_BYTES_MAX} bytes")
}

pub(crate) fn fits(bytes: usize) -> Result<(), Fault> {
    if bytes > BYTES_MAX { Err(format!("the text grows past the limit of {} MiB", BYTES_MAX >> 20)) } else { Ok(()) }
}
