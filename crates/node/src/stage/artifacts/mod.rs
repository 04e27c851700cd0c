//! Fetches a task's artifacts.
//!
//! Each is fetched by `http`, `s3` or `git` into a `yard` that no task can reach, checked and `unpack`ed there, and only
//! then moved into the task's own `tree`. Messages show a source as it is written, less its credentials.

mod git;
mod http;
mod s3;
mod tree;
mod unpack;
mod yard;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_model::event::TaskEventKind;
use drover_model::job::interpolate::Filled;
use drover_model::job::source::{Checksum, Getter, Limits, Source, Sum, without_credentials};
use drover_model::job::{Artifact, ArtifactMode, Nanos, Texts};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::tree::{Budget, Folder};
use self::yard::Yard;
use super::hand::{Brief, Word};
use super::place::{Access, Place};
use crate::account::Account;
use crate::blocking::blocking;
use crate::driver::Setup;
use crate::network_access::NetworkAccess;
use crate::site::Site;

const PROGRESS_EVERY: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// Another try may fare better.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Lasting(String),
    #[error("the server answers {0}")]
    Status(hyper::StatusCode),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Failure {
    fn lasting(why: impl ToString) -> Self {
        Self::Lasting(why.to_string())
    }

    fn passing(why: impl ToString) -> Self {
        Self::Passing(why.to_string())
    }
}

/// An artifact with its `${...}` filled in.
struct Order {
    source: Source,
    headers: Texts,
    insecure: bool,
    mode: ArtifactMode,
    /// A file in the folder that it goes to.
    beside: Place,
    /// Its name there, if it must be one file.
    file: Option<String>,
    owner: Access,
    limits: Limits,
    access: NetworkAccess,
    /// `None` if the job may not use the agent's AWS keys. Otherwise the origins, besides Amazon's, that may have them.
    s3_endpoints: Option<Vec<String>>,
}

/// Each is fetched once for an allocation, however often its task or its agent restarts.
pub(super) async fn fetch_all(brief: &Brief, setup: &Setup) -> Result<(), String> {
    let (root, task) = (setup.folders.root.clone(), brief.asker.task.clone());
    blocking(move || Yard::sweep(&root, &task)).await;
    let redactor = setup.redactor();
    for (nth, artifact) in setup.task.artifacts.iter().enumerate() {
        let shown = without_credentials(artifact.source.trim());
        let blame = |why: &dyn std::fmt::Display| {
            format!("the artifact {shown} cannot be fetched: {}", redactor.as_written(&why.to_string()))
        };
        let order = Arc::new(Order::new(artifact, setup, &brief.site).map_err(|why| blame(&why))?);
        // The mark must be lost whenever the files are.
        let mark = format!("{}/.artifact_{nth}", if order.beside.is_in_memory() { "secrets" } else { "private" });
        let mark = Place::new(&setup.folders, &setup.task.name, &mark).map_err(|it| blame(&it))?;
        let sought = mark.clone();
        if blocking(move || sought.read().is_ok()).await {
            continue;
        }
        let tell = async |news| brief.tell(Word::News(TaskEventKind::Downloading(news))).await;
        let (mut tries_left, pause) = (setup.task.restart.attempts, setup.task.restart.delay);
        loop {
            tell(format!("Fetching {shown}")).await;
            let yard = Arc::new(Yard::new(setup, order.beside.is_in_memory()));
            let progress = async {
                loop {
                    sleep(PROGRESS_EVERY).await;
                    let mib = yard.downloaded.load(Ordering::Relaxed) >> 20;
                    tell(if mib > 0 {
                        format!("Fetching {shown}: {mib} MiB so far")
                    } else {
                        format!("Still fetching {shown}")
                    })
                    .await;
                }
            };
            let outcome = tokio::select! {
                outcome = fetch(&order, &yard) => outcome,
                outcome = progress => outcome,
            };
            match outcome {
                Ok(()) => break,
                Err(why @ (Failure::Passing(_) | Failure::Status(_))) if tries_left > 0 => {
                    tell(format!("Trying again in {pause}, since {}", blame(&why))).await;
                }
                Err(Failure::Disk(full)) if full.kind() == io::ErrorKind::StorageFull && yard.memory.is_some() => {
                    return Err(blame(&"it is too big for `secrets/`, whose size `resources { secrets }` sets"));
                }
                Err(why) => return Err(blame(&why)),
            }
            drop(yard);
            tries_left -= 1;
            sleep(pause.0).await;
        }
        blocking(move || mark.write(b"", Access { mode: 0o600, uid: None, gid: None }))
            .await
            .map_err(|it| blame(&it))?;
    }
    Ok(())
}

