//! Host volumes, and the claims on them and on sticky disks.

use drover_model::acl::Capability::{HostVolumeRead, HostVolumeWrite, Read};
use drover_model::volume::{Claim, Claimed, VolumeRecord, VolumeStatus};
use drover_state::State;
use maud::{Markup, html};

use crate::layout::Section;
use crate::link::Link;
use crate::parts::{
    Action, Badge, Icon, PageHeader, Paged, ROWS, Tone, counted, empty, filter, job_link, namespace_tag, no_match,
    node_link, table, views,
};
use crate::{Page, PageContext};

fn badge(state: &State, volume: &VolumeRecord) -> Badge {
    match volume.status {
        VolumeStatus::Ready if state.nodes_offering(volume.id).any(|id| state.node_is_up(id)) => {
            Badge(Tone::Good, "ready")
        }
        VolumeStatus::Ready => Badge(Tone::Bad, "unavailable"),
        VolumeStatus::Moving(_) => Badge(Tone::Busy, "moving"),
        VolumeStatus::Receiving(_) => Badge(Tone::Busy, "receiving"),
        VolumeStatus::Exporting => Badge(Tone::Busy, "exporting"),
        VolumeStatus::Importing => Badge(Tone::Busy, "importing"),
        VolumeStatus::Stale => Badge(Tone::Idle, "old copy"),
    }
}

pub fn list(cx: &PageContext) -> Page {
    let state = cx.state.with_volume_records();
    let allowed = cx.namespaces(HostVolumeRead);
    let shown = cx.selected_namespaces(&allowed);
    let shows_claims = cx.parameter("view") == Some("claims");
    let tabs = [("Volumes", "volumes", !shows_claims), ("Claims", "claims", shows_claims)];
    let rows = if shows_claims { claims(cx, &state, &shown) } else { volumes(cx, &state, &shown) };
    let body = html! {
        (PageHeader {
            actions: filter(cx, "volumes", &allowed, &["view"]),
            ..PageHeader::new("Volumes", "A service goes back to the data that it has claimed, or waits for it.")
        })
        (views("tabs", tabs.map(|(name, view, is_shown)| (name, cx.with("view", view), is_shown))))
        section {
            @if let Some(rows) = rows {
                (rows)
            } @else if !cx.search_text().is_empty() {
                (no_match())
            } @else if shows_claims {
                (empty(Icon::VOLUMES, "No claims", "A service claims each volume that it writes to, and its sticky disk.", ""))
            } @else {
                (empty(Icon::VOLUMES, "No volumes", "`drover volume create` makes one, and so does a node's `host_volume` block.", ""))
            }
        }
    };
    Page::new(Section::Volumes, "Volumes", body)
}

fn volumes(cx: &PageContext, state: &State, namespaces: &[&str]) -> Option<Markup> {
    let matches_search = cx.matches_search();
    let is_seen = |volume: &VolumeRecord| {
        volume.namespace().map_or_else(|| cx.may_on_nodes(Read), |namespace| namespaces.contains(&namespace))
    };
    let mut all: Vec<_> = state.volumes(..).filter(|volume| is_seen(volume) && matches_search(&volume.name)).collect();
    all.sort_by_key(|volume| &volume.name);
    let page = Paged::new(cx, all, ROWS);
    let rows = html! {
        @for volume in &page.items {
            @let mut owners = state.claims_on(volume.id).filter(|claim| namespaces.contains(&&*claim.owner.job.namespace));
            tr {
                td {
                    span.name { (volume.name) }
                    @if let Some(namespace) = volume.namespace() { (namespace_tag(namespace)) }
                }
                td { (badge(state, volume)) }
                td {
                    @match volume.node() {
                        Some(node) => (node_link(cx, node)),
                        None => { "Shared by " (counted(state.nodes_offering(volume.id).count(), "node", "nodes")) },
                    }
                }
                td {
                    @if let Some(first) = owners.next() { (job_link(&first.owner.job)) }
                    @let more = owners.count();
                    @if more > 0 { span.soft { " and " (counted(more, "more claim", "more claims")) } }
                }
                td.minor { code { (volume.id.short()) } }
            }
        }
    };
    (!page.items.is_empty())
        .then(|| html! { (table(&["Name", "Status", "Node", "Claimed by", "~ID"], rows)) (page.pager) })
}

fn data_of(claim: &Claim) -> String {
    match &claim.data {
        Claimed::Volume { source, .. } => format!("volume {source}"),
        Claimed::Disk { .. } => "sticky disk".into(),
        Claimed::LeftBehind { .. } => "old sticky disk".into(),
    }
}

fn claims(cx: &PageContext, state: &State, namespaces: &[&str]) -> Option<Markup> {
    let matches_search = cx.matches_search();
    let is_sought = |claim: &Claim| matches_search(&claim.owner.job.id) || matches_search(&data_of(claim));
    let mut all: Vec<_> = state
        .claims(..)
        .filter(|claim| namespaces.contains(&&*claim.owner.job.namespace) && is_sought(claim))
        .collect();
    all.sort_by_key(|claim| &claim.owner);
    let page = Paged::new(cx, all, ROWS);
    let rows = html! {
        @for claim in &page.items {
            tr {
                td { span.name { (claim.owner.name()) } (namespace_tag(&claim.owner.job.namespace)) }
                td { (data_of(claim)) }
                td { @if let Some(node) = state.node_of_claim(claim) { (node_link(cx, node)) } }
                td.minor { code { (claim.id.short()) } }
                td { @if cx.may(HostVolumeWrite, &claim.owner.job.namespace) { (deletion(claim)) } }
            }
        }
    };
    (!page.items.is_empty()).then(|| html! { (table(&["Owner", "Data", "Node", "~ID", ""], rows)) (page.pager) })
}

fn deletion(claim: &Claim) -> Action {
    let consequence = match claim.volume() {
        Some(_) => "The volume keeps its files, but the next allocation may start on another one.",
        None => "The next allocation starts empty, and the data is deleted once no task uses it.",
    };
    let url = Link::api("/v1/volumes/claim").then(claim.id).in_namespace(&claim.owner.job.namespace);
    let question = format!("Let {} go on without its {}?", claim.owner.name(), data_of(claim));
    Action::delete("Delete", url).confirming(question, consequence).destructive()
}
