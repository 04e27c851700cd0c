//! `drain_on_shutdown`: drains a client before it exits.

use std::time::Duration;

use drover_model::node::drain::DrainSpec;
use drover_protocol::uplink::Uplink;
use tokio::time::{Instant, sleep};

/// With no answer from a leader for this long, the agent exits and its tasks keep running.
const SILENCE_MAX: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Returns once the node's drain is over, or no leader has answered for a while.
pub(super) async fn drain(uplink: &Uplink, spec: DrainSpec) {
    tracing::info!("draining this node before exiting; another signal exits at once");
    let mut to_start = Some(spec);
    let mut answered = Instant::now();
    loop {
        match uplink.drain(to_start).await {
            Ok(true) => return tracing::info!("the drain is over"),
            Ok(false) => {
                to_start = None;
                answered = Instant::now();
            }
            Err(error) if answered.elapsed() >= SILENCE_MAX => {
                return tracing::error!("cannot drain this node, so its tasks keep running: {error}");
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}
