//! Gets one task ready to start, step by step, and then keeps its files up to date.

use std::convert::Infallible;
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::event::Happening;
use drover_model::input::Lacking;
use drover_model::job::Task;
use tokio::sync::mpsc;

use super::change::Changes;
use super::templates;
use crate::blocking::blocking;
use crate::inputs::Asker;
use crate::site::Site;

/// What a hand tells its runner.
pub(super) enum Word {
    News(Happening),
    /// The task cannot start without these, and gives up its room meanwhile.
    Lacks(Lacking),
    Ready,
    Changed(Changes),
    /// It cannot be got ready.
    Failed(String),
    /// It runs, and must be stopped as failed.
    Abort(String),
}

pub(super) struct Brief {
    pub site: Arc<Site>,
    pub asker: Asker,
    /// Whether to render again what has been rendered.
    pub afresh: bool,
    /// If it was waiting under an earlier agent.
    pub waiting_since: Option<Timestamp>,
    pub words: mpsc::Sender<Word>,
}

impl Brief {
    pub(super) async fn tell(&self, word: Word) {
        self.words.send(word).await.ok();
    }
}

pub(super) fn is_needed(task: &Task) -> bool {
    !task.templates.is_empty()
}

/// It is dropped when the task has ended for good.
pub(super) async fn work(brief: Brief) {
    let Err(why) = steps(&brief).await;
    brief.tell(Word::Failed(why)).await;
}

/// They are taken again for a running task when the agent restarts, so each must leave alone what it has done.
async fn steps(brief: &Brief) -> Result<Infallible, String> {
    let (site, Asker { work, task }) = (brief.site.clone(), brief.asker.clone());
    if let Some(news) = site.ground.prepare(&site, &work).await? {
        brief.tell(Word::News(news)).await;
    }
    blocking(move || site.bare_setup(work, &task)?.make_folders()).await?;
    templates::keep(brief).await
}
