//! `artifact` blocks. Each is fetched once for an allocation, however often its task or its agent restarts.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use drover_artifact::{AgentS3, ArtifactError, Destination, Netrc, Owner, Request, Staging, split_destination};
use drover_driver::Account;
use drover_fs::blocking;
use drover_http::Proxies;
use drover_model::alloc::event::TaskEventKind;
use drover_model::artifact::{BadSource, Limits, Source, without_credentials};
use drover_model::job::interpolate::{self, Filled, Scope};
use drover_model::job::{Artifact, Task, Texts};
use drover_storage::{FileAccess, OutsideTaskDir, PRIVATE_DIR, SECRETS_DIR, TaskFile};
use tokio::time::sleep;

use crate::allocation::Allocation;
use crate::env::{EnvError, TaskEnv};
use crate::hook::{HookEvent, TaskContext, TaskHook};

const PROGRESS_EVERY: Duration = Duration::from_secs(30);

/// The node's `artifact` settings.
pub struct ArtifactConfig {
    pub limits: Limits,
    /// The origins, besides Amazon's, to which the agent's AWS keys may be sent.
    pub s3_endpoints: Vec<String>,
}

pub(crate) struct ArtifactsHook {
    pub config: ArtifactConfig,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ArtifactsError {
    #[error(transparent)]
    Env(#[from] EnvError),
    /// The source is as the job writes it, less its credentials. The cause has the task's secrets taken out.
    #[error("the artifact {written_source} cannot be fetched: {redacted_cause}")]
    Fetch { written_source: String, redacted_cause: String },
}

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
    #[error(transparent)]
    Source(#[from] BadSource),
    #[error("its `destination`: {0}")]
    Destination(#[from] OutsideTaskDir),
    #[error("`chown`: this node has no user {0:?}")]
    NoUser(String),
    #[error(transparent)]
    Artifact(#[from] ArtifactError),
    #[error(transparent)]
    Marker(#[from] io::Error),
}

impl TaskHook for ArtifactsHook {
    type State = ();
    type Error = ArtifactsError;

    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        !task.artifacts.is_empty()
    }

    async fn start(&self, context: &TaskContext) -> Result<(), ArtifactsError> {
        if context.options.is_running {
            return Ok(());
        }
        let env = context.current_env().await?;
        let task = context.task.clone();
        blocking(move || task.alloc.dir().remove_staging(&task.name)).await;
        for (position, artifact) in env.task.artifacts.iter().enumerate() {
            let download = Download { context, env: &env, written_source: without_credentials(artifact.source.trim()) };
            download.run(&self.config, artifact, position).await.map_err(|error| download.failure(&error))?;
        }
        Ok(())
    }
}

/// The fetching of one artifact.
struct Download<'a> {
    context: &'a TaskContext,
    env: &'a TaskEnv,
    written_source: String,
}

impl Download<'_> {
    async fn run(&self, config: &ArtifactConfig, artifact: &Artifact, position: usize) -> Result<(), FetchError> {
        let (request, is_in_memory) = request(config, artifact, self.env)?;
        // The marker must be lost whenever the files are, as those in memory are by a reboot.
        let marker =
            self.env.file(&format!("{}/.artifact_{position}", if is_in_memory { SECRETS_DIR } else { PRIVATE_DIR }))?;
        let existing = marker.clone();
        if blocking(move || existing.read().is_ok()).await {
            return Ok(());
        }
        self.fetch_with_retries(&Arc::new(request), is_in_memory).await?;
        Ok(blocking(move || marker.write(b"", FileAccess::AGENT_ONLY)).await?)
    }

    /// Retries under the task's `restart` policy.
    async fn fetch_with_retries(&self, request: &Arc<Request>, is_in_memory: bool) -> Result<(), ArtifactError> {
        let restart = &self.env.task.restart;
        let mut tries_left = restart.attempts;
        loop {
            match self.fetch_once(request, is_in_memory).await {
                Err(error) if error.is_retryable() && tries_left > 0 => {
                    self.report(format!("Trying again in {}, since {}", restart.delay, self.failure(&error))).await;
                }
                outcome => return outcome,
            }
            tries_left -= 1;
            sleep(restart.delay.0).await;
        }
    }

    async fn fetch_once(&self, request: &Arc<Request>, is_in_memory: bool) -> Result<(), ArtifactError> {
        self.report(format!("Fetching {}", self.written_source)).await;
        let path = self.env.dir.new_staging_path(&self.env.task.name);
        let staging = Arc::new(Staging::new(path, is_in_memory.then(|| self.env.secrets_size())));
        tokio::select! {
            outcome = drover_artifact::fetch(request, &staging) => outcome,
            never = self.report_progress(&staging) => match never {},
        }
    }

    async fn report_progress(&self, staging: &Staging) -> Infallible {
        let source = &self.written_source;
        loop {
            sleep(PROGRESS_EVERY).await;
            let message = match staging.downloaded_bytes() >> 20 {
                0 => format!("Still fetching {source}"),
                mib => format!("Fetching {source}: {mib} MiB so far"),
            };
            self.report(message).await;
        }
    }

    async fn report(&self, message: String) {
        self.context.report(HookEvent::Task(TaskEventKind::Downloading(message))).await;
    }

    fn failure(&self, cause: &dyn std::error::Error) -> ArtifactsError {
        let redacted_cause = self.env.redactor().as_written(&cause.to_string());
        ArtifactsError::Fetch { written_source: self.written_source.clone(), redacted_cause }
    }
}

/// Also returns whether the artifact goes among the task's secrets, which are in memory.
fn request(config: &ArtifactConfig, artifact: &Artifact, env: &TaskEnv) -> Result<(Request, bool), FetchError> {
    let mut scope = env.scope()?;
    let source = scope.fill_strict(&artifact.source)?;
    let destination = scope.fill_strict(artifact.destination.as_deref().unwrap_or("local/"))?;
    let options = fill_values(&mut scope, &artifact.options)?;
    let headers = fill_values(&mut scope, &artifact.headers)?;
    let source = Source::parse(source.expose(), &options)?;
    let (dir, file_name) = split_destination(destination.expose(), artifact.mode, &source);
    // Any file in the directory will do to check the path, and to create its parent.
    let inside: TaskFile = env.file(&format!("{dir}/-"))?;
    let is_in_memory = inside.is_in_memory();
    let owner = if artifact.chown { owner(env, &mut scope)? } else { Owner { uid: None, gid: None } };
    let access = FileAccess { mode: 0o755, uid: owner.uid, gid: owner.gid };
    let request = Request {
        source,
        headers,
        insecure: artifact.insecure,
        mode: artifact.mode,
        destination: Destination { open_dir: Box::new(move || inside.create_parent(access)), file_name, owner },
        limits: config.limits,
        access: env.alloc.additions().network_access,
        proxies: Proxies::from_env(),
        agent_s3: AgentS3::from_env(env.alloc.is_trusted(), &config.s3_endpoints),
        // With `insecure`, anybody on the way could pose as the host that a login is for.
        netrc: if env.alloc.is_trusted() && !artifact.insecure { Netrc::from_env() } else { Netrc::default() },
    };
    Ok((request, is_in_memory))
}

fn fill_values(scope: &mut Scope<'_>, written: &Texts) -> Result<Texts, interpolate::Error> {
    written
        .iter()
        .map(|(name, value)| Ok((name.clone(), scope.fill_strict(value).map(Filled::into_exposed)?)))
        .collect()
}

/// Who gets the files under `chown`. The user of an image may be a number that the node has no account for.
fn owner(env: &TaskEnv, scope: &mut Scope<'_>) -> Result<Owner, FetchError> {
    if let Some(user) = &env.user {
        return Ok(Owner { uid: Some(user.uid), gid: Some(user.gid) });
    }
    let Some(written) = env.task.user.as_ref().filter(|_| rustix::process::geteuid().is_root()) else {
        return Ok(Owner { uid: None, gid: None });
    };
    let user = scope.fill_strict(written)?.into_exposed();
    let (name, group) = user.split_once(':').unwrap_or((&user, ""));
    let account = Account::find(name).map(|account| account.user);
    let uid = name.parse().ok().or(account.as_ref().map(|user| user.uid));
    let uid = uid.ok_or_else(|| FetchError::NoUser(written.clone()))?;
    Ok(Owner { uid: Some(uid), gid: group.parse().ok().or(account.map(|user| user.gid)) })
}