impl Order {
    fn new(artifact: &Artifact, setup: &Setup, site: &Site) -> Result<Self, String> {
        let mut scope = setup.scope()?;
        let mut fill =
            |text: &str| scope.fill_strict(text).map(Filled::into_exposed).map_err(|error| error.to_string());
        let (text, destination) = (fill(&artifact.source)?, fill(artifact.destination.as_deref().unwrap_or("local/"))?);
        let mut fill_all = |all: &Texts| {
            all.iter().map(|(name, value)| Ok((name.clone(), fill(value)?))).collect::<Result<Texts, String>>()
        };
        let (options, headers) = (fill_all(&artifact.options)?, fill_all(&artifact.headers)?);
        let source = Source::parse(&text, &options).map_err(|error| error.to_string())?;
        let (folder, file) = match (artifact.mode, destination.rsplit_once('/').unwrap_or((".", &destination))) {
            (ArtifactMode::File, (_, "" | "." | "..")) => (&*destination, Some(source.name.clone())),
            (ArtifactMode::File, (folder, name)) => (folder, Some(name.to_owned())),
            _ => (&*destination, None),
        };
        let beside = Place::new(&setup.folders, &setup.task.name, &format!("{folder}/-"));
        let beside = beside.map_err(|error| format!("its `destination`: {error}"))?;
        let (uid, gid) = if artifact.chown { owner(setup, fill)? } else { (None, None) };
        let owner = Access { mode: 0o755, uid, gid };
        Ok(Self {
            source,
            headers,
            insecure: artifact.insecure,
            mode: artifact.mode,
            beside,
            file,
            owner,
            limits: site.config.artifacts,
            access: NetworkAccess::of(site, &setup.work),
            s3_endpoints: setup.is_trusted.then(|| site.config.s3_endpoints.clone()),
        })
    }
}

/// A container's user may be a number that the node has no account for.
fn owner(
    setup: &Setup,
    mut fill: impl FnMut(&str) -> Result<String, String>,
) -> Result<(Option<u32>, Option<u32>), String> {
    let (None, Some(written)) =
        (&setup.user, setup.task.user.as_ref().filter(|_| rustix::process::geteuid().is_root()))
    else {
        return Ok(setup.user.as_ref().map(|user| (user.uid, user.gid)).unzip());
    };
    let user = fill(written)?;
    let (name, group) = user.split_once(':').unwrap_or((&user, ""));
    let account = Account::find(name).map(|account| account.user);
    let uid = name.parse().ok().or(account.as_ref().map(|user| user.uid));
    let uid = uid.ok_or_else(|| format!("`chown`: this node has no user {written:?}"))?;
    Ok((Some(uid), group.parse().ok().or(account.map(|user| user.gid))))
}

async fn fetch(order: &Arc<Order>, yard: &Arc<Yard>) -> Result<(), Failure> {
    yard.make()?;
    let Limits { http_time, s3_time, git_time, .. } = order.limits;
    let (patience, setting) = match order.source.getter {
        Getter::Http => (http_time, "http_read_timeout"),
        Getter::S3 => (s3_time, "s3_timeout"),
        Getter::Git => (git_time, "git_timeout"),
    };
    // Unpacking has a thread of its own, which stops when this future is dropped.
    let stop = CancellationToken::new();
    let _stops = stop.clone().drop_guard();
    let work = async {
        let sum = match &order.source.checksum {
            Some(Checksum::ListedAt(list)) => Some(http::listed_sum(order, list, yard).await?),
            Some(Checksum::Sum(sum)) => Some(sum.clone()),
            None => None,
        };
        match order.source.getter {
            Getter::Http => http::fetch(order, yard).await?,
            Getter::S3 => s3::fetch(order, yard).await?,
            Getter::Git => git::fetch(order, yard).await?,
        }
        let (order, yard) = (order.clone(), yard.clone());
        tokio::task::spawn_blocking(move || deliver(&order, &yard, sum.as_ref(), &stop))
            .await
            .map_err(Failure::lasting)?
    };
    let late = |_| Failure::Passing(format!("it took over {}, the node's `{setting}`", Nanos(patience)));
    timeout(patience, work).await.map_err(late)?
}

/// A getter leaves either one download or a tree.
fn deliver(order: &Order, yard: &Yard, sum: Option<&Sum>, stop: &CancellationToken) -> Result<(), Failure> {
    let (source, budget) = (&order.source, || Budget::new(&order.limits, stop.clone()));
    if yard.download().exists() {
        if let Some(sum) = sum {
            unpack::verify(File::open(yard.download())?, sum)?;
        }
        let name = order.file.as_ref().unwrap_or(&source.name);
        unpack::unpack(&yard.download(), source.archive, name, &Folder::open(&yard.tree())?, &mut budget())?;
        if tree::entries(&yard.tree())?.is_empty() {
            return Err(Failure::lasting("it is an empty archive"));
        }
    } else if sum.is_some() {
        return Err(Failure::lasting("it is a folder, which has no `checksum`"));
    }
    let top = subfolder(yard.tree(), &source.subfolder)?;
    tree::inspect(&top, 0, &mut budget())?;
    let destination = Folder::from(order.beside.make_folder(order.owner)?);
    let Some(name) = &order.file else { return Ok(destination.take_all(&top, order.owner)?) };
    match &tree::entries(&top)?[..] {
        [only] if only.file_type()?.is_file() => Ok(destination.take(&only.path(), name.as_ref(), order.owner)?),
        _ => Err(Failure::lasting("`mode` is file, but it is not one file")),
    }
}

/// A step may be `*`, for a folder whose name changes with each release. None is a link.
fn subfolder(mut top: PathBuf, wanted: &str) -> Result<PathBuf, Failure> {
    for step in wanted.split('/').filter(|step| !matches!(*step, "" | ".")) {
        let pattern = drover_model::job::Glob::new(step);
        let fits = |entry: &fs::DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir()) && pattern.matches(&entry.file_name().to_string_lossy())
        };
        let mut found = tree::entries(Path::new(&top))?.into_iter().filter(fits);
        top = match (found.next(), found.next()) {
            (Some(only), None) => only.path(),
            _ => return Err(Failure::lasting("what follows `//` does not name exactly one of its folders")),
        };
    }
    Ok(top)
}
