//! `drover operator raft`.

use clap::{Args, Subcommand};
use serde_json::json;

use crate::client::Request;
use crate::output::{Format, Table};
use crate::records::records;
use crate::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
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

impl Peer {
    fn add_to(self, request: Request<'_>) -> Request<'_> {
        request.maybe("id", self.peer_id).maybe("address", self.peer_address)
    }
}

records! {
    struct Configuration {
        servers: Vec<Server>,
    }

    struct Server {
        #[serde(rename = "ID")]
        id: String,
        node: String,
        address: String,
        leader: bool,
        voter: bool,
    }

    struct Transfer {
        to: Server,
        noop: bool,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::ListPeers { stale, format } => {
                let answer = client.get("/v1/operator/raft/configuration").flag("stale", stale).value()?;
                format.show(cx, answer, |Configuration { servers }| {
                    let mut table = Table::new(["Node", "ID", "Address", "State", "Voter"]);
                    for Server { id, node, address, leader, voter } in &servers {
                        table.row([node, id, address, &if *leader { "leader" } else { "follower" }, voter]);
                    }
                    table.print(cx.out, "No servers.")
                })
            }
            Self::RemovePeer(peer) => {
                peer.add_to(client.delete("/v1/operator/raft/peer")).send()?;
                cx.done("The server is removed.")
            }
            Self::TransferLeadership(peer) => {
                let Transfer { to, noop } =
                    peer.add_to(client.put("/v1/operator/raft/transfer-leadership", json!({}))).read()?;
                cx.done(format_args!("The server at {} leads {}.", to.address, if noop { "already" } else { "now" }))
            }
        }
    }
}
