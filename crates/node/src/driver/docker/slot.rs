//! What the driver holds in memory for one task, and shares between its attempts and those who ask about them.

use std::net::IpAddr;

use tokio::sync::watch;

use crate::lifecycle::TaskStatus;

pub(super) struct Slot {
    pub key: String,
    pub seen: watch::Sender<Option<TaskStatus>>,
    /// The container, while Docker is known to run it.
    pub live: watch::Sender<Option<Live>>,
    pub news: watch::Sender<Option<String>>,
    pub abandon: watch::Sender<bool>,
}

#[derive(Clone)]
pub(super) struct Live {
    pub id: String,
    pub address: Option<IpAddr>,
    /// The task's `kill_signal`, or else its image's.
    pub stop_signal: Option<String>,
}

impl Slot {
    pub(super) fn new(key: String) -> Self {
        let (seen, live, news, abandon) = Default::default();
        Self { key, seen, live, news, abandon }
    }

    /// Whether an attempt is under way.
    pub(super) fn is_busy(&self) -> bool {
        self.seen.borrow().as_ref().is_some_and(|seen| seen.ended.is_none())
    }

    /// Resolves when no attempt is.
    pub(super) async fn idle(&self) {
        self.seen.subscribe().wait_for(|seen| seen.as_ref().is_none_or(|seen| seen.ended.is_some())).await.ok();
    }

    /// The container, as soon as Docker has confirmed that it has started; `None` once no attempt is under way.
    pub(super) async fn running(&self) -> Option<Live> {
        let mut live = self.live.subscribe();
        tokio::select! {
            live = async { live.wait_for(Option::is_some).await.ok()?.clone() } => live,
            () = self.idle() => None,
        }
    }

    pub(super) async fn abandoned(&self) {
        self.abandon.subscribe().wait_for(|&abandon| abandon).await.ok();
    }

    pub(super) fn tell(&self, news: String) {
        self.news.send_replace(Some(news));
    }

    /// Says why output is being dropped, or that it is not.
    pub(super) fn drops(&self, why: Option<String>) {
        self.seen.send_if_modified(|seen| {
            seen.as_mut().is_some_and(|seen| std::mem::replace(&mut seen.dropping, why.clone()) != why)
        });
    }

    pub(super) fn end(&self, last: TaskStatus) {
        self.live.send_replace(None);
        self.seen.send_replace(Some(last));
    }
}
