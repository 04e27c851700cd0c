//! Gets a task's image onto the node, for its start or ahead of it.

use std::sync::Arc;
use std::time::Duration;

use bollard::models::ImageInspect;

use crate::client;
use crate::context::Context;
use crate::image::{
    CredentialError, FetchError, ImageLease, ImageOrigin, ImageSource, find_credentials, is_inside_node,
};
use crate::spec::ImageSpec;

/// A pull's progress is reported after this, and then after twice as long each time, since a task keeps few events.
const FIRST_PROGRESS_DELAY: Duration = Duration::from_secs(5);

/// The text may quote filled-in values, and must be redacted.
#[derive(Debug, thiserror::Error)]
#[error("cannot get the image {image}: {cause}")]
pub(crate) struct ImageUnavailable {
    pub image: String,
    pub cause: ImageError,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ImageError {
    #[error("the task was stopped")]
    Cancelled,
    #[error("its image_pull_timeout of {}s has passed", .0.as_secs_f64())]
    Timeout(Duration),
    #[error("it was removed as soon as it had arrived")]
    Removed,
    #[error("the image of that name on this node was loaded by a job of one of its `trusted_namespaces`")]
    LoadedByAnother,
    #[error("its registry is inside the node, and so only for `trusted_namespaces` unless it is in `local_registries`")]
    InternalRegistry,
    #[error(transparent)]
    Credentials(#[from] CredentialError),
    #[error(transparent)]
    Fetch(#[from] Arc<FetchError>),
    #[error("{0} (the node's own credentials are only for its `trusted_namespaces`)")]
    CredentialsWithheld(Arc<FetchError>),
    #[error(transparent)]
    Docker(#[from] client::Error),
}

impl ImageUnavailable {
    /// Whether every later attempt would fail too.
    pub(crate) fn is_permanent(&self) -> bool {
        match &self.cause {
            ImageError::Fetch(error) | ImageError::CredentialsWithheld(error) => error.is_permanent(),
            ImageError::Docker(error) => error.is_bad_request(),
            ImageError::InternalRegistry | ImageError::LoadedByAnother => true,
            ImageError::Cancelled | ImageError::Timeout(_) | ImageError::Removed | ImageError::Credentials(_) => false,
        }
    }
}

/// Gets a task's image onto the node.
pub(crate) struct ImageGetter<'a> {
    pub context: &'a Context,
    pub spec: &'a ImageSpec,
    pub lease: &'a ImageLease,
    /// Takes messages about progress.
    pub notify: &'a (dyn Fn(String) + Sync),
}

impl ImageGetter<'_> {
    pub(crate) async fn get(&self) -> Result<ImageInspect, ImageError> {
        let ImageSpec { name: image, archive, pull_timeout, .. } = self.spec;
        let client = &self.context.client;
        if let Some(present) = client.inspect_image(image.as_str()).await?
            && self.may_use_as_it_is(present.id.as_deref().unwrap_or_default()).await?
        {
            return Ok(present);
        }
        let verb = if archive.is_some() { "Loading" } else { "Pulling" };
        (self.notify)(format!("{verb} the image {}", self.spec.written));
        let fetched = async {
            match archive {
                Some(archive) => Ok(self.lease.fetch(ImageSource::Archive(archive.clone())).0.await?),
                None => self.pull().await,
            }
        };
        let timeout = pull_timeout.unwrap_or(self.context.plugin.pull_timeout);
        let id = tokio::time::timeout(timeout, fetched).await.map_err(|_| ImageError::Timeout(timeout))??;
        if !self.spec.is_trusted {
            self.context.images.origins.allow(&id, &self.spec.namespace).await;
        }
        client.inspect_image(image.as_str()).await?.ok_or(ImageError::Removed)
    }

    /// Whether the image with this id, which the node has under the task's name for it, needs no fetch.
    async fn may_use_as_it_is(&self, id: &str) -> Result<bool, ImageError> {
        let ImageSpec { name: image, force_pull, archive, namespace, is_trusted, .. } = self.spec;
        let is_fresh = !(*force_pull || image.is_latest() || archive.is_some());
        if *is_trusted {
            return Ok(is_fresh);
        }
        // An untrusted job never pulls over an image that did not come from a registry. It may own that name there, and
        // would then choose what other namespaces run.
        match self.context.images.origins.of(id).await? {
            None => Ok(true),
            Some(ImageOrigin::Loaded) => Err(ImageError::LoadedByAnother),
            Some(ImageOrigin::Pulled { namespaces }) => Ok(is_fresh && namespaces.contains(namespace)),
        }
    }

    /// Returns the id of the image.
    async fn pull(&self) -> Result<String, ImageError> {
        let ImageSpec { name: image, auth, auth_soft_fail, is_trusted, .. } = self.spec;
        let plugin = &*self.context.plugin;
        if !is_trusted && !plugin.local_registries.iter().any(|allowed| allowed == image.registry()) {
            let mut bridges = self.context.networks.bridge_subnets().await?;
            bridges.push(self.context.group_subnet);
            if is_inside_node(image.registry(), &bridges).await {
                return Err(ImageError::InternalRegistry);
            }
        }
        let credentials = match find_credentials(auth.as_ref(), is_trusted.then_some(plugin), image.registry()).await {
            Err(_) if *auth_soft_fail => None,
            found => found?,
        };
        let node_has_credentials = plugin.auth_file.is_some() || plugin.auth_helper.is_some();
        let are_withheld = node_has_credentials && !is_trusted && credentials.is_none();
        let may_retry_without = *auth_soft_fail && credentials.is_some();
        match self.pull_with_progress(ImageSource::Registry(credentials)).await {
            Err(error) if error.is_permanent() && may_retry_without => {
                Ok(self.pull_with_progress(ImageSource::Registry(None)).await?)
            }
            Err(error) if error.is_permanent() && are_withheld => Err(ImageError::CredentialsWithheld(error)),
            outcome => Ok(outcome?),
        }
    }

    async fn pull_with_progress(&self, source: ImageSource) -> Result<String, Arc<FetchError>> {
        let (mut fetch, progress) = self.lease.fetch(source);
        let mut delay = FIRST_PROGRESS_DELAY;
        loop {
            if let Ok(outcome) = tokio::time::timeout(delay, &mut fetch).await {
                return outcome;
            }
            (self.notify)(format!("Pulling the image {}: {}", self.spec.written, *progress.borrow()));
            delay *= 2;
        }
    }
}
