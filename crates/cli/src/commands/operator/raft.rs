//! `drover operator raft`.

use clap::{Args, Subcommand};
use drover_command::{Context, Format, Outcome};
use drover_terminal::Table;
use drover_wire::operator::{LeadershipTransfer, PeerQuery, RaftConfiguration, RaftServer};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the servers that keep the log
    ListPeers {
        /// Let any server answer, even with no leader
        #[arg(long)]
        stale: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a server that is gone for good
    #[command(mut_group("Peer", |group| group.required(true)))]
    RemovePeer(Peer),
    /// Have another server lead: the one named, or else any
    TransferLeadership(Peer),
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Peer {
    /// The server's id
    #[arg(long, value_name = "ID")]
    peer_id: Option<String>,
    /// The server's address, as list-peers shows it
    #[arg(long, value_name = "ADDRESS")]
    peer_address: Option<String>,
}

impl From<Peer> for PeerQuery {
    fn from(peer: Peer) -> Self {
        Self { id: peer.peer_id, address: peer.peer_address }
    }
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::ListPeers { stale, format } => {
                let response = client.operator().raft_configuration().stale(stale).response()?;
                format.show(cx, &response, |RaftConfiguration { servers, .. }| {
                    let mut table = Table::new(["Node", "ID", "Address", "State", "Voter"]);
                    for RaftServer { id, node, address, leader, voter } in &servers {
                        table.row([node, id, address, &if *leader { "leader" } else { "follower" }, voter]);
                    }
                    table.print(cx.out, "No servers.")
                })
            }
            Self::RemovePeer(peer) => {
                client.operator().remove_peer(peer.into()).send()?;
                cx.done("The server is removed.")
            }
            Self::TransferLeadership(peer) => {
                let LeadershipTransfer { to, noop, .. } =
                    client.operator().transfer_leadership().with(peer.into()).send()?;
                cx.done(format_args!("The server at {} leads {}.", to.address, if noop { "already" } else { "now" }))
            }
        }
    }
}
