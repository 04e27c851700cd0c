//! `drover job plan`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use drover_model::Timestamp;
use drover_model::job::{HealthCheck, Update};
use drover_model::reason::Unplaced;

use super::diff::{Diff, Kind};
use super::{Checks, JobFile, Reading};
use crate::client::path;
use crate::flags::Switch;
use crate::follow::show_unplaced;
use crate::output::{Detail, WARY, counted};
use crate::records::{Alloc, records};
use crate::{Context, Outcome};

/// How many of the fields that force a replacement are named beside it.
const FIELDS_NAMED_MAX: usize = 4;

#[derive(Args)]
pub struct Plan {
    /// The job file, or - for standard input
    file: PathBuf,
    /// Whether to show how the job differs from the stored one [default: true]
    #[arg(long, switch())]
    diff: Option<bool>,
    /// Show what `job run -redeploy` would do
    #[arg(long)]
    redeploy: bool,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    detail: Detail,
}

records! {
    struct Answer {
        job_modify_index: u64,
        diff: Diff,
        annotations: Annotations,
        unplaced: Vec<Unplaced>,
        missing_inputs: Vec<String>,
        paths_left: Vec<String>,
        after: Vec<drover_model::reason::UnmetDependency>,
        next_periodic_launch: String,
    }

    struct Annotations {
        #[serde(rename = "DesiredTGUpdates")]
        groups: BTreeMap<String, Updates>,
        preempted_allocs: Vec<Alloc>,
    }

    struct Updates {
        place: u32,
        stop: u32,
        migrate: u32,
        in_place_update: u32,
        destructive_update: u32,
        canary: u32,
        ignore: u32,
    }
}

impl Plan {
    pub fn run(self, cx: &Context) -> Outcome {
        let file = JobFile::read(cx, &self.file, &self.reading, Checks::All)?;
        let mut request = file.request();
        request["Diff"] = true.into();
        request["Redeploy"] = self.redeploy.into();
        let client = cx.client()?.for_job(&file.job);
        let Answer {
            job_modify_index,
            diff,
            annotations,
            unplaced,
            after,
            next_periodic_launch,
            missing_inputs,
            paths_left,
        } = client.put(path!("/v1/job/{}/plan", file.job.id), request).read()?;
        if diff.kind == Kind::None {
            cx.out.line(format_args!("{} is the same as the stored job.", file.job.id))?;
        } else if self.diff != Some(false) {
            diff.print(cx.out, self.detail.verbose)?;
        }
        cx.out.heading("What would happen")?;
        let is_parent = file.job.launches_runs();
        if is_parent {
            let next =
                next_periodic_launch.parse().ok().map(|at: jiff::Timestamp| Timestamp::from_seconds(at.as_second()));
            cx.out.line(format_args!("  Nothing starts now. {}", super::parent::outlook(&file.job, next)))?;
        }
        if is_parent && !unplaced.is_empty() {
            cx.out.styled(WARY, "  A run that was launched now would have to wait for a node.")?;
        }
        after.iter().try_for_each(|link| cx.out.styled(WARY, format_args!("  It would wait: {link}")))?;
        for (name, updates) in annotations.groups.iter().filter(|_| !is_parent) {
            let pace = file.job.group(name).map_or(0, |group| group.update.max_parallel);
            let waiting = unplaced.iter().find(|it| *it.group == **name);
            let waiting = waiting.map(|it| format!(" {} must wait for a node first.", it.copies)).unwrap_or_default();
            cx.out.line(format_args!("  {name}: {}{waiting}", updates.in_words(pace)))?;
            if let Some(group) = file.job.group(name).filter(|_| updates.destructive_update > 0) {
                let cause = self.cause(diff.forcing(name));
                let mut notes = cause.into_iter().chain(updates.steps(&group.update, file.job.kind.is_system()));
                notes.try_for_each(|note| cx.out.line(format_args!("    {note}")))?;
            }
        }
        for Alloc { name, id, .. } in &annotations.preempted_allocs {
            cx.out.styled(WARY, format_args!("  {name} ({}) is stopped to make room.", self.detail.id(id)))?;
        }
        paths_left.iter().chain(&missing_inputs).try_for_each(|note| cx.out.styled(WARY, format_args!("  {note}")))?;
        show_unplaced(cx, &unplaced)?;
        let flags = if self.reading.has_values() { " with the same variables" } else { "" };
        cx.out.line(format_args!(
            "\nTo submit it only if nobody changes the job meanwhile, run this{flags}:\n  drover job run -check-index {job_modify_index} {}{}",
            if self.redeploy { "-redeploy " } else { "" },
            self.file.display()
        ))?;
        Ok(ExitCode::from(u8::from(!unplaced.is_empty() || annotations.groups.values().any(Updates::disrupts))))
    }

