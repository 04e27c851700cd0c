//! Gets one task ready to start, step by step, and then keeps its files up to date.

use std::convert::Infallible;
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::event::TaskEventKind;
use drover_model::input::MissingInputs;
use drover_model::job::Task;
use futures_util::FutureExt;
use futures_util::future::select_all;
use tokio::sync::mpsc;

use super::change::Changes;
use super::credentials::Credentials;
use super::{artifacts, payload, socket, templates};
use crate::blocking::blocking;
use crate::inputs::Asker;
use crate::site::Site;

/// What a hand tells its runner.
pub(super) enum Word {
    News(TaskEventKind),
    /// The task cannot start without these, and gives up its room meanwhile.
    Lacks(MissingInputs),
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
    /// Whether an earlier agent has started the task.
    pub is_running: bool,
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
    let has_files = !task.templates.is_empty() || !task.artifacts.is_empty() || task.dispatch_payload.is_some();
    has_files || task.vault.is_some() || !task.secrets.is_empty() || has_socket(task)
}

/// The socket is of no use without a token. Nomad's servers add a bare `identity` to every job that they hand out.
fn has_socket(task: &Task) -> bool {
    task.all_identities().any(|identity| identity.env || identity.file)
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
    let set_up = || {
        let (site, work, task) = (site.clone(), work.clone(), task.clone());
        blocking(move || site.bare_setup(work, &task).and_then(|setup| setup.make_folders().map(|()| setup)))
    };
    let setup = set_up().await?;
    let credentials = Credentials::new(brief, &setup);
    credentials.recall_secrets().await;
    let mut duties = credentials.obtain().await?;
    if has_socket(&setup.task) {
        let listener = socket::listen(&setup).map_err(|error| format!("cannot make its API socket: {error}"))?;
        let address = setup.scope()?.fill("unix://${NOMAD_SECRETS_DIR}/").map_err(|error| error.to_string())?;
        credentials.set("NOMAD_UNIX_ADDR".into(), &(address.into_exposed() + socket::NAME));
        duties.push(socket::serve(listener, site.config.task_api.clone()).boxed());
    }
    let files = async {
        if setup.task.dispatch_payload.is_some() && !brief.is_running {
            let setup = set_up().await?;
            blocking(move || payload::write(&setup)).await?;
        }
        if !setup.task.artifacts.is_empty() && !brief.is_running {
            artifacts::fetch_all(brief, &set_up().await?).await?;
        }
        templates::keep(brief).await
    };
    let the_rest = async {
        let blocks = credentials.fetch_secrets().await?;
        select_all([credentials.keep_secrets(blocks).boxed(), files.boxed()]).await.0
    };
    select_all(duties.into_iter().chain([the_rest.boxed()])).await.0
}
