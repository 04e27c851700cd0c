//! A checked unit, and the job that it becomes.

use drover_model::job::{
    EphemeralDisk, FieldPath, Group, JobKind, Nanos, Reschedule, Resources, Restart, SYSTEMD, Signal, SourceMap, Task,
    UNIT, Unit, UnitOption, UnitState, Update,
};
use drover_model::version::Submission;
use drover_model::{Job, Mhz, Mib};

use crate::placement::Placement;
use crate::service::{Host, NeedsSystemd, Service};
use crate::text::{Entry, canonical_text, grouped, parse};
use crate::{UnitError, UnitName};

/// The name of a unit's one group, and of its one task.
pub const TASK: &str = "unit";

/// A unit file that has been parsed, and whose `[X-Fleet]` section is valid.
#[derive(Debug, Clone)]
pub struct UnitFile {
    pub name: UnitName,
    pub options: Vec<UnitOption>,
    text: String,
    placement: Placement,
    /// The first directive that only systemd can carry out, with its line.
    needs_systemd: Option<(Option<u32>, String)>,
}

impl UnitFile {
    /// Parses a unit file. For an instance, `text` is the template's.
    pub fn read(name: UnitName, text: &str) -> Result<Self, UnitError> {
        let entries = parse(text)?;
        let placement = Placement::read(&name, &entries)?;
        let (options, lines): (Vec<_>, Vec<_>) =
            entries.into_iter().map(|Entry { option, line }| (option, line)).unzip();
        let needs_systemd = Service::read(&name, &options, &Host::default())
            .err()
            .map(|NeedsSystemd { option, what }| (option.map(|option| lines[option]), what));
        Ok(Self { name, options, text: text.into(), placement, needs_systemd })
    }

    /// Takes options as fleet's API gets them. Line numbers refer to `text`, or else to the canonical text.
    pub fn from_options(name: UnitName, options: Vec<UnitOption>, text: Option<&str>) -> Result<Self, UnitError> {
        let read = Self::read(name, text.unwrap_or(&canonical_text(&options)))?;
        // An option with a line break in it could otherwise pass one thing to these checks, and another to systemd.
        fn trimmed(options: &[UnitOption]) -> Vec<[&str; 3]> {
            grouped(options)
                .into_iter()
                .map(|option| [&option.section, &option.name, &option.value].map(|part| part.trim()))
                .collect()
        }
        if trimmed(&read.options) != trimmed(&options) {
            return Err(UnitError::overall(
                "the options do not read back as they were given: look for a stray line break",
            ));
        }
        Ok(Self { options, ..read })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The first directive that only systemd can carry out.
    pub fn needs_systemd(&self) -> Option<&str> {
        self.needs_systemd.as_ref().map(|(_, what)| what.as_str())
    }

    /// The unit as a job, and its submission, which maps the job's rules to the lines of `file`.
    pub fn job(&self, state: UnitState, file: &str) -> (Job, Submission) {
        let placement = &self.placement;
        // A template's conditions are about an instance that is not known yet.
        let written = if self.name.is_template() { Vec::new() } else { placement.constraints() };
        let (lines, constraints): (Vec<_>, Vec<_>) = written.into_iter().unzip();
        let rules = FieldPath::root().each("Constraints", &lines).map(|(path, &line)| (path, line));
        let driver =
            self.needs_systemd.iter().filter_map(|(line, _)| Some((FieldPath::task(0, 0).field("Driver"), (*line)?)));
        let lines = SourceMap::new(file, rules.chain(driver));
        let kind = if placement.is_global { JobKind::System } else { JobKind::Service };
        let unit = Unit {
            options: self.options.clone(),
            state,
            needs_systemd: self.needs_systemd().map(str::to_owned),
            replaces: placement.replaces.iter().map(|(_, glob)| glob.clone()).collect(),
        };
        let job = Job {
            id: self.name.to_string(),
            name: self.name.to_string(),
            kind,
            constraints,
            groups: vec![group(kind, if unit.needs_systemd.is_some() { SYSTEMD } else { UNIT })],
            unit: Some(unit),
            ..Job::default()
        };
        (
            in_state(job, state),
            Submission { text: self.text.clone(), format: "unit".into(), lines, ..Submission::default() },
        )
    }
}

/// Sets the desired state of a unit's job.
pub fn in_state(mut job: Job, state: UnitState) -> Job {
    if let Some(unit) = &mut job.unit {
        unit.state = state;
    }
    for group in &mut job.groups {
        group.count = (state != UnitState::Inactive).into();
    }
    job
}

/// The unit's one group. Its task runs for as long as the unit is loaded, so the restart policy covers only failures
/// to load. The service's own `Restart=` covers the rest.
fn group(kind: JobKind, driver: &str) -> Group {
    let restart =
        Restart { attempts: 5, interval: Nanos::from_secs(60), delay: Nanos::from_secs(1), ..Restart::default() };
    let task = Task {
        name: TASK.into(),
        driver: driver.into(),
        resources: Resources { cpu: Mhz(0), memory: Mib(0), ..Resources::default() },
        restart: restart.clone(),
        kill_signal: Some(Signal::SigTerm),
        kill_timeout: Nanos::from_secs(90),
        ..Task::default()
    };
    Group {
        name: TASK.into(),
        tasks: vec![task],
        ephemeral_disk: EphemeralDisk { size: Mib(0), ..EphemeralDisk::default() },
        restart,
        reschedule: Reschedule::default_for(kind),
        update: Update { max_parallel: 0, ..Update::default() },
        ..Group::default()
    }
}
