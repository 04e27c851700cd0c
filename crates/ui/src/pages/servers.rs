//! The servers.

use maud::html;

use crate::layout::Section;
use crate::parts::{Badge, PageHeader, Tone, counted, table};
use crate::{Page, PageContext};

/// A server, as the leader knows it.
pub struct Server {
    pub name: String,
    pub address: String,
    pub datacenter: String,
    pub build: String,
    pub is_leader: bool,
    pub is_voter: bool,
    pub is_alive: bool,
}

pub fn list(cx: &PageContext, servers: &[Server]) -> Page {
    // Which servers vote is Raft's configuration, which the API shows only to management tokens.
    let shows_votes = cx.viewer.is_management();
    let rows = html! {
        @for server in servers {
            tr {
                td { span.name { (server.name) } @if server.is_leader { " " span.tag { "leader" } } }
                td {
                    @if !server.is_alive { (Badge(Tone::Bad, "not answering")) }
                    @else if shows_votes && !server.is_voter { (Badge(Tone::Busy, "catching up")) }
                    @else { (Badge(Tone::Good, "alive")) }
                }
                td.minor.mono { (server.address) }
                td.minor { (server.datacenter) }
                td.soft { (server.build) }
            }
        }
    };
    let about = match shows_votes.then(|| tolerance(servers)) {
        None => counted(servers.len(), "server keeps the cluster's state.", "servers keep the cluster's state."),
        Some(0) => "The cluster cannot afford to lose a server that answers now.".into(),
        Some(tolerance) => format!("The cluster can lose {} and go on.", counted(tolerance, "server", "servers")),
    };
    let table = table(&["Name", "Status", "~Address", "~Datacenter", "Version"], rows);
    Page::new(Section::Servers, "Servers", html! { (PageHeader::new("Servers", about)) (table) })
}

/// The failure tolerance: how many more voters answer than a quorum needs.
fn tolerance(servers: &[Server]) -> usize {
    let voters = || servers.iter().filter(|server| server.is_voter);
    voters().filter(|server| server.is_alive).count().saturating_sub(voters().count() / 2 + 1)
}
