//! Measures what an allocation's tasks use. Nothing is measured until somebody asks.

use std::time::Duration;

use drover_protocol::call::Reply;
use futures_util::future::join_all;

use crate::site::Site;
use crate::work::Work;

/// How long the use of the CPU is watched.
const WINDOW: Duration = Duration::from_millis(250);

/// Tasks that are not running are left out.
pub(super) async fn measure(site: &Site, work: &Work) -> Reply {
    let info = site.info();
    let core_mhz = info.capacity.cpu.0 as f64 / info.capacity.cores.len().max(1) as f64;
    let tasks = work.group().tasks.iter().map(|task| async move {
        let (driver, key) = (site.driver(work, &task.name).ok()?, work.key(&task.name));
        let earlier = driver.usage(key.clone()).await?;
        tokio::time::sleep(WINDOW).await;
        Some((task.name.clone(), driver.usage(key).await?.since(earlier, core_mhz)))
    });
    Reply::Stats(join_all(tasks).await.into_iter().flatten().collect())
}
