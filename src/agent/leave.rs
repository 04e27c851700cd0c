//! `drain_on_shutdown`: a client that has its work taken away before it exits.

use std::time::Duration;

use drover_model::drain::DrainSpec;
use drover_protocol::uplink::Uplink;
use tokio::time::{Instant, sleep};

/// With no answer from a leader for this long, the agent exits and its tasks keep running.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Returns once the node's drain is over, or cannot be had.
pub(super) async fn drain(uplink: &Uplink, spec: DrainSpec) {
    tracing::info!("draining this node before exiting; another signal exits at once");
    let (mut to_start, mut answered) = (Some(spec), Instant::now());
    loop {
        match uplink.drain(to_start).await {
            Ok(true) => return tracing::info!("the drain is over"),
            Ok(false) => (to_start, answered) = (None, Instant::now()),
            Err(error) if answered.elapsed() >= PATIENCE => {
                return tracing::error!("cannot drain this node, so its tasks keep running: {error}");
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}
