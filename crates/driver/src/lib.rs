//! The contract between a node and whatever runs its tasks.
