//! Shares each fetch of an image among the tasks that wait for it, and removes what the node fetched and no longer uses.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::sleep_or_forever;
use drover_model::plugin::DockerPlugin;
use drover_supervisor::JournalError;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::fetch::{FetchError, ImageSource, Progress, fetch};
use super::name::ImageName;
use super::origin::{ImageOrigin, ImageOrigins};
use crate::client::{Client, Error};
use crate::store::{Record, Store};

/// How soon the removal of an image is tried again, if somebody else's container holds it or Docker is away.
const REMOVAL_RETRY_DELAY: Duration = Duration::from_mins(5);
/// How long a prefetched image waits for its first task. The allocation that is replaced may take an hour to stop.
const PREFETCHED_KEPT_MIN: Duration = Duration::from_hours(2);

/// Resolves to the id of the image.
type Fetch = BoxFuture<'static, Result<String, Arc<FetchError>>>;

/// The ids of the images that this node has fetched under a name that the daemon did not have, oldest first. Only these
/// are ever removed. The record's key is that name.
#[derive(Clone, Default, Serialize, Deserialize)]
struct OwnedIds(Vec<String>);

impl Record for OwnedIds {
    const PREFIX: &str = "image/";
}

/// What the node knows of the images under one name.
struct Entry {
    owned: OwnedIds,
    leases: usize,
    /// When the owned images are removed, unless there are leases.
    remove_at: Instant,
    fetches: HashMap<ImageSource, (WeakShared<Fetch>, watch::Receiver<Progress>)>,
}

impl Entry {
    fn new(owned: OwnedIds, remove_at: Instant) -> Self {
        Self { owned, leases: 0, remove_at, fetches: HashMap::new() }
    }
}

/// The images that a node uses.
pub(crate) struct Images {
    client: Arc<Client>,
    store: Store,
    plugin: Arc<DockerPlugin>,
    pub origins: ImageOrigins,
    entries: Mutex<HashMap<ImageName, Entry>>,
    lease_dropped: Notify,
}

/// Keeps an image from being removed.
pub(crate) struct ImageLease {
    images: Arc<Images>,
    pub name: ImageName,
    /// How long the image stays once the lease is dropped.
    delay: Duration,
}

impl Images {
    pub(crate) fn new(client: Arc<Client>, store: Store, plugin: Arc<DockerPlugin>) -> Result<Self, JournalError> {
        let remove_at = after(plugin.gc.image_delay);
        let entry = |(name, owned): (String, OwnedIds)| Some((ImageName::parse(&name)?, Entry::new(owned, remove_at)));
        let owned = store.all::<OwnedIds>()?;
        let origins = ImageOrigins::new(client.clone(), store.clone(), owned.values().flat_map(|ids| ids.0.clone()))?;
        let entries = Mutex::new(owned.into_iter().filter_map(entry).collect());
        Ok(Self { client, store, plugin, origins, entries, lease_dropped: Notify::new() })
    }

    pub(crate) fn lease(self: &Arc<Self>, name: &ImageName) -> ImageLease {
        self.edit(name, |entry| entry.leases += 1);
        ImageLease { images: self.clone(), name: name.clone(), delay: self.plugin.gc.image_delay }
    }

    fn edit<T>(&self, name: &ImageName, edit: impl FnOnce(&mut Entry) -> T) -> T {
        edit(self.entries.lock().entry(name.clone()).or_insert_with(|| Entry::new(OwnedIds::default(), Instant::now())))
    }

    /// The id of the image that has this name now.
    async fn id_of(&self, name: &ImageName) -> Result<Option<String>, Error> {
        Ok(self.client.inspect_image(name.as_str()).await?.and_then(|image| image.id))
    }

    async fn fetch(
        &self,
        name: &ImageName,
        source: ImageSource,
        progress: &watch::Sender<Progress>,
    ) -> Result<String, FetchError> {
        let old_id = self.id_of(name).await?;
        let is_archive = matches!(source, ImageSource::Archive(_));
        let pending = self.origins.begin_fetch(name).await?;
        let fetched = fetch(&self.client, name, source, self.plugin.pull_silence_max, progress).await;
        if is_archive {
            // An archive may hold other images too, and even a load that fails may have left some.
            self.origins.record(&pending, self.client.list_images().await?, ImageOrigin::Loaded).await;
        }
        fetched?;
        let id = self.id_of(name).await?.ok_or(FetchError::WrongName)?;
        self.origins.record(&pending, vec![id.clone()], ImageOrigin::PULLED).await;
        let changed = self.edit(name, |Entry { owned, .. }| {
            let owns_name = old_id.is_none_or(|old_id| owned.0.contains(&old_id));
            if !owns_name || owned.0.contains(&id) {
                return None;
            }
            owned.0.push(id.clone());
            Some(owned.clone())
        });
        if let Some(owned) = changed {
            self.store.put_or_warn(name.as_str(), owned).await;
        }
        Ok(id)
    }

