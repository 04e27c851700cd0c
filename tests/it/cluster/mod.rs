//! Several servers: membership, elections, backups and faults.

mod authority;
mod faults;
mod membership;
