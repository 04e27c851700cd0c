//! The first half of an attempt: gets the image, creates the container and records it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use drover_supervisor::JournalError;
use futures_util::TryStreamExt;

use crate::client::{self, CreateContainer, status};
use crate::context::Context;
use crate::handle::TaskHandle;
use crate::image::{FetchError, ImageLease, ImageName, ImageSource};
use crate::image_getter::{ImageError, ImageGetter, ImageUnavailable};
use crate::networks::NetworkError;
use crate::record::ContainerRecord;
use crate::spec::ContainerSpec;
use crate::{labels, pause};

const PAUSE_START_TIMEOUT: Duration = Duration::from_secs(60);

/// Why an attempt did not get as far as a container. The text may quote filled-in values, and must be redacted.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LaunchError {
    #[error(transparent)]
    Image(#[from] ImageUnavailable),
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
            Self::Image(error) => error.is_permanent(),
            Self::Pause(PauseError::Image(error)) => error.is_permanent(),
            Self::Network(NetworkError::Docker(error)) | Self::Docker(error) => error.is_bad_request(),
            Self::Network(_) | Self::Pause(_) | Self::Record(_) => false,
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
    let lease = context.images.lease(&spec.image.name);
    let getter = ImageGetter { context, spec: &spec.image, lease: &lease, notify: &|message| handle.notify(message) };
    let image = tokio::select! {
        image = getter.get() => image,
        () = handle.cancelled() => Err(ImageError::Cancelled),
    };
    let image = image.map_err(|cause| ImageUnavailable { image: spec.image.written.clone(), cause })?;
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
        image: spec.image.name.clone(),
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
