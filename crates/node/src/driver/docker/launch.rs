//! The first half of an attempt: gets the image, and creates the container.

use std::time::Duration;

use drover_model::plugin::DockerPlugin;
use hyper::StatusCode;
use serde_json::Value;

use super::container::{Container, Inspection};
use super::engine::{self, Error, Identified};
use super::images::{Details, Lease};
use super::order::Order;
use super::pull::Source;
use super::reference::Reference;
use super::{Failure, NODE_LABEL, Shared, Slot, TASK_LABEL, anchor, credentials};

/// A pull's progress is told after this, and then after twice as long each time, since a task keeps few events.
const FIRST_PROGRESS: Duration = Duration::from_secs(5);
const WITHHELD: &str = "the node's own credentials are only for its `trusted_namespaces`";
const ANCHOR_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Launch<'a> {
    pub shared: &'a Shared,
    pub slot: &'a Slot,
    pub order: &'a mut Order,
    pub attempt: u64,
}

impl Launch<'_> {
    pub(super) async fn create(mut self) -> Result<(Container, Vec<Lease>), Failure> {
        let lease = self.shared.images.lease(&self.order.image);
        let found = tokio::select! {
            found = self.image(&lease) => found,
            () = self.slot.abandoned() => Err(Failure::Passing("the task was stopped".into())),
        };
        let in_words = |why: &str| format!("cannot get the image {}: {why}", self.order.config.image);
        let found = found.map_err(|failure| failure.reworded(in_words))?;
        self.order.inherit(&found.config.and_then(|config| config.env).unwrap_or_default());
        self.order.request["Image"] = self.order.image.to_string().into();
        self.shared.choose_network(self.order).await?;
        let anchor = self.anchor().await?;
        let Order { name, config, image, logs, request, .. } = &*self.order;
        let id = self.create_named(name, request).await;
        if let (Err(_), Some((anchor, _))) = (&id, &anchor) {
            self.shared.remove_container(anchor).await;
        }
        let (anchor, anchor_lease) = anchor.unzip();
        let container = Container {
            attempt: self.attempt,
            id: id?,
            anchor,
            image: image.clone(),
            tty: config.tty,
            advertise_ipv6: config.advertise_ipv6_address,
            logs: logs.clone(),
            boot: self.shared.boot.clone(),
            is_pinned: self.order.pins.is_some(),
            started: None,
            ended: None,
            is_expired: false,
            relayed_from: None,
        };
        Ok((container, anchor_lease.into_iter().chain([lease]).collect()))
    }

    async fn image(&self, lease: &Lease) -> Result<Details, Failure> {
        let Order { config, image, archive, .. } = &*self.order;
        let (images, shown_image) = (&self.shared.images, self.order.shown_image());
        let may_be_stale = config.force_pull || image.is_latest() || archive.is_some();
        if let Some(found) = images.inspect(image).await?.filter(|_| !may_be_stale) {
            return Ok(found);
        }
        let fetched = async {
            match archive {
                Some(archive) => lease.fetch(Source::Archive(archive.clone())).0.await,
                None => self.pull(lease).await,
            }
        };
        self.slot.tell(format!("{} the image {shown_image}", if archive.is_some() { "Loading" } else { "Pulling" }));
        let timeout = config.image_pull_timeout.map_or(self.shared.plugin.pull_timeout, |timeout| timeout.0);
        let late = |_| Failure::Passing(format!("its image_pull_timeout of {}s has passed", timeout.as_secs_f64()));
        tokio::time::timeout(timeout, fetched).await.map_err(late)??;
        images.inspect(image).await?.ok_or_else(|| Failure::Passing("it was removed as soon as it had arrived".into()))
    }

    async fn pull(&self, lease: &Lease) -> Result<(), Failure> {
        let Order { config, image, .. } = &*self.order;
        let plugin = self.order.is_trusted.then_some(&*self.shared.plugin);
        let credentials = match credentials::find(config.auth.as_ref(), plugin, image.registry()).await {
            Err(_) if config.auth_soft_fail => None,
            found => found.map_err(Failure::Passing)?,
        };
        let DockerPlugin { auth_file, auth_helper, .. } = &*self.shared.plugin;
        let is_withheld = plugin.is_none() && credentials.is_none() && (auth_file.is_some() || auth_helper.is_some());
        let may_go_without = config.auth_soft_fail && credentials.is_some();
        match self.pull_from(lease, Source::Registry(credentials)).await {
            Err(Failure::Lasting(_)) if may_go_without => self.pull_from(lease, Source::Registry(None)).await,
            Err(Failure::Lasting(why)) if is_withheld => Err(Failure::Lasting(format!("{why} ({WITHHELD})"))),
            outcome => outcome,
        }
    }

    async fn pull_from(&self, lease: &Lease, source: Source) -> Result<(), Failure> {
        let ((mut fetch, progress), mut pause) = (lease.fetch(source), FIRST_PROGRESS);
        loop {
            match tokio::time::timeout(pause, &mut fetch).await {
                Ok(outcome) => return outcome,
                Err(_) => {
                    self.slot.tell(format!("Pulling the image {}: {}", self.order.shown_image(), *progress.borrow()))
                }
            }
            pause *= 2;
        }
    }

    /// Starts an anchor in the group's network, if the container is to join that, and points the request at it.
    async fn anchor(&mut self) -> Result<Option<(String, Lease)>, Failure> {
        let Some(namespace) = &self.order.network else { return Ok(None) };
        let image = Reference::of_anchor(self.shared.node.id);
        let lease = self.shared.images.lease(&image);
        if self.shared.images.inspect(&image).await?.is_none() {
            let files = anchor::files().map_err(|error| Failure::Lasting(error.to_string()))?;
            lease.fetch(Source::Files(files)).0.await?;
        }
        let request = anchor::split_off(&mut self.order.request, &image.to_string(), namespace);
        let id = self.create_named(&format!("{}-network", self.order.name), &request).await?;
        let joined = tokio::time::timeout(ANCHOR_TIMEOUT, self.start_anchor(&id)).await;
        let why = match joined {
            Ok(Ok(true)) => {
                self.order.request["HostConfig"]["NetworkMode"] = format!("container:{id}").into();
                return Ok(Some((id, lease)));
            }
            Ok(Err(error)) => error.to_string(),
            Ok(Ok(false)) | Err(_) => "Docker does not see the agent's mounts, or lets no container use setns".into(),
        };
        self.shared.remove_container(&id).await;
        Err(Failure::Passing(format!("cannot join the group's network: {why}")))
    }

    /// Whether it says that it is in the namespace.
    async fn start_anchor(&self, id: &str) -> Result<bool, Error> {
        let engine = &self.shared.engine;
        engine.post(format!("/containers/{id}/start")).send().await?;
        let mut log =
            engine.get(format!("/containers/{id}/logs")).with("stdout", true).with("follow", true).open().await?;
        Ok(engine::chunk(&mut log).await?.is_some())
    }

    /// A container of that name makes way only if it is left from an earlier attempt of this task.
    async fn create_named(&self, name: &str, request: &Value) -> Result<String, Failure> {
        let engine = &self.shared.engine;
        let create = || engine.post("/containers/create").with("name", name).json(request).read::<Identified>();
        let mut created = create().await;
        if created.as_ref().is_err_and(|error| error.status() == Some(StatusCode::CONFLICT))
            && let Some(other) = engine.get(format!("/containers/{name}/json")).find::<Inspection>().await?
            && [NODE_LABEL, TASK_LABEL].iter().all(|label| other.config.labels[label] == request["Labels"][label])
        {
            self.shared.remove_container(&other.id).await;
            created = create().await;
        }
        Ok(created?.id)
    }
}
