//! What the scheduler decides, on real nodes: placement, deployments, batch jobs and drains.

mod batch;
mod deployments;
mod drains;
mod placement;
