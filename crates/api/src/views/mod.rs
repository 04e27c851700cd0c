//! The shapes on the wire, which are Nomad's. They borrow from the state, so a long list copies nothing.

pub(crate) mod access;
pub(crate) mod alloc;
pub(crate) mod deployment;
pub(crate) mod drain;
pub(crate) mod eval;
pub(crate) mod event;
pub(crate) mod job;
pub(crate) mod launch;
pub(crate) mod node;
pub(crate) mod resources;
pub(crate) mod scaling;
pub(crate) mod service;
pub(crate) mod usage;
pub(crate) mod volume;

use std::fmt::Display;

use drover_model::{Index, Stamp, Timestamp};
use serde::{Serialize, Serializer};

use crate::form::Described;

/// An array, made as it is written.
pub(crate) struct Each<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// A value's text. Nomad writes an absent one as `""`.
pub(crate) struct Text<T>(pub Option<T>);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => serializer.collect_str(value),
            None => serializer.serialize_str(""),
        }
    }
}

/// A moment in RFC 3339.
pub(crate) struct Time(pub Timestamp);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&jiff::Timestamp::from_nanosecond(self.0.0.into()).map_err(serde::ser::Error::custom)?)
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Indexes {
    create_index: Index,
    modify_index: Index,
}

impl Indexes {
    pub(crate) fn new(created: Stamp, modified: Stamp) -> Self {
        Self { create_index: created.index, modify_index: modified.index }
    }
}
