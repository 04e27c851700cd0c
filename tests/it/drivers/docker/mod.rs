//! The `docker` driver, on the machine's own Docker.

mod containers;
mod images;
mod logs;
mod networks;
mod volumes;
