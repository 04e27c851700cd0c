//! Descriptions and reports that the servers have not stored yet. Only the latest for each node and allocation is kept,
//! so the outbox stays bounded however long the servers are away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::alloc::progress::AllocReport;
use drover_model::node::NodeInfo;
use drover_model::{AllocId, NodeId};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::session::{BATCH_MAX, NodeMessage};

/// About how many bytes of reports or descriptions make a batch, so that its log entry stays small.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Outbox(watch::Sender<Pending>);

#[derive(Default)]
struct Pending {
    nodes: BTreeMap<NodeId, Arc<NodeInfo>>,
    undescribed: BTreeSet<NodeId>,
    unsynced: bool,
    unsent: BTreeMap<AllocId, AllocReport>,
    unstored: Vec<AllocReport>,
    /// When the batch was sent that the leader has yet to answer.
    batch_sent: Option<Instant>,
    wants_acknowledgements: bool,
    /// Whether to send a batch even if it is empty. Servers acknowledge a batch, but not a heartbeat.
    is_batch_due: bool,
}

impl Pending {
    fn has_message(&self) -> bool {
        let has_batch = self.batch_sent.is_none() && (self.is_batch_due || !self.unsent.is_empty());
        !self.undescribed.is_empty() || self.unsynced || has_batch
    }

    fn take_message(&mut self) -> NodeMessage {
        if !self.undescribed.is_empty() {
            let next = || self.nodes.get(&self.undescribed.pop_first()?).cloned();
            NodeMessage::Describe(batch(next, |node| 512 + 64 * (node.attributes.len() + node.meta.len())))
        } else if std::mem::take(&mut self.unsynced) {
            NodeMessage::Sync
        } else {
            self.unstored = batch(|| Some(self.unsent.pop_first()?.1), size);
            self.batch_sent = Some(Instant::now());
            self.is_batch_due = false;
            NodeMessage::Reports(self.unstored.clone())
        }
    }
}

fn size(AllocReport { progress, .. }: &AllocReport) -> usize {
    let tasks = progress
        .tasks
        .iter()
        .map(|task| 192 + 96 * task.events.len() + task.stale_templates.iter().map(String::len).sum::<usize>());
    let services = progress
        .services
        .iter()
        .map(|service| 256 + service.endpoint.tags.iter().map(String::len).sum::<usize>() + 512 * service.checks.len());
    tasks.chain(services).sum()
}

fn batch<T>(mut next: impl FnMut() -> Option<T>, size: impl Fn(&T) -> usize) -> Vec<T> {
    let mut items = Vec::new();
    let mut bytes = 0;
    while items.len() < BATCH_MAX && bytes < BATCH_BYTES {
        let Some(item) = next() else { break };
        bytes += size(&item);
        items.push(item);
    }
    items
}

impl Outbox {
    pub(super) fn describe(&self, node: Arc<NodeInfo>) {
        self.0.send_modify(|pending| {
            pending.undescribed.insert(node.id);
            pending.nodes.insert(node.id, node);
        });
    }

    pub(super) fn report(&self, report: AllocReport) {
        self.0.send_modify(|pending| drop(pending.unsent.insert(report.alloc, report)));
    }

    /// Queues everything again for a new session, which has seen none of it.
    pub(super) fn reset_for_new_session(&self) {
        self.0.send_modify(|pending| {
            pending.undescribed = pending.nodes.keys().copied().collect();
            pending.unsynced = true;
            pending.batch_sent = None;
            pending.is_batch_due = pending.wants_acknowledgements;
            for report in std::mem::take(&mut pending.unstored) {
                pending.unsent.entry(report.alloc).or_insert(report);
            }
        });
    }

    /// Records that the leader has stored the batch, and returns when it was sent.
    pub(super) fn stored(&self) -> Option<Instant> {
        let mut sent = None;
        self.0.send_modify(|pending| {
            pending.unstored.clear();
            sent = pending.batch_sent.take();
        });
        sent
    }

    pub(super) fn want_acknowledgements(&self, wanted: bool) {
        self.0.send_if_modified(|pending| std::mem::replace(&mut pending.wants_acknowledgements, wanted) != wanted);
    }

    /// Sends an empty batch soon, if acknowledgements are wanted.
    pub(super) fn ask_for_acknowledgement(&self) {
        self.0.send_if_modified(|pending| {
            pending.is_batch_due |= pending.wants_acknowledgements;
            pending.is_batch_due
        });
    }

    /// Waits for the next message to send. This is cancel safe.
    pub(super) async fn next_message(&self) -> NodeMessage {
        self.until(Pending::has_message).await;
        let mut message = NodeMessage::Heartbeat;
        self.0.send_modify(|pending| message = pending.take_message());
        message
    }

    pub(super) async fn described(&self, node_count: u32) {
        self.until(|pending| pending.nodes.len() >= node_count as usize).await;
    }

    pub(super) async fn flushed(&self) {
        self.until(|pending| pending.unsent.is_empty() && pending.unstored.is_empty()).await;
    }

    async fn until(&self, holds: impl FnMut(&Pending) -> bool) {
        // We hold the sender, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(holds).await;
    }
}

#[cfg(test)]
mod tests {
    use drover_model::alloc::progress::{AllocStatus, Progress};
    use futures_util::FutureExt;

    use super::*;

    fn report(alloc: u128, status: AllocStatus) -> AllocReport {
        AllocReport { alloc: AllocId::from_bits(alloc), progress: Progress { status, ..Progress::default() } }
    }

    #[test]
    fn an_empty_batch_earns_an_acknowledgement_where_one_is_wanted() {
        let outbox = Outbox::default();
        let next = || outbox.next_message().now_or_never();
        outbox.ask_for_acknowledgement();
        assert!(next().is_none());
        outbox.want_acknowledgements(true);
        outbox.ask_for_acknowledgement();
        assert!(matches!(next(), Some(NodeMessage::Reports(sent)) if sent.is_empty()));
        outbox.report(report(1, AllocStatus::Running));
        assert!(next().is_none(), "an answer must tell which batch it is for");
        assert!(outbox.stored().is_some());
        assert!(matches!(next(), Some(NodeMessage::Reports(sent)) if sent.len() == 1));
    }

    #[test]
    fn reports_that_were_not_stored_are_sent_again_unless_superseded() {
        let outbox = Outbox::default();
        let next = || outbox.next_message().now_or_never();
        outbox.report(report(1, AllocStatus::Running));
        outbox.report(report(2, AllocStatus::Running));
        assert!(matches!(next(), Some(NodeMessage::Reports(sent)) if sent.len() == 2));
        outbox.report(report(2, AllocStatus::Complete));
        assert!(next().is_none(), "one batch at a time keeps reports in order");

        outbox.reset_for_new_session();
        assert!(matches!(next(), Some(NodeMessage::Sync)));
        let expected = [report(1, AllocStatus::Running), report(2, AllocStatus::Complete)];
        assert!(matches!(next(), Some(NodeMessage::Reports(sent)) if sent == expected));
        assert!(outbox.flushed().now_or_never().is_none());
        outbox.stored();
        assert!(outbox.flushed().now_or_never().is_some());
    }
}
