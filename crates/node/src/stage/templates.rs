//! Keeps one task's templates rendered: when to render, when to give up, and when to tell the task.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use drover_model::event::TaskEventKind;
use drover_model::input::{MissingInput, MissingInputs};
use drover_model::job::Template;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use super::change::Changes;
use super::hand::{Brief, Word};
use super::sheets::{Sheet, Sheets, Standing, blame};
use crate::blocking::blocking;
use crate::inputs::Subscription;
use crate::site::{now, sleep};

pub(super) const BATCH_PATIENCE: Duration = Duration::from_secs(15 * 60);
/// How long inputs must be still, unless `wait` says. The longest wait is so many times that.
const STILLNESS: Duration = Duration::from_secs(1);
const STILLNESSES_MAX: u32 = 4;
/// Longer waits are cut to this, so that adding one to a time cannot overflow.
const WAIT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

struct Supervisor<'a> {
    brief: &'a Brief,
    is_ready: bool,
    lacking: Option<MissingInputs>,
    /// For each stale template, when it became so and when it is rendered.
    timers: BTreeMap<usize, (Instant, Instant)>,
    /// What the task has yet to hear of, and when it will.
    untold: Option<(Changes, Instant)>,
    troubles: BTreeSet<String>,
}

pub(super) async fn keep(brief: &Brief) -> Result<Infallible, String> {
    let Brief { site, asker, afresh, waiting_since, .. } = brief;
    let mut held = site.held.open(asker.work.id(), &asker.task).subscribe();
    let (site, asker, afresh) = (site.clone(), asker.clone(), *afresh);
    let mut sheets = blocking(move || Sheets::open(site, asker, afresh)).await?;
    let (lacking, timers, untold, troubles) = Default::default();
    let mut supervisor = Supervisor { brief, is_ready: false, lacking, timers, untold, troubles };
    let (since, mut is_stirred, mut is_saved) = (waiting_since.unwrap_or_else(now), true, true);
    loop {
        let due = supervisor.due(&sheets, is_stirred);
        if !due.is_empty() {
            let changed;
            (changed, sheets) = blocking(move || (sheets.render(&due), sheets)).await;
            supervisor.gather(&sheets, &changed?);
            supervisor.pass_on(std::mem::take(&mut sheets.disused));
            is_saved = false;
        }
        if let Some((changes, _)) = supervisor.untold.take_if(|(_, at)| *at <= Instant::now()) {
            brief.tell(Word::Changed(changes)).await;
        }
        if !is_saved && supervisor.untold.is_none() && sheets.all.iter().any(|sheet| sheet.has_file) {
            // Without it the next agent renders again, which is no reason to fail the task.
            (is_saved, sheets) = blocking(move || (sheets.save_record().is_ok(), sheets)).await;
        }
        let patience = supervisor.judge(&sheets, now().since(since)).await?;
        let moments =
            supervisor.timers.values().map(|&(_, at)| at).chain(supervisor.untold.as_ref().map(|(_, at)| *at));
        let wake = moments.map(|at| at.saturating_duration_since(Instant::now())).chain(patience).min();
        let mut changes: FuturesUnordered<_> = sheets.subscriptions.values_mut().map(|it| it.changed()).collect();
        let has_new_credentials;
        (is_stirred, has_new_credentials) = tokio::select! {
            Some(()) = changes.next() => (true, false),
            Ok(()) = held.changed() => (true, true),
            () = sleep(wake) => (false, false),
        };
        drop(changes);
        if has_new_credentials {
            sheets = blocking(move || sheets.check_variables().map(|()| sheets)).await?;
        }
    }
}

