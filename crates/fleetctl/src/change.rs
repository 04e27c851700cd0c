//! The verbs that store units and change their states. Each checks all its units before it changes any.

use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, Outcome};
use drover_model::job::UnitState;
use drover_unit::{UnitName, canonical_text};
use drover_wire::fleet::Unit;

use crate::file::LocalUnit;
use crate::units::{find_unit, named_unit, options, set_state};
use crate::wait::{Blocking, Verb, Waiter};

#[derive(Args)]
pub(crate) struct Start {
    /// Units, by name or file. An instance is made from its template
    #[arg(required = true)]
    units: Vec<String>,
    /// Apply a file that differs from the stored unit
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    blocking: Blocking,
}

/// What is to be done for one unit.
struct Step {
    name: UnitName,
    /// The text to store for the unit, and before that for its template.
    text: Option<LocalUnit>,
    template: Option<LocalUnit>,
    stored: Option<UnitState>,
}

impl Start {
    pub(crate) fn run(self, cx: &Context, client: &Client, goal: UnitState) -> Outcome {
        let steps = self.units.iter().map(|argument| self.step(client, argument, goal)).collect::<Result<Vec<_>>>()?;
        for Step { name, text, template, stored } in &steps {
            if let Some(template) = template {
                template.store(client, UnitState::Inactive)?;
            }
            match text {
                Some(text) => text.store(client, goal)?,
                None if goal == UnitState::Inactive || *stored == Some(goal) => continue,
                None => set_state(client, name.as_str(), goal)?,
            }
            if goal == UnitState::Inactive {
                cx.out.line(format_args!("Unit {name} inactive"))?;
            }
        }
        let names: Vec<_> = steps.iter().map(|step| step.name.as_str()).collect();
        match goal {
            UnitState::Inactive => DONE,
            UnitState::Loaded => Waiter::new(cx, client, &self.blocking).reach(&names, Verb::Load),
            UnitState::Launched => Waiter::new(cx, client, &self.blocking).reach(&names, Verb::Start),
        }
    }

    fn step(&self, client: &Client, argument: &str, goal: UnitState) -> Result<Step> {
        let name = UnitName::from_argument(argument)?;
        ensure!(
            goal == UnitState::Inactive || !name.is_template(),
            "{name} is a template: name an instance, after the @"
        );
        let stored = find_unit(client, &name)?;
        let mut step =
            Step { name, text: None, template: None, stored: stored.as_ref().map(|unit| unit.desired_state) };
        let Some(stored) = stored else { return self.first_step(client, argument, step) };
        if let Some(local) = LocalUnit::find(argument)?
            && self.replaces(&stored, &local)?
        {
            let name = &step.name;
            let state = stored.desired_state;
            ensure!(
                state <= goal,
                "{name} is {state}, and this would undo that: use `start --replace`, or unload it first"
            );
            step.text = Some(local);
        }
        Ok(step)
    }

    /// A new unit comes from its own file, a stored template, or the template's file, in that order.
    fn first_step(&self, client: &Client, argument: &str, mut step: Step) -> Result<Step> {
        let name = &step.name;
        step.text = LocalUnit::beside(argument, name, name)?;
        if step.text.is_none()
            && let Some(template) = name.template()
        {
            step.text = LocalUnit::beside(argument, &template, name)?;
            match (find_unit(client, &template)?, &step.text) {
                (Some(stored), None) => {
                    step.text = Some(LocalUnit::new(name, template.to_string(), &canonical_text(&options(&stored)))?);
                }
                (Some(stored), Some(local)) if self.replaces(&stored, local)? => {
                    step.template = LocalUnit::beside(argument, &template, &template)?;
                }
                _ => {}
            }
        }
        step.text
            .as_ref()
            .with_context(|| format!("there is no unit {name}, nor a file or template to make it from"))?;
        Ok(step)
    }

    fn replaces(&self, stored: &Unit, local: &LocalUnit) -> Result<bool> {
        let differs = canonical_text(&options(stored)) != canonical_text(&local.unit.options);
        if differs && !self.replace {
            bail!("{} differs from the stored unit {}: add --replace to apply it", local.origin, stored.name);
        }
        Ok(differs)
    }
}

#[derive(Args)]
pub(crate) struct Units {
    /// The units' names
    #[arg(required = true)]
    units: Vec<String>,
    #[command(flatten)]
    blocking: Blocking,
}

impl Units {
    fn find(&self, client: &Client) -> Result<Vec<Unit>> {
        self.units.iter().map(|argument| named_unit(client, argument)).collect()
    }

    pub(crate) fn lower(self, cx: &Context, client: &Client, goal: UnitState) -> Outcome {
        let units = self.find(client)?;
        for unit in units.iter().filter(|unit| unit.desired_state > goal) {
            set_state(client, &unit.name, goal)?;
        }
        let (verb, done) = if goal == UnitState::Loaded { (Verb::Stop, "stopped") } else { (Verb::Unload, "unloaded") };
        let names: Vec<_> = units.iter().map(|unit| unit.name.as_str()).collect();
        let waiter = Waiter::new(cx, client, &self.blocking);
        let code = waiter.reach(&names, verb)?;
        if code == ExitCode::SUCCESS && self.blocking.waits() {
            cx.err.line(format_args!("Successfully {done} units [{}].", names.join(" ")))?;
        }
        Ok(code)
    }

    /// Stops at the first unit that does not come back.
    pub(crate) fn restart(self, cx: &Context, client: &Client) -> Outcome {
        ensure!(self.blocking.waits(), "a restart must wait for the stop, or there might be none");
        for Unit { name, desired_state, .. } in self.find(client)? {
            let mut stopped = DONE;
            if desired_state == UnitState::Launched {
                set_state(client, &name, UnitState::Loaded)?;
                stopped = Waiter::new(cx, client, &self.blocking).reach(&[&name], Verb::Stop);
            }
            // Whatever came of the wait, the unit is not left stopped.
            set_state(client, &name, UnitState::Launched)?;
            let code = match stopped? {
                ExitCode::SUCCESS => Waiter::new(cx, client, &self.blocking).reach(&[&name], Verb::Start)?,
                failure => failure,
            };
            if code != ExitCode::SUCCESS {
                return Ok(code);
            }
        }
        DONE
    }

    pub(crate) fn destroy(self, cx: &Context, client: &Client) -> Outcome {
        let units = self.find(client)?;
        for unit in &units {
            client.fleet().destroy_unit(&unit.name).send()?;
        }
        let waiter = Waiter::new(cx, client, &self.blocking);
        for Unit { name, .. } in &units {
            if self.blocking.waits() {
                waiter.until_gone(name)?;
            }
            cx.out.line(format_args!("Destroyed {name}"))?;
        }
        DONE
    }
}
