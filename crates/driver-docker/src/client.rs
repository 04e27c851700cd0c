//! Docker's Engine API on a Unix socket, through `bollard`.
//!
//! This adds what the driver needs beyond it: a connection that outlasts the daemon's restarts, a range of API versions,
//! timeouts, and errors that tell a refusal from a daemon that is away.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::container::{LogOutput, StopContainerResult};
use bollard::errors::Error as ApiError;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStatsResponse, ContainerSummary, CreateImageInfo,
    ExecConfig, ExecInspectResponse, ImageInspect, Network, NetworkCreateRequest, NetworkInspect, SystemInfo,
    SystemInfoCgroupDriverEnum, SystemInfoCgroupVersionEnum, SystemVersion,
};
use bollard::query_parameters as query;
use bollard::{ClientVersion, Docker};
use bytes::Bytes;
use drover_supervisor::{SLICE, protect_reserved_memory};
use futures_util::stream::{BoxStream, Stream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future};
use parking_lot::Mutex;
use serde::Serialize;

use crate::networks::DEFAULT_BRIDGE;

/// The oldest and the newest API, by minor version, that the driver's requests were written for.
const API_MIN: usize = 40;
const API_MAX: usize = 44;
/// From this API on, a MAC address belongs to an endpoint, and no longer to the container.
const API_WITH_ENDPOINT_MAC: usize = 44;
/// How long a daemon may take over a request that does not wait for a container or a registry.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(5);
/// For `bollard`'s own timeout, which would also end the requests that do wait.
const NO_TIMEOUT_SECONDS: u64 = u32::MAX as u64;
/// The pause before a daemon that did not answer is asked again.
pub(crate) const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The HTTP status codes that the driver acts on.
pub(crate) mod status {
    pub(crate) const BAD_REQUEST: u16 = 400;
    pub(crate) const NOT_FOUND: u16 = 404;
    pub(crate) const CONFLICT: u16 = 409;
    pub(crate) const TOO_MANY_REQUESTS: u16 = 429;
    pub(crate) const INTERNAL_SERVER_ERROR: u16 = 500;
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The request may or may not have been carried out.
    #[error("Docker does not answer: {0}")]
    Unreachable(#[from] Unreachable),
    #[error("Docker says: {message}")]
    Refused { status: u16, message: String },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreachable {
    #[error("{}: {cause}", socket.display())]
    Connect { socket: PathBuf, cause: io::Error },
    #[error(transparent)]
    Transport(Box<ApiError>),
    #[error("{} seconds have passed", REQUEST_TIMEOUT.as_secs())]
    Timeout,
    #[error("its API {version} is older than 1.{API_MIN}")]
    ApiTooOld { version: String },
    #[error("it has stopped")]
    Stopped,
}

impl Error {
    fn new(error: ApiError, socket: &Path) -> Self {
        let cannot_connect = |cause| Unreachable::Connect { socket: socket.to_owned(), cause }.into();
        match error {
            ApiError::DockerResponseServerError { status_code: status, message } => {
                let message = if message.trim().is_empty() { status.to_string() } else { message.trim().to_owned() };
                Self::Refused { status, message }
            }
            // A pull that fails after its response has begun has no status of its own.
            ApiError::DockerStreamError { error } => {
                Self::Refused { status: status::INTERNAL_SERVER_ERROR, message: error }
            }
            ApiError::SocketNotFoundError(_) => {
                cannot_connect(socket.metadata().err().unwrap_or_else(|| io::ErrorKind::NotFound.into()))
            }
            ApiError::HyperLegacyError { err } if err.is_connect() => {
                let cause = std::error::Error::source(&err).map_or_else(|| err.to_string(), ToString::to_string);
                cannot_connect(io::Error::other(cause))
            }
            other => Unreachable::Transport(Box::new(other)).into(),
        }
    }

    /// The HTTP status, if Docker refused the request.
    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Unreachable(_) => None,
            Self::Refused { status, .. } => Some(*status),
        }
    }

    /// Whether the request itself is at fault, so that repeating it is of no use.
    pub(crate) fn is_bad_request(&self) -> bool {
        self.status() == Some(status::BAD_REQUEST)
    }
}

/// A response that arrives in parts. The request is sent when the stream is first polled, and has no timeout.
pub(crate) type Streamed<'a, T> = BoxStream<'a, Result<T, Error>>;

