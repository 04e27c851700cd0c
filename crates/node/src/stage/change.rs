//! What is done to a running task because its files have changed.

use std::sync::Arc;
use std::time::Duration;

use drover_model::event::TaskEventKind;
use drover_model::job::interpolate::Filled;
use drover_model::job::{ChangeMode, ChangeScript, Signal, Template};
use tokio::time::{Instant, timeout};

use super::hand::Word;
use crate::blocking::blocking;
use crate::inputs::{Asker, Subscription};
use crate::site::Site;

#[derive(Default)]
pub(super) struct Changes {
    /// When the last of them was written. A task that has started since needs no telling.
    pub at: Option<Instant>,
    /// Why it must restart, which makes the others needless.
    pub restart: Option<String>,
    /// How long that may wait for its turn, if it is for a secret that is running out.
    pub patience: Option<Duration>,
    pub signals: Vec<Signal>,
    pub scripts: Vec<ChangeScript>,
    /// Leases that end once the task has been through the rest.
    pub disused: Vec<Subscription>,
}

impl Changes {
    pub(super) fn is_told_of(template: &Template) -> bool {
        template.change_mode != ChangeMode::Noop
    }

    pub(super) fn add(&mut self, template: &Template, patience: Option<Duration>, at: Instant) {
        let mode = |mode| template.change_mode == mode;
        self.merge(Self {
            at: Some(at),
            restart: mode(ChangeMode::Restart).then(|| format!("the template {:?} has changed", template.destination)),
            patience: patience.filter(|_| mode(ChangeMode::Restart)),
            signals: template.change_signal.into_iter().filter(|_| mode(ChangeMode::Signal)).collect(),
            scripts: template.change_script.iter().filter(|_| mode(ChangeMode::Script)).cloned().collect(),
            disused: Vec::new(),
        });
    }

    pub(super) fn merge(&mut self, mut later: Self) {
        later.signals.retain(|signal| !self.signals.contains(signal));
        later.scripts.retain(|script| !self.scripts.contains(script));
        (self.at, self.restart) = (later.at.or(self.at), self.restart.take().or(later.restart));
        self.patience = self.patience.into_iter().chain(later.patience).min();
        self.signals.extend(later.signals);
        self.scripts.extend(later.scripts);
        self.disused.extend(later.disused);
    }
}

/// Leaves the task as long to let go of them as it has to stop.
pub(super) fn end_leases(asker: &Asker, disused: Vec<Subscription>) {
    let grace = asker.work.group().task(&asker.task).map(|task| task.kill_timeout.0).unwrap_or_default();
    for subscription in disused {
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            subscription.give_up().await;
        });
    }
}

/// What it writes is in no event, since it may show a secret.
pub(super) async fn run_script(site: Arc<Site>, asker: Asker, script: ChangeScript) -> Word {
    let outcome = match timeout(script.timeout.0, exit_code(site, asker, script.clone())).await {
        Ok(Ok(0)) => {
            return Word::News(TaskEventKind::TemplateNews(format!("Ran the change script {:?}", script.command)));
        }
        Ok(Ok(code)) => format!("exited with code {code}"),
        Ok(Err(why)) => format!("could not be run: {why}"),
        Err(_) => format!("took longer than its `timeout` of {}", script.timeout),
    };
    let failure = format!("change script {:?} {outcome}", script.command);
    if script.fail_on_error {
        Word::Abort(format!("its {failure}"))
    } else {
        Word::News(TaskEventKind::TemplateNews(format!("The {failure}")))
    }
}

async fn exit_code(site: Arc<Site>, Asker { work, task }: Asker, script: ChangeScript) -> Result<i32, String> {
    let driver = site.driver(&work, &task)?;
    let prepare = move || {
        let setup = site.setup(work, &task)?;
        let mut scope = setup.scope()?;
        let words: Result<_, _> = [&script.command]
            .into_iter()
            .chain(&script.args)
            .map(|word| scope.fill(word).map(Filled::into_exposed))
            .collect();
        words.map(|words| (setup, words)).map_err(|error| error.to_string())
    };
    let (setup, words) = blocking(prepare).await?;
    let redactor = setup.redactor();
    let run = async { driver.exec(setup, words).await?.capture(0).await };
    run.await.map(|(code, _)| code).map_err(|why| redactor.as_written(&why))
}
