//! An agent's metrics. None is counted along the way: each is read off the state or the machine when it is asked for.
//!
//! `gauges` holds a scrape and writes it in Nomad's and Prometheus's forms. `cluster` and `node` fill it in.

mod cluster;
mod gauges;
mod node;

pub use cluster::measure_cluster;
pub use gauges::{Gauge, Gauges, Labels};
pub use node::measure_node;
