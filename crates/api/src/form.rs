//! The form that a type has in JSON, from which the API's description is made. Structs derive theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;

pub(crate) use drover_derive::Described;
use drover_model::job::schema::{Shape, Spec};
use drover_model::{AccessorId, AllocId, DeploymentId, EvalId, Index, Job, Mhz, Mib, NodeId, RoleId, Timestamp};

use crate::views::{Text, Time};

pub(crate) trait Described {
    fn form() -> Form;
}

pub(crate) enum Form {
    Any,
    /// One of JSON Schema's types, and its `format`.
    Plain(&'static str, Option<&'static str>),
    Nullable(Box<Form>),
    List(Box<Form>),
    Map(Box<Form>),
    /// Its members are made when asked for, since one may be of its own type.
    Object(&'static str, fn() -> Vec<Member>),
    /// A part of a job.
    Spec(Shape),
}

pub(crate) struct Member {
    pub name: &'static str,
    pub presence: Presence,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    Always,
    Sometimes,
    /// Its own members stand in its place.
    Flattened,
}

/// `Probe::<T>::form()` is `T`'s form if it has one, and otherwise the one from [`Undescribed`].
pub(crate) struct Probe<T>(PhantomData<T>);

impl<T: Described> Probe<T> {
    pub(crate) fn form() -> Form {
        T::form()
    }
}

/// The description makes no claim about a type that it does not know.
pub(crate) trait Undescribed {
    fn form() -> Form {
        Form::Any
    }
}

impl<T> Undescribed for Probe<T> {}

macro_rules! forms {
    ($($([$($parameter:tt)*])? for $($type:ty),* => $form:expr;)*) => {
        $(forms!(@each [$($($parameter)*)?] $form; $($type),*);)*
    };
    (@each $parameters:tt $form:expr; $($type:ty),*) => { $(forms!(@one $parameters $form; $type);)* };
    (@one [$($parameter:tt)*] $form:expr; $type:ty) => {
        impl<$($parameter)*> Described for $type {
            fn form() -> Form {
                $form
            }
        }
    };
}

forms! {
    for bool => Form::Plain("boolean", None);
    for u16, u32, i32, u64, i64, u128, usize, Index, Mhz, Mib, Timestamp => Form::Plain("integer", Some("int64"));
    for drover_model::version::Revision => Index::form();
    for f32, f64 => Form::Plain("number", None);
    for str, String, IpAddr => Form::Plain("string", None);
    for drover_state::JobStatus, drover_state::Outcome, drover_model::node::NodeStatus => str::form();
    for drover_model::progress::AllocStatus, drover_model::progress::TaskPhase => str::form();
    for drover_model::eval::EvalStatus, drover_model::eval::Trigger, drover_model::service::Health => str::form();
    for AccessorId, AllocId, DeploymentId, EvalId, NodeId, RoleId => Form::Plain("string", Some("uuid"));
    for Time => Form::Plain("string", Some("date-time"));
    for Job => Form::Spec(Job::SHAPE);
    for drover_model::job::JobKind => Form::Spec(drover_model::job::JobKind::SHAPE);
    for serde_json::Value => Form::Any;
    [T] for Text<T> => str::form();
    [T: Described + ?Sized] for &T, Box<T>, Arc<T> => T::form();
    [T: Described] for Option<T> => Form::Nullable(T::form().into());
    [T: Described] for [T], Vec<T>, BTreeSet<T> => Form::List(T::form().into());
    [K, T: Described] for BTreeMap<K, T> => Form::Map(T::form().into());
}
