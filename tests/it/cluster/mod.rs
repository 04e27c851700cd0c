//! Several servers: membership, elections, backups and faults.

mod authority;
mod faults;
mod linearizability;
mod membership;
