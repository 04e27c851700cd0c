//! Turns a function with typed inputs and a typed answer into a route's handler, and records those types.

use std::ops::Deref;

use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;

use super::input::{Input, Query, Readable, Source};
use crate::context::Context;
use crate::error::Result;
use crate::http::Request;
use crate::http::answer::{Answer, AnswerKind, Content};

/// What a handler takes and gives.
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub inputs: &'static [Source],
    /// Whether one of the inputs is `Unchecked`.
    pub finishes_check: bool,
    pub answer: Content,
}

/// An async function of a [`Context`] and up to two inputs, which `Inputs` lists.
pub(crate) trait AsyncHandler<Inputs>: Copy + Send + Sync + 'static {
    const SIGNATURE: Signature;

    fn call(self, cx: Context) -> BoxFuture<'static, Result<Response>>;
}

macro_rules! async_handler {
    ($($input:ident: $type:ident),*) => {
        impl<F, Fut, K, $($type: Input),*> AsyncHandler<($($type,)*)> for F
        where
            F: Fn(Context, $($type),*) -> Fut + Copy + Send + Sync + 'static,
            Fut: Future<Output = Result<Answer<K>>> + Send,
            K: AnswerKind,
        {
            const SIGNATURE: Signature = Signature {
                inputs: &[$($type::SOURCE),*],
                finishes_check: false $(|| $type::IS_UNCHECKED)*,
                answer: K::CONTENT,
            };

            fn call(self, cx: Context) -> BoxFuture<'static, Result<Response>> {
                Box::pin(async move {
                    $(let $input = $type::read(&cx).await?;)*
                    self(cx, $($input),*).await.map(IntoResponse::into_response)
                })
            }
        }
    };
}

async_handler!();
async_handler!(first: A);
async_handler!(first: A, second: B);

/// A plain function of a context of type `C`, and perhaps of a [`Query`].
pub(crate) trait SyncHandler<C, Inputs>: Copy + Send + Sync + 'static {
    const SIGNATURE: Signature;

    fn call(self, cx: &C) -> Result<Response>;
}

impl<F, C, K> SyncHandler<C, ()> for F
where
    F: Fn(&C) -> Result<Answer<K>> + Copy + Send + Sync + 'static,
    K: AnswerKind,
{
    const SIGNATURE: Signature = Signature { inputs: &[], finishes_check: false, answer: K::CONTENT };

    fn call(self, cx: &C) -> Result<Response> {
        self(cx).map(IntoResponse::into_response)
    }
}

impl<F, C, K, Q> SyncHandler<C, (Q,)> for F
where
    F: Fn(&C, Query<Q>) -> Result<Answer<K>> + Copy + Send + Sync + 'static,
    C: Deref<Target = Request>,
    K: AnswerKind,
    Q: Readable,
{
    const SIGNATURE: Signature = Signature { inputs: &[Query::<Q>::SOURCE], finishes_check: false, answer: K::CONTENT };

    fn call(self, cx: &C) -> Result<Response> {
        self(cx, Query::of(cx)?).map(IntoResponse::into_response)
    }
}