    /// Why copies are replaced, given the fields that force it.
    fn cause(&self, mut fields: Vec<String>) -> Option<String> {
        let more = fields.split_off(fields.len().min(FIELDS_NAMED_MAX)).len();
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        match fields.is_empty() {
            true => self.redeploy.then(|| "Forced by -redeploy.".to_owned()),
            false => Some(format!("Forced by {}{more}.", fields.join(", "))),
        }
    }
}

impl Updates {
    /// How the replacing goes, a sentence for each stage.
    fn steps(&self, policy: &Update, is_system: bool) -> Vec<String> {
        if policy.max_parallel == 0 {
            return Vec::new();
        }
        let mut notes = Vec::new();
        if self.canary > 0 {
            let place = if is_system { "in place of old copies" } else { "beside the old copies" };
            let promotion = if policy.auto_promote { "by itself once healthy" } else { "with `drover job promote`" };
            notes.push(format!("First {} {place}, promoted {promotion}.", counted(self.canary, "canary", "canaries")));
        }
        let steps = self.destructive_update.saturating_sub(self.canary).div_ceil(policy.max_parallel);
        if steps > 0 {
            let proof = match policy.health_check {
                HealthCheck::Checks => format!("been healthy for {}", policy.step_time(is_system)),
                HealthCheck::TaskStates => format!("run for {}", policy.step_time(is_system)),
                HealthCheck::Manual => "been marked healthy".to_owned(),
            };
            let (then, steps) = (if self.canary > 0 { "Then" } else { "It takes" }, counted(steps, "step", "steps"));
            notes.push(format!("{then} {steps}. A step ends when its new copies have {proof}."));
        }
        notes.extend(policy.auto_revert.then(|| "If it fails, the job goes back to its latest stable version.".into()));
        notes
    }

    fn disrupts(&self) -> bool {
        [self.place, self.stop, self.migrate, self.destructive_update] != [0; 4]
    }

    /// `pace` is how many are replaced at a time, or 0 for all at once.
    fn in_words(&self, pace: u32) -> String {
        let replaced = match pace {
            _ if self.destructive_update == 1 => "replaced".to_owned(),
            1 => "replaced, one at a time".to_owned(),
            2.. if pace < self.destructive_update => format!("replaced, {pace} at a time"),
            _ => "replaced, all at once".to_owned(),
        };
        let steps = [
            (self.place, "started"),
            (self.destructive_update, &replaced),
            (self.in_place_update, "updated in place, without a restart"),
            (self.migrate, "moved"),
            (self.stop, "stopped"),
            (self.ignore, "unchanged"),
        ];
        let steps = steps.into_iter().filter(|&(count, _)| count > 0);
        let words: Vec<_> = steps.map(|(count, what)| format!("{} {what}", counted(count, "copy", "copies"))).collect();
        if words.is_empty() { "nothing is started.".to_owned() } else { words.join("; ") + "." }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_tells_the_whole_rollout_and_its_pace() {
        let rolling = Updates { destructive_update: 3, place: 1, ..Updates::default() };
        assert_eq!(rolling.in_words(1), "1 copy started; 3 copies replaced, one at a time.");
        assert_eq!(rolling.in_words(5), "1 copy started; 3 copies replaced, all at once.");
        let quiet = Updates { in_place_update: 2, ..Updates::default() };
        assert_eq!(
            (quiet.in_words(1).as_str(), quiet.disrupts()),
            ("2 copies updated in place, without a restart.", false)
        );
    }
}
