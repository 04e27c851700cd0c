//! Keeps in touch with Docker: whether it is there, what it is, and which of this node's containers are strays.

use std::net::Ipv4Addr;
use std::time::Duration;

use drover_model::job::Texts;
use drover_model::node::DriverHealth;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::engine::{self, Error, RETRY};
use super::{NODE_LABEL, Shared, TASK_LABEL};

/// The longest pause between two looks for a daemon.
const LOOK_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub(super) struct Standing {
    pub health: DriverHealth,
    pub attributes: Vec<(&'static str, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    state: String,
    labels: Texts,
}

/// Until its first restart, Docker does not name a gateway that it chose itself: the subnet's first address.
fn gateway(range: &Value) -> Option<String> {
    let first = || {
        let subnet: Ipv4Addr = range["Subnet"].as_str()?.split('/').next()?.parse().ok()?;
        Some(Ipv4Addr::from_bits(subnet.to_bits() | 1).to_string())
    };
    range["Gateway"].as_str().map(str::to_owned).or_else(first)
}

impl Shared {
    /// It never returns.
    pub(super) async fn keep_in_touch(&self) {
        let mut pause = RETRY;
        loop {
            let why = match self.meet().await {
                Ok(events) => {
                    pause = RETRY;
                    self.stay_with(events).await
                }
                Err(error) => error,
            };
            self.stand(DriverHealth::Unusable(why.to_string()), Vec::new());
            tokio::time::sleep(pause).await;
            pause = LOOK_MAX.min(pause * 2);
        }
    }

    fn stand(&self, health: DriverHealth, attributes: Vec<(&'static str, String)>) {
        let standing = Some(Standing { health, attributes });
        self.standing.send_if_modified(|known| std::mem::replace(known, standing.clone()) != standing);
    }

    /// Returns a stream of the daemon's own events. They are rare, and its end tells that the daemon has gone.
    async fn meet(&self) -> Result<hyper::Response<hyper::body::Incoming>, Error> {
        let version = self.engine.negotiate().await?;
        let events = self.engine.get("/events").with("filters", json!({ "type": ["daemon"] })).open().await?;
        let bridge = self.engine.get("/networks/bridge").read::<Value>().await.unwrap_or_default();
        let switch = |on: bool| on.then(|| "true".to_owned());
        let attributes = [
            ("version", Some(version.version)),
            ("os_type", Some(version.os)),
            ("bridge_ip", gateway(&bridge["IPAM"]["Config"][0])),
            ("privileged.enabled", switch(self.plugin.allow_privileged)),
            ("volumes.enabled", switch(self.plugin.allow_host_paths)),
        ];
        self.stand(DriverHealth::Healthy, attributes.into_iter().filter_map(|(name, it)| Some((name, it?))).collect());
        Ok(events)
    }

    async fn stay_with(&self, mut events: hyper::Response<hyper::body::Incoming>) -> Error {
        let gone = async { while let Ok(Some(_)) = engine::chunk(&mut events).await {} };
        let tidy = async {
            loop {
                if let Err(error) = self.remove_strays().await {
                    tracing::warn!("cannot look for stray containers: {error}");
                }
                tokio::time::sleep(self.plugin.gc.stray_period).await;
            }
        };
        tokio::select! {
            () = gone => {}
            () = tidy, if self.plugin.gc.strays => {}
        }
        Error::unreachable("it has stopped")
    }

    /// A stray has this node's label, and its task has no attempt under way.
    async fn remove_strays(&self) -> Result<(), Error> {
        let filters = json!({ "label": [format!("{NODE_LABEL}={}", self.node.id)] });
        let listed: Vec<Listed> =
            self.engine.get("/containers/json").with("all", true).with("filters", filters).read().await?;
        let gc = &self.plugin.gc;
        for Listed { id, state, labels } in listed {
            let is_wanted = labels.get(TASK_LABEL).and_then(|key| self.find(key)).is_some_and(|slot| slot.is_busy());
            if is_wanted || (!gc.containers && state == "exited") {
                continue;
            }
            tracing::info!("container {id} is a stray");
            if !gc.dry_run {
                self.remove_container(&id).await;
            }
        }
        self.remove_unused_networks().await
    }

    /// What cannot be removed now is found later, as a stray.
    pub(super) async fn remove_container(&self, id: &str) {
        let removal = self.engine.delete(format!("/containers/{id}")).with("force", true).with("v", true).send();
        match removal.await {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => {
                tracing::warn!("cannot remove container {id}: {error}");
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bridges_address_is_known_even_where_docker_does_not_name_it() {
        assert_eq!(gateway(&json!({ "Subnet": "172.17.0.0/16" })).unwrap(), "172.17.0.1");
        assert_eq!(gateway(&json!({ "Subnet": "10.9.0.0/24", "Gateway": "10.9.0.5" })).unwrap(), "10.9.0.5");
        assert_eq!(gateway(&Value::Null), None);
    }
}