/// The request to create a container.
#[derive(Clone, Default, Serialize)]
pub(crate) struct CreateContainer {
    #[serde(flatten)]
    pub body: ContainerCreateBody,
    /// `bollard` follows the newest API, which has dropped this field. Daemons before API 1.44 read no other.
    #[serde(rename = "MacAddress", skip_serializing_if = "Option::is_none")]
    pub mac_address: Option<String>,
}

impl CreateContainer {
    /// The request as a daemon with this minor version of the API wants it.
    fn for_daemon(&self, api: usize, cgroup_parent: Option<String>) -> Self {
        let mut request = self.clone();
        let host = request.body.host_config.get_or_insert_default();
        host.cgroup_parent = cgroup_parent;
        if let Some(address) = request.mac_address.take_if(|_| api >= API_WITH_ENDPOINT_MAC) {
            let network = host.network_mode.clone().unwrap_or_else(|| DEFAULT_BRIDGE.into());
            let endpoints =
                request.body.networking_config.get_or_insert_default().endpoints_config.get_or_insert_default();
            endpoints.entry(network).or_default().mac_address = Some(address);
        }
        request
    }
}

/// Where containers go, so that the kernel weighs them against the supervisor's tasks. A rootless daemon cannot reach
/// the slice, and on v1 systemd would move the supervisor's processes out of the cgroups in a slice that it manages.
fn cgroup_parent(daemon: &SystemInfo) -> Option<String> {
    let is_rootless = daemon.security_options.iter().flatten().any(|option| option.contains("rootless"));
    match (daemon.cgroup_driver.filter(|_| !is_rootless)?, daemon.cgroup_version) {
        (SystemInfoCgroupDriverEnum::CGROUPFS, _) => Some(format!("/{SLICE}")),
        (SystemInfoCgroupDriverEnum::SYSTEMD, Some(SystemInfoCgroupVersionEnum::_2)) => Some(SLICE.into()),
        _ => None,
    }
}

#[derive(Serialize)]
struct CreateNetwork<'a> {
    #[serde(flatten)]
    body: &'a NetworkCreateRequest,
    /// Without this field, which `bollard` lacks too, daemons before API 1.44 let two networks have one name.
    #[serde(rename = "CheckDuplicate")]
    check_duplicate: bool,
}

/// Has `docker` send `body` in place of the one that its method is given.
fn with_body(docker: Docker, body: &impl Serialize) -> Result<Docker, ApiError> {
    let body = Bytes::from(serde_json::to_vec(body)?);
    Ok(docker.with_request_modifier(move |request| request.map(|_| bollard::body_full(body.clone()))))
}

fn filters<const N: usize>(pairs: [(&str, &str); N]) -> Option<HashMap<String, Vec<String>>> {
    Some(pairs.into_iter().map(|(name, value)| (name.to_owned(), vec![value.to_owned()])).collect())
}

/// The minor version of the newest API that both sides know, or of the daemon's oldest if that is newer still.
fn agreed_api(daemon: &SystemVersion) -> Option<usize> {
    let minor = |version: &Option<String>| version.as_ref()?.strip_prefix("1.")?.parse::<usize>().ok();
    let newest = minor(&daemon.api_version).filter(|&newest| newest >= API_MIN)?;
    Some(newest.min(API_MAX).max(minor(&daemon.min_api_version).unwrap_or(0)))
}

/// A client of one daemon. Each request has a connection of its own.
pub(crate) struct Client {
    pub socket: PathBuf,
    /// Set once a version of the API is agreed.
    negotiated: Mutex<Option<Docker>>,
    /// What the daemon has said of itself since then.
    info: Mutex<Option<Arc<SystemInfo>>>,
}

impl Client {
    pub(crate) fn new(socket: PathBuf) -> Self {
        Self { socket, negotiated: Mutex::new(None), info: Mutex::new(None) }
    }

    /// Agrees on a version of the API anew. A daemon that has been away may have come back as another release.
    pub(crate) async fn negotiate(&self) -> Result<SystemVersion, Error> {
        Ok(self.connect().await?.1)
    }

    async fn connect(&self) -> Result<(Docker, SystemVersion), Error> {
        let connect = |api| Docker::connect_with_unix(&self.socket.to_string_lossy(), NO_TIMEOUT_SECONDS, &api);
        let version = async { connect(*bollard::API_DEFAULT_VERSION)?.negotiate_version().await?.version().await };
        let version = self.with_timeout(version).await?;
        let too_old = || Unreachable::ApiTooOld { version: version.api_version.clone().unwrap_or_default() };
        let api = ClientVersion { major_version: 1, minor_version: agreed_api(&version).ok_or_else(too_old)? };
        let docker = connect(api).map_err(|error| self.error(error))?;
        *self.negotiated.lock() = Some(docker.clone());
        *self.info.lock() = None;
        Ok((docker, version))
    }