    /// Removes each unused image when its time has come. This never returns.
    pub(crate) async fn collect_garbage(&self) {
        loop {
            let next = self.next_removal();
            if let Some((remove_at, name, ids)) = &next
                && *remove_at <= Instant::now()
            {
                self.remove_and_forget(name, ids).await;
                continue;
            }
            tokio::select! {
                () = self.lease_dropped.notified() => {}
                () = sleep_or_forever(next.map(|(remove_at, ..)| remove_at - Instant::now())) => {}
            }
        }
    }

    /// The earliest removal that is planned: its time, and the name and ids of its images.
    fn next_removal(&self) -> Option<(Instant, ImageName, Vec<String>)> {
        let mut entries = self.entries.lock();
        entries.retain(|_, entry| entry.leases > 0 || !entry.owned.0.is_empty());
        let unused = entries.iter().filter(|(_, entry)| entry.leases == 0 && self.plugin.gc.images);
        unused.map(|(name, entry)| (entry.remove_at, name.clone(), entry.owned.0.clone())).min()
    }

    async fn remove_and_forget(&self, name: &ImageName, ids: &[String]) {
        if let Err(error) = self.remove(name, ids).await {
            tracing::debug!("an unused image stays: {error}");
            return self.edit(name, |entry| entry.remove_at = after(REMOVAL_RETRY_DELAY));
        }
        let owns_none = self.edit(name, |Entry { owned, .. }| {
            owned.0.retain(|id| !ids.contains(id));
            owned.0.is_empty()
        });
        if owns_none {
            self.store.remove::<OwnedIds>(name.as_str()).await;
        }
    }

    /// Nothing is forced, so an image stays if it has a container, or a name that somebody else gave it.
    async fn remove(&self, name: &ImageName, ids: &[String]) -> Result<(), Error> {
        let named = self.id_of(name).await?;
        for id in ids {
            if Some(id) == named.as_ref() {
                self.client.remove_image(name.as_str()).await?;
            } else if let Some(image) = self.client.inspect_image(id).await?
                && image.repo_tags.unwrap_or_default().is_empty()
            {
                self.client.remove_image(id).await?;
            }
        }
        Ok(())
    }
}

/// The instant after a delay. One from the settings may be longer than an `Instant` can count.
fn after(delay: Duration) -> Instant {
    Instant::now() + delay.min(Duration::from_secs(u32::MAX.into()))
}

impl ImageLease {
    /// Has the image stay for a task that is still to come.
    pub(crate) fn release_prefetched(mut self) {
        self.delay = self.delay.max(PREFETCHED_KEPT_MIN);
    }

    /// Joins the fetch that is under way from the same source, or begins one. A fetch ends when nobody waits for it.
    pub(crate) fn fetch(&self, source: ImageSource) -> (Shared<Fetch>, watch::Receiver<Progress>) {
        self.images.edit(&self.name, |Entry { fetches, .. }| {
            // A fetch drops the sender of its progress when it ends.
            fetches.retain(|_, (_, progress)| progress.has_changed().is_ok());
            if let Some((fetch, progress)) = fetches.get(&source)
                && let Some(fetch) = fetch.upgrade()
            {
                return (fetch, progress.clone());
            }
            let (fetch, progress) = self.begin_fetch(source.clone());
            if let Some(weak) = fetch.downgrade() {
                fetches.insert(source, (weak, progress.clone()));
            }
            (fetch, progress)
        })
    }

    fn begin_fetch(&self, source: ImageSource) -> (Shared<Fetch>, watch::Receiver<Progress>) {
        let images = self.images.clone();
        let name = self.name.clone();
        let (sender, progress) = watch::channel(Progress::default());
        let fetch = async move { images.fetch(&name, source, &sender).await.map_err(Arc::new) };
        (fetch.boxed().shared(), progress)
    }
}

impl Drop for ImageLease {
    fn drop(&mut self) {
        self.images.edit(&self.name, |entry| {
            entry.leases -= 1;
            entry.remove_at = after(self.delay);
        });
        self.images.lease_dropped.notify_one();
    }
}
