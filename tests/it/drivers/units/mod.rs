//! fleet's unit files.

mod native;
mod systemd;