    async fn docker(&self) -> Result<Docker, Error> {
        let negotiated = self.negotiated.lock().clone();
        match negotiated {
            Some(docker) => Ok(docker),
            None => Ok(self.connect().await?.0),
        }
    }

    fn error(&self, error: ApiError) -> Error {
        Error::new(error, &self.socket)
    }

    async fn with_timeout<T>(&self, request: impl Future<Output = Result<T, ApiError>>) -> Result<T, Error> {
        let response = tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|_| Unreachable::Timeout)?;
        response.map_err(|error| self.error(error))
    }

    /// `None` if there is no such thing.
    async fn find<T>(&self, request: impl Future<Output = Result<T, ApiError>>) -> Result<Option<T>, Error> {
        match self.with_timeout(request).await {
            Err(error) if error.status() == Some(status::NOT_FOUND) => Ok(None),
            response => response.map(Some),
        }
    }

    fn stream<'a, T: 'a, S>(&'a self, request: impl FnOnce(Docker) -> S + Send + 'a) -> Streamed<'a, T>
    where
        S: Stream<Item = Result<T, ApiError>> + Send + 'a,
    {
        let response = self.docker().map_ok(|docker| request(docker).map_err(|error| self.error(error)));
        response.try_flatten_stream().boxed()
    }

    /// A daemon that refuses to describe itself, as behind a proxy that filters requests, has an empty description.
    pub(crate) async fn info(&self) -> Result<Arc<SystemInfo>, Error> {
        if let Some(known) = self.info.lock().clone() {
            return Ok(known);
        }
        let info = match self.with_timeout(self.docker().await?.info()).await {
            Err(Error::Unreachable(Unreachable::Transport(error)))
                if matches!(*error, ApiError::JsonDataError { .. }) =>
            {
                SystemInfo::default()
            }
            Err(Error::Refused { .. }) => SystemInfo::default(),
            info => info?,
        };
        Ok(self.info.lock().insert(Arc::new(info)).clone())
    }

    /// Returns the new container's id.
    pub(crate) async fn create_container(&self, name: &str, request: &CreateContainer) -> Result<String, Error> {
        let docker = self.docker().await?;
        let request = request.for_daemon(docker.client_version().minor_version, cgroup_parent(&*self.info().await?));
        let docker = with_body(docker, &request).map_err(|error| self.error(error))?;
        let options = query::CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        Ok(self.with_timeout(docker.create_container(Some(options), ContainerCreateBody::default())).await?.id)
    }

    pub(crate) async fn start_container(&self, id: &str) -> Result<(), Error> {
        self.with_timeout(self.docker().await?.start_container(id, None)).await?;
        tokio::task::spawn_blocking(protect_reserved_memory);
        Ok(())
    }

    pub(crate) async fn inspect_container(&self, id: &str) -> Result<Option<ContainerInspectResponse>, Error> {
        self.find(self.docker().await?.inspect_container(id, None)).await
    }

    /// The containers with this label, running or not.
    pub(crate) async fn list_containers(&self, label: &str) -> Result<Vec<ContainerSummary>, Error> {
        let options =
            query::ListContainersOptions { all: true, filters: filters([("label", label)]), ..Default::default() };
        self.with_timeout(self.docker().await?.list_containers(Some(options))).await
    }

    pub(crate) async fn kill_container(&self, id: &str, signal: &str) -> Result<(), Error> {
        let options = query::KillContainerOptions { signal: signal.to_owned() };
        self.with_timeout(self.docker().await?.kill_container(id, Some(options))).await
    }

    /// Sends a container its stop signal, and waits for as long as it runs on.
    pub(crate) async fn stop_container(&self, id: &str) -> Result<StopContainerResult, Error> {
        let never_kill = query::StopContainerOptions { t: Some(-1), signal: None };
        self.docker().await?.stop_container(id, Some(never_kill)).await.map_err(|error| self.error(error))
    }

    /// Resolves when the container is not running, or the daemon ends the wait.
    pub(crate) async fn wait_container(&self, id: &str) -> Result<(), Error> {
        match self.docker().await?.wait_container(id, None).next().await {
            // `bollard` makes an error of any exit code but 0.
            None | Some(Ok(_) | Err(ApiError::DockerContainerWaitError { .. })) => Ok(()),
            Some(Err(error)) => Err(self.error(error)),
        }
    }

    /// Removes a container and its anonymous volumes. A failure is only logged: the container is found later, as a stray.
    pub(crate) async fn remove_container(&self, id: &str) {
        let options = query::RemoveContainerOptions { force: true, v: true, link: false };
        let removal = async { self.find(self.docker().await?.remove_container(id, Some(options))).await };
        if let Err(error) = removal.await {
            tracing::warn!("cannot remove container {id}: {error}");
        }
        tokio::task::spawn_blocking(protect_reserved_memory);
    }

    /// Returns once Docker has attached the stream, so that none of the output is missed from then on.
    pub(crate) async fn attach_container(&self, id: &str) -> Result<Streamed<'_, LogOutput>, Error> {
        let options = query::AttachContainerOptions { stream: true, stdout: true, stderr: true, ..Default::default() };
        let attached = self.with_timeout(self.docker().await?.attach_container(id, Some(options))).await?;
        Ok(attached.output.map_err(|error| self.error(error)).boxed())
    }

    /// Both streams of a container's log.
    pub(crate) fn logs(&self, id: &str, options: query::LogsOptions) -> Streamed<'_, LogOutput> {
        // The daemon ends a log that it cannot read on with a frame about itself, which `bollard` takes for bad data.
        let is_daemons_frame =
            |error: &ApiError| matches!(error, ApiError::IOError { err } if err.kind() == io::ErrorKind::InvalidData);
        let id = id.to_owned();
        self.stream(move |docker| {
            let log = docker.logs(&id, Some(query::LogsOptions { stdout: true, stderr: true, ..options }));
            log.take_while(move |part| future::ready(!part.as_ref().is_err_and(is_daemons_frame)))
        })
    }

    /// One sample of a container's statistics.
    pub(crate) async fn stats(&self, id: &str) -> Result<Option<ContainerStatsResponse>, Error> {
        let options = query::StatsOptions { stream: false, one_shot: true };
        self.with_timeout(self.docker().await?.stats(id, Some(options)).try_next()).await
    }

    /// One item for each of the daemon's events that matches, from `since` in Unix seconds or else from now on.
    pub(crate) fn events<const N: usize>(&self, matching: [(&str, &str); N], since: Option<i64>) -> Streamed<'_, ()> {
        let since = since.map(|seconds| seconds.to_string());
        let options = query::EventsOptions { since, until: None, filters: filters(matching) };
        self.stream(move |docker| docker.events(Some(options)).map_ok(drop))
    }

    /// Returns the id of the new exec instance.
    pub(crate) async fn create_exec(&self, container: &str, config: ExecConfig) -> Result<String, Error> {
        Ok(self.with_timeout(self.docker().await?.create_exec(container, config)).await?.id)
    }

    pub(crate) async fn start_exec(&self, id: &str, options: StartExecOptions) -> Result<StartExecResults, Error> {
        self.with_timeout(self.docker().await?.start_exec(id, Some(options))).await
    }

    pub(crate) async fn inspect_exec(&self, id: &str) -> Result<ExecInspectResponse, Error> {
        self.with_timeout(self.docker().await?.inspect_exec(id)).await
    }

    pub(crate) async fn resize_exec(&self, id: &str, rows: u16, columns: u16) -> Result<(), Error> {
        let size = query::ResizeExecOptions { h: rows.into(), w: columns.into() };
        self.with_timeout(self.docker().await?.resize_exec(id, size)).await
    }

    pub(crate) async fn inspect_image(&self, name: &str) -> Result<Option<ImageInspect>, Error> {
        self.find(self.docker().await?.inspect_image(name, None::<query::InspectImageOptions>)).await
    }

    /// The ids of all the daemon's images.
    pub(crate) async fn list_images(&self) -> Result<Vec<String>, Error> {
        let options = query::ListImagesOptions { all: true, ..Default::default() };
        let images = self.with_timeout(self.docker().await?.list_images(Some(options))).await?;
        Ok(images.into_iter().map(|image| image.id).collect())
    }

    /// Docker refuses while a container uses the image.
    pub(crate) async fn remove_image(&self, name: &str) -> Result<(), Error> {
        self.with_timeout(self.docker().await?.remove_image(name, None::<query::RemoveImageOptions>, None))
            .await
            .map(drop)
    }

    pub(crate) fn pull_image(
        &self,
        name: &str,
        credentials: Option<DockerCredentials>,
    ) -> Streamed<'_, CreateImageInfo> {
        let options = query::CreateImageOptions { from_image: Some(name.to_owned()), ..Default::default() };
        self.stream(move |docker| docker.create_image(Some(options), None, credentials))
    }

    /// Makes an image from a tar archive of its files.
    pub(crate) fn import_image(&self, name: &str, files: Bytes) -> Streamed<'_, CreateImageInfo> {
        let options =
            query::CreateImageOptions { from_src: Some("-".into()), repo: Some(name.to_owned()), ..Default::default() };
        self.stream(move |docker| docker.create_image(Some(options), Some(bollard::body_full(files)), None))
    }

    /// Loads an archive from `docker save`. There is one item for each message about its progress.
    pub(crate) fn load_image(
        &self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Streamed<'_, ()> {
        self.stream(move |docker| {
            docker.import_image_stream(query::ImportImageOptions::default(), archive, None).map_ok(drop)
        })
    }

    pub(crate) async fn create_network(&self, request: &NetworkCreateRequest) -> Result<(), Error> {
        let body = CreateNetwork { body: request, check_duplicate: true };
        let docker = with_body(self.docker().await?, &body).map_err(|error| self.error(error))?;
        self.with_timeout(docker.create_network(NetworkCreateRequest::default())).await.map(drop)
    }

    /// Finds a network by its name, its id or the start of its id.
    pub(crate) async fn inspect_network(&self, name: &str) -> Result<Option<NetworkInspect>, Error> {
        self.find(self.docker().await?.inspect_network(name, None)).await
    }

    /// All networks, or those with a label.
    pub(crate) async fn list_networks(&self, label: Option<&str>) -> Result<Vec<Network>, Error> {
        let options = query::ListNetworksOptions { filters: label.and_then(|label| filters([("label", label)])) };
        self.with_timeout(self.docker().await?.list_networks(Some(options))).await
    }

    pub(crate) async fn remove_network(&self, name: &str) -> Result<(), Error> {
        self.with_timeout(self.docker().await?.remove_network(name)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_api_that_both_sides_know_is_agreed() {
        let agreed = |oldest: &str, newest: &str| {
            let min_api_version = Some(oldest.to_owned());
            agreed_api(&SystemVersion { api_version: Some(newest.into()), min_api_version, ..Default::default() })
        };
        assert_eq!(agreed("1.12", "1.41"), Some(41));
        assert_eq!(agreed("1.24", "1.50"), Some(44));
        assert_eq!(agreed("1.48", "1.55"), Some(48));
        assert_eq!(agreed("1.12", "1.39"), None);
    }

    #[tokio::test]
    async fn an_absent_daemon_is_reported_with_its_socket_and_the_systems_reason() {
        let dir = tempfile::tempdir().unwrap();
        let client = Client::new(dir.path().join("docker.sock"));
        let prefix = format!("Docker does not answer: {}: ", client.socket.display());
        let missing = client.negotiate().await.unwrap_err().to_string();
        assert_eq!(missing.strip_prefix(&prefix), Some("No such file or directory (os error 2)"));

        drop(std::os::unix::net::UnixListener::bind(&client.socket).unwrap());
        let refused = client.negotiate().await.unwrap_err().to_string();
        assert_eq!(refused.strip_prefix(&prefix), Some("Connection refused (os error 111)"));
    }

    #[test]
    fn a_mac_address_goes_where_the_daemons_api_has_it() {
        let request = CreateContainer { mac_address: Some("02:00:00:00:00:01".into()), ..Default::default() };
        let places = |api| {
            let body = serde_json::json!(request.for_daemon(api, None));
            [&body, &body["NetworkingConfig"]["EndpointsConfig"]["bridge"]].map(|place| place["MacAddress"].is_string())
        };
        assert_eq!([places(43), places(52)], [[true, false], [false, true]]);
    }

    #[tokio::test]
    async fn a_pull_fails_on_an_error_detail_alone() {
        use std::io::{BufRead, BufReader, Write};

        let dir = tempfile::tempdir().unwrap();
        let client = Client::new(dir.path().join("docker.sock"));
        let listener = std::os::unix::net::UnixListener::bind(&client.socket).unwrap();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let head: String =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let body = if head.contains("/images/create") {
                    r#"{"errorDetail": {"message": "gone"}}"#
                } else {
                    r#"{"ApiVersion": "1.55"}"#
                };
                write!(
                    stream,
                    "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}\n",
                    body.len() + 1
                )
                .unwrap();
            }
        });
        let error = client.pull_image("app:latest", None).try_collect::<Vec<_>>().await.unwrap_err();
        assert_eq!(error.to_string(), "Docker says: gone");
    }
}
