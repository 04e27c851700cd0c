//! Variables, workload identities, and tokens for Vault and Consul.

mod consul_tokens;
mod variables;
mod vault;
