//! The claims that a server's settings add to identities for Vault, under `extra_claims`.

/// What `${...}` may name in the value of such a claim.
pub const CLAIM_NAMES: [&str; 14] = [
    "job.region",
    "job.namespace",
    "job.id",
    "job.node_pool",
    "group.name",
    "alloc.id",
    "task.name",
    "node.id",
    "node.datacenter",
    "node.pool",
    "node.class",
    "vault.cluster",
    "vault.namespace",
    "vault.role",
];

/// Replaces each `${NAME}` with its entry in `values`, which follow [`CLAIM_NAMES`]. It makes one pass, so that a job's
/// name cannot bring in another value. The error is a name that is not known.
pub fn fill_claim<'a>(mut written: &'a str, values: &[&str; CLAIM_NAMES.len()]) -> Result<String, &'a str> {
    let mut filled = String::new();
    while let Some((plain, rest)) = written.split_once("${") {
        let (name, rest) = rest.split_once('}').ok_or(rest)?;
        filled += plain;
        filled += values[CLAIM_NAMES.iter().position(|known| *known == name.trim()).ok_or(name)?];
        written = rest;
    }
    Ok(filled + written)
}
