//! Remembers how each image came onto the node, and so which untrusted namespaces may run it.
//!
//! Images are known here by id, since one image can be named in many ways. An image that the node did not fetch is the
//! operator's, and is open to all.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use drover_supervisor::JournalError;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::name::ImageName;
use crate::client::{Client, Error};
use crate::store::{Record, Store};

/// How the node came by an image. The record's key is the image's id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ImageOrigin {
    /// From an archive of a trusted job's.
    Loaded,
    /// From a registry. These untrusted namespaces have shown that they can pull the image themselves.
    Pulled { namespaces: BTreeSet<String> },
}

impl Record for ImageOrigin {
    const PREFIX: &str = "origin/";
}

impl ImageOrigin {
    pub(super) const PULLED: Self = Self::Pulled { namespaces: BTreeSet::new() };
}

/// A fetch that is under way. Its image may be on the daemon before it is on record.
pub(super) struct PendingFetch {
    name: ImageName,
    /// The ids of the images that the daemon had before.
    present: BTreeSet<String>,
}

/// The origins of the images that a node has fetched.
pub(crate) struct ImageOrigins {
    client: Arc<Client>,
    store: Store,
    by_id: Mutex<HashMap<String, ImageOrigin>>,
    pending: Mutex<Vec<Weak<PendingFetch>>>,
}

impl ImageOrigins {
    /// `fetched` are ids that the node is known to have fetched. Release 0.2 recorded no origin for them.
    pub(super) fn new(
        client: Arc<Client>,
        store: Store,
        fetched: impl Iterator<Item = String>,
    ) -> Result<Self, JournalError> {
        let by_id = fetched.map(|id| (id, ImageOrigin::PULLED)).chain(store.all::<ImageOrigin>()?).collect();
        Ok(Self { client, store, by_id: Mutex::new(by_id), pending: Mutex::default() })
    }

    /// `None` for an image of the operator's.
    pub(crate) async fn of(&self, id: &str) -> Result<Option<ImageOrigin>, Error> {
        // Take the pending fetches first: one that ends in between has recorded its image by then.
        let pending = self.pending();
        if let Some(origin) = self.by_id.lock().get(id) {
            return Ok(Some(origin.clone()));
        }
        for fetch in pending.iter().filter(|fetch| !fetch.present.contains(id)) {
            let fetched = self.client.inspect_image(fetch.name.as_str()).await?;
            if fetched.is_some_and(|image| image.id.as_deref() == Some(id)) {
                return Ok(Some(ImageOrigin::PULLED));
            }
        }
        Ok(None)
    }

    /// Notes that an untrusted namespace has pulled an image with its own credentials.
    pub(crate) async fn allow(&self, id: &str, namespace: &str) {
        let changed = match self.by_id.lock().get_mut(id) {
            None => None,
            Some(origin) => {
                let mut namespaces = match origin {
                    ImageOrigin::Loaded => BTreeSet::new(),
                    ImageOrigin::Pulled { namespaces } => std::mem::take(namespaces),
                };
                let is_new = namespaces.insert(namespace.to_owned());
                *origin = ImageOrigin::Pulled { namespaces };
                is_new.then(|| origin.clone())
            }
        };
        if let Some(origin) = changed {
            self.store.put_or_warn(id, origin).await;
        }
    }

    fn pending(&self) -> Vec<Arc<PendingFetch>> {
        let mut pending = self.pending.lock();
        pending.retain(|fetch| fetch.strong_count() > 0);
        pending.iter().filter_map(Weak::upgrade).collect()
    }

    /// Notes which images the daemon has before a fetch, and forgets those that have gone.
    pub(super) async fn begin_fetch(&self, name: &ImageName) -> Result<Arc<PendingFetch>, Error> {
        let known: Vec<_> = self.by_id.lock().keys().cloned().collect();
        let present = BTreeSet::from_iter(self.client.list_images().await?);
        for id in known.iter().filter(|id| !present.contains(*id)) {
            // Another fetch may be bringing the image back.
            if self.pending().is_empty() {
                self.forget(id).await;
            }
        }
        let fetch = Arc::new(PendingFetch { name: name.clone(), present });
        self.pending.lock().push(Arc::downgrade(&fetch));
        Ok(fetch)
    }

    /// Records those of the `ids` that are new to the daemon since the fetch began.
    pub(super) async fn record(&self, fetch: &PendingFetch, ids: Vec<String>, origin: ImageOrigin) {
        for id in ids.into_iter().filter(|id| !fetch.present.contains(id)) {
            let recorded = self.by_id.lock().entry(id.clone()).or_insert_with(|| origin.clone()).clone();
            self.store.put_or_warn(&id, recorded).await;
        }
    }

    async fn forget(&self, id: &str) {
        self.by_id.lock().remove(id);
        self.store.remove::<ImageOrigin>(id).await;
    }
}
