//! The typed inputs that a handler takes beside its context. A route's OpenAPI description is read off them.

use axum::body::Bytes;
use axum::http::{Method, StatusCode, header};
use drover_model::acl::{Capability, Resource};
use drover_wire::decode::json_body::{self, UnknownFields};
use drover_wire::decode::{DecodeError, parameters};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::Request;
use crate::http::answer::SchemaFn;

/// A body up to this size is decoded in place, which is quicker than handing it to a worker.
const INLINE_BODY_BYTES_MAX: usize = 16 << 10;

/// What an input takes from the request.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// The schema is the struct's own, and not a reference to it.
    Parameters(SchemaFn),
    Json(SchemaFn),
    Bytes,
    Upload,
}

pub(crate) trait Input: Sized + Send + 'static {
    const SOURCE: Source;
    /// Whether it withholds the body until the rule's deferred check is done.
    const IS_UNCHECKED: bool = false;

    fn read(cx: &Context) -> impl Future<Output = Result<Self>> + Send;
}

/// A wire type that can be read from a request.
pub(crate) trait Readable: DeserializeOwned + JsonSchema + Send + 'static {}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Readable for T {}

/// The endpoint's own parameters. Those that many endpoints share are read from the [`Request`].
pub(crate) struct Query<T>(pub T);

impl<T: Readable> Query<T> {
    pub(crate) fn of(request: &Request) -> Result<Self> {
        Ok(Self(parameters::decode(request.parameters())?))
    }
}

impl<T: Readable> Input for Query<T> {
    const SOURCE: Source = Source::Parameters(T::json_schema);

    async fn read(cx: &Context) -> Result<Self> {
        Self::of(cx)
    }
}

/// A JSON object, whatever the `Content-Type`. A field that `T` does not have is refused.
pub(crate) struct Body<T>(pub T);

impl<T: Readable> Input for Body<T> {
    const SOURCE: Source = Source::Json(SchemaGenerator::subschema_for::<T>);

    async fn read(cx: &Context) -> Result<Self> {
        decode(cx, |bytes| Ok(json_body::decode(bytes, UnknownFields::Refuse)?)).await.map(Self)
    }
}

/// Like [`Body`], where Nomad's clients send fields that are not meant for the endpoint, such as their query options.
pub(crate) struct LooseBody<T>(pub T);

impl<T: Readable> Input for LooseBody<T> {
    const SOURCE: Source = Body::<T>::SOURCE;

    async fn read(cx: &Context) -> Result<Self> {
        decode(cx, |bytes| Ok(json_body::decode(bytes, UnknownFields::Ignore)?)).await.map(Self)
    }
}

/// JSON as fleet reads it: keys match exactly, and unknown ones are ignored. A `PUT` must say that it is JSON.
pub(crate) struct FleetBody<T>(pub T);

impl<T: Readable> Input for FleetBody<T> {
    const SOURCE: Source = Body::<T>::SOURCE;

    async fn read(cx: &Context) -> Result<Self> {
        let media_type =
            cx.head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        let is_json = media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json"));
        if cx.head.method == Method::PUT && !is_json {
            return Err(Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json"));
        }
        let unreadable = |error| Error::invalid(format_args!("unable to decode body: {error}"));
        decode(cx, move |bytes| serde_json::from_slice(bytes).map_err(unreadable)).await.map(Self)
    }
}

async fn decode<T: Send + 'static>(
    cx: &Context,
    decode: impl FnOnce(&[u8]) -> Result<T> + Send + 'static,
) -> Result<T> {
    let bytes = cx.bytes().await?;
    if bytes.len() <= INLINE_BODY_BYTES_MAX {
        return decode(&bytes);
    }
    cx.workers.run(move || decode(&bytes)).await
}

/// The body as it was sent.
pub(crate) struct RawBody(pub Bytes);

impl Input for RawBody {
    const SOURCE: Source = Source::Bytes;

    async fn read(cx: &Context) -> Result<Self> {
        cx.bytes().await.map(Self)
    }
}

/// A body that is too large to keep, and that other agents relay as it comes.
pub(crate) struct Upload(());

impl Upload {
    /// Call this after the checks: until then, a refused request's body is discarded so that its client sees why.
    pub(crate) async fn start(self, cx: &Context) -> Result<axum::body::Body> {
        cx.upload().await
    }
}

impl Input for Upload {
    const SOURCE: Source = Source::Upload;

    async fn read(_: &Context) -> Result<Self> {
        Ok(Self(()))
    }
}

/// A body that names what the route's rule is about, such as a job's namespace.
///
/// A route with such a rule must take its body in this way, and the only way to the body finishes the rule's check.
pub(crate) struct Unchecked<I> {
    input: I,
    resource: Resource,
    capability: Capability,
    /// The refusal of an unknown field. It waits for the check, because lack of access is the more useful answer.
    unsupported_field: Option<DecodeError>,
}

impl<I> Unchecked<I> {
    /// For a body that was made on behalf of the caller, who must have `capability` in the namespace that it names.
    pub(crate) fn in_namespace(input: I, capability: Capability) -> Self {
        Self { input, resource: Resource::Namespace, capability, unsupported_field: None }
    }

    fn for_rule(cx: &Context, input: I, unsupported_field: Option<DecodeError>) -> Result<Self> {
        let (resource, capability) = cx.rule.deferred().ok_or_else(|| Error::internal("the route defers no check"))?;
        Ok(Self { input, resource, capability, unsupported_field })
    }

    /// `read` returns the name of the namespace or pool beside its result, which is handed over only if the caller has
    /// the rule's capability there.
    pub(crate) fn authorize<T, E: From<Error>>(
        self,
        cx: &Context,
        read: impl FnOnce(I) -> Result<(String, T), E>,
    ) -> Result<T, E> {
        let (name, value) = read(self.input)?;
        cx.caller.require(self.capability, &self.resource, &name)?;
        match self.unsupported_field {
            Some(refusal) => Err(Error::from(refusal).into()),
            None => Ok(value),
        }
    }
}

impl<T: Readable> Input for Unchecked<Body<T>> {
    const SOURCE: Source = Body::<T>::SOURCE;
    const IS_UNCHECKED: bool = true;

    async fn read(cx: &Context) -> Result<Self> {
        let read = |bytes: &[u8]| match json_body::decode::<T>(bytes, UnknownFields::Refuse) {
            Ok(body) => Ok((body, None)),
            Err(refusal @ DecodeError::UnsupportedField(_)) => {
                Ok((json_body::decode(bytes, UnknownFields::Ignore)?, Some(refusal)))
            }
            Err(error) => Err(Error::from(error)),
        };
        let (body, unsupported_field) = decode(cx, read).await?;
        Self::for_rule(cx, Body(body), unsupported_field)
    }
}

impl<T: Readable> Input for Unchecked<LooseBody<T>> {
    const SOURCE: Source = Body::<T>::SOURCE;
    const IS_UNCHECKED: bool = true;

    async fn read(cx: &Context) -> Result<Self> {
        Self::for_rule(cx, LooseBody::read(cx).await?, None)
    }
}