impl Supervisor<'_> {
    /// A task that has yet to start is kept waiting for no stillness, and nor is a rendering that is half done.
    fn due(&mut self, sheets: &Sheets, is_stirred: bool) -> BTreeSet<usize> {
        let now = Instant::now();
        for (nth, sheet) in sheets.all.iter().enumerate().filter(|(_, sheet)| is_stirred && sheets.is_stale(sheet)) {
            let is_urgent = !self.is_ready || sheet.standing == Standing::Pending;
            let (least, most) = if is_urgent { Default::default() } else { stillness(&sheet.spec) };
            let (first, at) = self.timers.entry(nth).or_insert((now, now));
            *at = (now + least).min(*first + most);
        }
        self.timers.extract_if(.., |_, (_, at)| *at <= now).map(|(nth, _)| nth).collect()
    }

    /// Templates that went stale together are told of together, so that they cause one restart.
    fn gather(&mut self, sheets: &Sheets, changed: &[usize]) {
        let specs = || changed.iter().map(|&nth| &sheets.all[nth].spec).filter(|spec| Changes::is_told_of(spec));
        let Some(splay) = specs().map(|spec| spec.splay.0.min(WAIT_MAX)).max() else { return };
        let others = self.timers.iter().filter(|(nth, _)| Changes::is_told_of(&sheets.all[**nth].spec));
        let at = others.map(|(_, &(_, at))| at).fold(Instant::now() + splay.mul_f64(fastrand::f64()), Instant::max);
        let (changes, _) = self.untold.get_or_insert_with(|| (Changes::default(), at));
        let told = changed.iter().map(|&nth| &sheets.all[nth]).filter(|sheet| Changes::is_told_of(&sheet.spec));
        told.for_each(|sheet| changes.add(&sheet.spec, sheet.patience, Instant::now()));
    }

    /// Leases go with the change that has made them needless, or by themselves if the task is told of none.
    fn pass_on(&mut self, disused: Vec<Subscription>) {
        if !disused.is_empty() {
            self.untold.get_or_insert_with(|| (Changes::default(), Instant::now())).0.disused.extend(disused);
        }
    }

    /// Tells how things stand. Returns how much longer the task may wait, or why it has failed.
    async fn judge(&mut self, sheets: &Sheets, waited: Duration) -> Result<Option<Duration>, String> {
        let unwritten = || sheets.all.iter().filter(|sheet| !sheet.has_file);
        if let Some((spec, why)) = unwritten().find_map(|sheet| Some((&sheet.spec, fault(sheet)?))) {
            return Err(blame(spec, why));
        }
        self.tell_troubles(sheets).await;
        if self.is_ready || sheets.all.iter().any(Sheet::is_unanswered) {
            return Ok(None);
        } else if unwritten().next().is_none() {
            self.is_ready = true;
            self.brief.tell(Word::Ready).await;
            return Ok(None);
        }
        let lacking = MissingInputs::new(unwritten().flat_map(missing).cloned().collect());
        let is_batch = self.brief.asker.work.job.kind.is_batch();
        let patience = |spec: &Template| spec.missing_key_timeout.map(|it| it.0).or(is_batch.then_some(BATCH_PATIENCE));
        let patience = unwritten().filter(|it| !missing(it).is_empty()).filter_map(|it| patience(&it.spec)).min();
        if unwritten()
            .any(|sheet| sheet.spec.error_on_missing_key && missing(sheet).iter().any(MissingInput::is_absent))
        {
            return Err(format!("a template has `error_on_missing_key`, and {lacking}"));
        } else if patience.is_some_and(|patience| patience <= waited) {
            return Err(format!("a template's `missing_key_timeout` has run out, and {lacking}"));
        } else if self.lacking.as_ref() != Some(&lacking) {
            self.lacking = Some(lacking.clone());
            self.brief.tell(Word::Lacks(lacking)).await;
        }
        Ok(patience.map(|patience| patience - waited))
    }

    async fn tell_troubles(&mut self, sheets: &Sheets) {
        let trouble = |sheet: &Sheet| {
            let why = match &sheet.standing {
                Standing::Lacks(missing) => MissingInputs::new(missing.clone()).to_string(),
                _ => fault(sheet)?.to_owned(),
            };
            Some(format!("The template {:?} keeps its last text: {why}", sheet.spec.destination))
        };
        let troubles: BTreeSet<_> = sheets.all.iter().filter(|sheet| sheet.has_file).filter_map(trouble).collect();
        for news in troubles.difference(&self.troubles) {
            self.brief.tell(Word::News(TaskEventKind::TemplateNews(news.clone()))).await;
        }
        self.troubles = troubles;
    }
}

fn fault(sheet: &Sheet) -> Option<&str> {
    if let Standing::Faulty(why) = &sheet.standing { Some(why) } else { None }
}

fn missing(sheet: &Sheet) -> &[MissingInput] {
    if let Standing::Lacks(missing) = &sheet.standing { missing } else { &[] }
}

fn stillness(spec: &Template) -> (Duration, Duration) {
    let (least, most) = spec.wait.as_ref().map_or((None, None), |wait| (wait.min, wait.max));
    let least = least.map_or(STILLNESS, |least| least.0.min(WAIT_MAX));
    (least, most.map(|most| most.0.min(WAIT_MAX)).filter(|most| !most.is_zero()).unwrap_or(least * STILLNESSES_MAX))
}
