//! Shares each fetch of an image among the tasks that wait for it, and removes what the node fetched and no longer uses.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use drover_model::plugin::DockerPlugin;
use drover_supervisor::JournalError;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::engine::{Engine, Error, Identified};
use super::pull::{self, Progress, Source};
use super::records::{Record, Records};
use super::reference::Reference;
use super::{Failure, locked};
use crate::site::sleep;

/// How soon an image is tried again, if somebody else's container holds it or Docker is away.
const REMOVAL_RETRY: Duration = Duration::from_mins(5);

type Fetch = BoxFuture<'static, Result<(), Failure>>;

/// The ids of the images that this node has fetched under a name that the daemon did not have, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Ours(Vec<String>);

impl Record for Ours {
    const PREFIX: &str = "image/";
}

struct Image {
    ours: Ours,
    users: usize,
    /// When it goes, unless it has users.
    due: Instant,
    fetches: HashMap<Source, (WeakShared<Fetch>, watch::Receiver<Progress>)>,
}

pub(super) struct Images {
    engine: Arc<Engine>,
    records: Records,
    plugin: Arc<DockerPlugin>,
    known: Mutex<HashMap<Reference, Image>>,
    released: Notify,
}

/// Keeps an image from being removed.
pub(super) struct Lease {
    images: Arc<Images>,
    name: Reference,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Details {
    pub id: String,
    repo_tags: Option<Vec<String>>,
    pub config: Option<Defaults>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Defaults {
    pub env: Option<Vec<String>>,
}

impl Image {
    fn new(ours: Ours, due: Instant) -> Self {
        Self { ours, users: 0, due, fetches: HashMap::new() }
    }
}

impl Images {
    pub(super) fn new(engine: Arc<Engine>, records: Records, plugin: Arc<DockerPlugin>) -> Result<Self, JournalError> {
        let due = later(plugin.gc.image_delay);
        let image = |(name, ours): (String, Ours)| Some((Reference::read(&name)?, Image::new(ours, due)));
        let known = Mutex::new(records.all()?.into_iter().filter_map(image).collect());
        Ok(Self { engine, records, plugin, known, released: Notify::new() })
    }

    pub(super) fn lease(self: &Arc<Self>, name: &Reference) -> Lease {
        self.edit(name, |image| image.users += 1);
        Lease { images: self.clone(), name: name.clone() }
    }

    fn edit<T>(&self, name: &Reference, edit: impl FnOnce(&mut Image) -> T) -> T {
        edit(locked(&self.known).entry(name.clone()).or_insert_with(|| Image::new(Ours::default(), Instant::now())))
    }

    pub(super) async fn inspect(&self, name: impl std::fmt::Display) -> Result<Option<Details>, Error> {
        self.engine.get(format!("/images/{name}/json")).find().await
    }

    async fn fetch(&self, name: &Reference, source: Source, progress: &watch::Sender<Progress>) -> Result<(), Failure> {
        let before = self.inspect(name).await?.map(|image| image.id);
        pull::fetch(&self.engine, name, source, self.plugin.pull_silence_max, progress).await?;
        let missing = || Failure::Lasting("what was fetched holds no image of that name".into());
        let id = self.inspect(name).await?.ok_or_else(missing)?.id;
        let ours = self.edit(name, |Image { ours, .. }| {
            let is_new = before.is_none_or(|before| ours.0.contains(&before)) && !ours.0.contains(&id);
            ours.0.extend(is_new.then_some(id));
            is_new.then(|| ours.clone())
        });
        if let Some(ours) = ours {
            self.records.note(&name.to_string(), ours).await;
        }
        Ok(())
    }

    /// Removes each image when it is due. It never returns.
    pub(super) async fn collect(&self) {
        loop {
            let next = {
                let mut known = locked(&self.known);
                known.retain(|_, image| image.users > 0 || !image.ours.0.is_empty());
                let idle = known.iter().filter(|(_, image)| image.users == 0 && self.plugin.gc.images);
                idle.map(|(name, image)| (image.due, name.clone(), image.ours.0.clone())).min()
            };
            match next {
                Some((due, name, ids)) if due <= Instant::now() => self.discard(&name, &ids).await,
                _ => tokio::select! {
                    () = self.released.notified() => {}
                    () = sleep(next.map(|(due, ..)| due - Instant::now())) => {}
                },
            }
        }
    }

    async fn discard(&self, name: &Reference, ids: &[String]) {
        if let Err(error) = self.remove(name, ids).await {
            tracing::debug!("an unused image stays: {error}");
            return self.edit(name, |image| image.due = later(REMOVAL_RETRY));
        }
        let is_gone = self.edit(name, |Image { ours, .. }| {
            ours.0.retain(|id| !ids.contains(id));
            ours.0.is_empty()
        });
        if is_gone {
            self.records.remove::<Ours>(&name.to_string()).await;
        }
    }

    /// Nothing is forced, so an image stays if it has a container, or a name that somebody else gave it.
    async fn remove(&self, name: &Reference, ids: &[String]) -> Result<(), Error> {
        let named = self.engine.get(format!("/images/{name}/json")).find::<Identified>().await?.map(|image| image.id);
        for id in ids {
            if Some(id) == named.as_ref() {
                self.engine.delete(format!("/images/{name}")).send().await?;
            } else if self.inspect(id).await?.is_some_and(|image| image.repo_tags.unwrap_or_default().is_empty()) {
                self.engine.delete(format!("/images/{id}")).send().await?;
            }
        }
        Ok(())
    }
}

/// A delay in the settings may be longer than an `Instant` can count.
fn later(delay: Duration) -> Instant {
    Instant::now() + delay.min(Duration::from_secs(u32::MAX.into()))
}

impl Lease {
    /// Joins the fetch that is under way from the same source, or begins one. It ends when nobody waits for it.
    pub(super) fn fetch(&self, source: Source) -> (Shared<Fetch>, watch::Receiver<Progress>) {
        self.images.edit(&self.name, |Image { fetches, .. }| {
            // A fetch drops the sender of its progress when it ends.
            fetches.retain(|_, (_, progress)| progress.has_changed().is_ok());
            if let Some((fetch, progress)) = fetches.get(&source)
                && let Some(fetch) = fetch.upgrade()
            {
                return (fetch, progress.clone());
            }
            let (images, name, from) = (self.images.clone(), self.name.clone(), source.clone());
            let (sender, progress) = watch::channel(Progress::default());
            let fetch = async move { images.fetch(&name, from, &sender).await }.boxed().shared();
            fetches.extend(fetch.downgrade().map(|weak| (source, (weak, progress.clone()))));
            (fetch, progress)
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let due = later(self.images.plugin.gc.image_delay);
        self.images.edit(&self.name, |image| (image.users, image.due) = (image.users - 1, due));
        self.images.released.notify_one();
    }
}
