//! The first half of an attempt: gets the image, creates the container and records it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::models::ImageInspect;
use bollard::query_parameters::LogsOptions;
use drover_supervisor::JournalError;
use futures_util::TryStreamExt;

use crate::client::{self, CreateContainer, status};
use crate::context::Context;
use crate::handle::TaskHandle;
use crate::image::{
    CredentialError, FetchError, ImageLease, ImageName, ImageOrigin, ImageSource, find_credentials, is_inside_node,
};
use crate::networks::NetworkError;
use crate::record::ContainerRecord;
use crate::spec::ContainerSpec;
use crate::{labels, pause};

/// A pull's progress is reported after this, and then after twice as long each time, since a task keeps few events.
const FIRST_PROGRESS_DELAY: Duration = Duration::from_secs(5);
const PAUSE_START_TIMEOUT: Duration = Duration::from_secs(60);

/// Why an attempt did not get as far as a container. The text may quote filled-in values, and must be redacted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LaunchError {
    #[error("cannot get the image {image}: {cause}")]
    Image { image: String, cause: ImageError },
    #[error(transparent)]
    Network(#[from] NetworkError),
    #[error("cannot join the group's network: {0}")]
    Pause(#[from] PauseError),
    #[error(transparent)]
    Docker(#[from] client::Error),
    #[error(transparent)]
    Record(#[from] JournalError),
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

#[derive(Debug, thiserror::Error)]
pub(crate) enum PauseError {
    #[error("cannot copy drover's program for the container that holds it: {0}")]
    CopyProgram(io::Error),
    #[error(transparent)]
    Image(#[from] Arc<FetchError>),
    #[error(transparent)]
    Start(#[from] client::Error),
    #[error("Docker does not see the agent's mounts, or lets no container use setns")]
    NotJoined,
}

impl LaunchError {
    /// Whether every later attempt would fail too.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Image { cause: ImageError::Fetch(error) | ImageError::CredentialsWithheld(error), .. }
            | Self::Pause(PauseError::Image(error)) => error.is_permanent(),
            Self::Image { cause: ImageError::Docker(error), .. }
            | Self::Network(NetworkError::Docker(error))
            | Self::Docker(error) => error.is_bad_request(),
            Self::Image { cause: ImageError::InternalRegistry | ImageError::LoadedByAnother, .. } => true,
            Self::Image { .. } | Self::Network(_) | Self::Pause(_) | Self::Record(_) => false,
        }
    }
}

/// Creates a task's container, and returns its record with the leases on its images. The container is on record before
/// it starts, so that the next agent knows of it.
pub(crate) async fn create(
    context: &Context,
    handle: &TaskHandle,
    spec: &mut ContainerSpec,
    attempt: u64,
) -> Result<(ContainerRecord, Vec<ImageLease>), LaunchError> {
    let lease = context.images.lease(&spec.image);
    let getter = ImageGetter { context, handle, spec, lease: &lease };
    let image = tokio::select! {
        image = getter.get() => image,
        () = handle.cancelled() => Err(ImageError::Cancelled),
    };
    let image = image.map_err(|cause| LaunchError::Image { image: spec.config.image.clone(), cause })?;
    spec.inherit_env(&image.config.and_then(|config| config.env).unwrap_or_default());
    let mut leases = vec![lease];
    let mut pause_id = None;
    if let Some(namespace) = spec.network_namespace.clone() {
        let lease = context.images.lease(&ImageName::of_pause(context.node_id));
        let id = start_pause(context, spec, &lease, &namespace).await?;
        spec.join_container_network(&id);
        leases.push(lease);
        pause_id = Some(id);
    } else if let Some(network) = context.networks.lease(spec.config.network_mode.as_deref(), spec.namespace()).await? {
        spec.use_network(network);
    }
    let created = create_and_record(context, handle, spec, attempt, pause_id.clone()).await;
    if let (Err(_), Some(pause_id)) = (&created, &pause_id) {
        context.client.remove_container(pause_id).await;
    }
    Ok((created?, leases))
}

async fn create_and_record(
    context: &Context,
    handle: &TaskHandle,
    spec: &ContainerSpec,
    attempt: u64,
    pause_id: Option<String>,
) -> Result<ContainerRecord, LaunchError> {
    let record = ContainerRecord {
        attempt,
        id: create_container(context, &spec.name, &spec.request).await?,
        pause_id,
        image: spec.image.clone(),
        tty: spec.config.tty,
        advertise_ipv6: spec.config.advertise_ipv6_address,
        logs: spec.logs.clone(),
        boot_id: context.boot_id.clone(),
        is_pinned: spec.pins.is_some(),
        started: None,
        ended: None,
        is_expired: false,
        relayed_from: None,
    };
    if let Err(error) = context.store.put(handle.key.as_str(), record.clone()).await {
        context.client.remove_container(&record.id).await;
        return Err(error.into());
    }
    Ok(record)
}

/// Returns the container's id. Another of that name makes way only if it is left from an earlier attempt of this task.
async fn create_container(context: &Context, name: &str, request: &CreateContainer) -> Result<String, client::Error> {
    let client = &context.client;
    let created = client.create_container(name, request).await;
    if created.as_ref().is_err_and(|error| error.status() == Some(status::CONFLICT))
        && let Some(other) = client.inspect_container(name).await?
        && let (Some(id), Some(config)) = (other.id, other.config)
        && is_same_task(&config.labels, &request.body.labels)
    {
        client.remove_container(&id).await;
        return client.create_container(name, request).await;
    }
    created
}

fn is_same_task(one: &labels::Labels, other: &labels::Labels) -> bool {
    [labels::NODE, labels::TASK].into_iter().all(|name| labels::get(one, name) == labels::get(other, name))
}

/// Starts a pause container in the group's network namespace, and returns its id.
async fn start_pause(
    context: &Context,
    spec: &mut ContainerSpec,
    lease: &ImageLease,
    namespace: &Path,
) -> Result<String, LaunchError> {
    let files = context.pause_program.files().await.map_err(PauseError::CopyProgram)?;
    if context.client.inspect_image(lease.name.as_str()).await?.is_none() {
        lease.fetch(ImageSource::Empty).0.await.map_err(PauseError::Image)?;
    }
    let body = pause::split_request(&mut spec.request.body, lease.name.to_string(), namespace, files);
    let id = create_container(context, &format!("{}-network", spec.name), &CreateContainer { body, mac_address: None })
        .await?;
    let joined = tokio::time::timeout(PAUSE_START_TIMEOUT, await_pause(context, &id)).await;
    if let Err(error) = joined.unwrap_or(Err(PauseError::NotJoined)) {
        context.client.remove_container(&id).await;
        return Err(error.into());
    }
    Ok(id)
}

/// Starts a pause container, and waits for the line that it writes once it is in the namespace.
async fn await_pause(context: &Context, id: &str) -> Result<(), PauseError> {
    context.client.start_container(id).await?;
    let mut log = context.client.logs(id, LogsOptions { follow: true, ..LogsOptions::default() });
    while let Some(line) = log.try_next().await? {
        match line {
            LogOutput::StdOut { .. } => return Ok(()),
            complaint => tracing::warn!("pause container {id}: {}", complaint.to_string().trim_end()),
        }
    }
    Err(PauseError::NotJoined)
}

/// Gets a task's image onto the node.
struct ImageGetter<'a> {
    context: &'a Context,
    handle: &'a TaskHandle,
    spec: &'a ContainerSpec,
    lease: &'a ImageLease,
}

impl ImageGetter<'_> {
    async fn get(&self) -> Result<ImageInspect, ImageError> {
        let ContainerSpec { config, image, archive, .. } = self.spec;
        let client = &self.context.client;
        if let Some(present) = client.inspect_image(image.as_str()).await?
            && self.may_use_as_it_is(present.id.as_deref().unwrap_or_default()).await?
        {
            return Ok(present);
        }
        let verb = if archive.is_some() { "Loading" } else { "Pulling" };
        self.handle.notify(format!("{verb} the image {}", self.spec.written_image()));
        let fetched = async {
            match archive {
                Some(archive) => Ok(self.lease.fetch(ImageSource::Archive(archive.clone())).0.await?),
                None => self.pull().await,
            }
        };
        let timeout = config.image_pull_timeout.map_or(self.context.plugin.pull_timeout, |timeout| timeout.0);
        let id = tokio::time::timeout(timeout, fetched).await.map_err(|_| ImageError::Timeout(timeout))??;
        if !self.spec.is_trusted {
            self.context.images.origins.allow(&id, &self.spec.namespace).await;
        }
        client.inspect_image(image.as_str()).await?.ok_or(ImageError::Removed)
    }

    /// Whether the image with this id, which the node has under the task's name for it, needs no fetch.
    async fn may_use_as_it_is(&self, id: &str) -> Result<bool, ImageError> {
        let ContainerSpec { config, image, archive, namespace, is_trusted, .. } = self.spec;
        let is_fresh = !(config.force_pull || image.is_latest() || archive.is_some());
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
        let ContainerSpec { config, image, is_trusted, .. } = self.spec;
        let plugin = &*self.context.plugin;
        if !is_trusted && !plugin.local_registries.iter().any(|allowed| allowed == image.registry()) {
            let mut bridges = self.context.networks.bridge_subnets().await?;
            bridges.push(self.context.group_subnet);
            if is_inside_node(image.registry(), &bridges).await {
                return Err(ImageError::InternalRegistry);
            }
        }
        let credentials =
            match find_credentials(config.auth.as_ref(), is_trusted.then_some(plugin), image.registry()).await {
                Err(_) if config.auth_soft_fail => None,
                found => found?,
            };
        let node_has_credentials = plugin.auth_file.is_some() || plugin.auth_helper.is_some();
        let are_withheld = node_has_credentials && !is_trusted && credentials.is_none();
        let may_retry_without = config.auth_soft_fail && credentials.is_some();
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
            self.handle.notify(format!("Pulling the image {}: {}", self.spec.written_image(), *progress.borrow()));
            delay *= 2;
        }
    }
}
