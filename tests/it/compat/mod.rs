//! Compatibility with Nomad's clients and with earlier releases.

mod reference;
mod rolling_upgrade;
mod stored_data;
mod stored_schema;
mod tools;
