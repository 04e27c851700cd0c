//! Responses whose type says what they hold. A route's OpenAPI description is read off its handler's return type.

use std::io::Write;
use std::marker::PhantomData;

use axum::body::{Body, Bytes};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_model::Index;
use futures_util::{Stream, StreamExt};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};

use super::load::AnswerBuffer;
use super::request::Request;
use crate::error::{Error, Result};

pub(crate) const INDEX_HEADER: &str = "x-nomad-index";

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";

/// A response of the kind `K`. Each kind has an alias below, and constructors that take only what it describes.
pub(crate) struct Answer<K> {
    response: Response,
    kind: PhantomData<fn() -> K>,
}

/// No body.
pub(crate) type Empty = Answer<kind::Empty>;
pub(crate) type Json<T> = Answer<kind::Json<T>>;
/// JSON that has heeded the request's `filter`.
pub(crate) type Filtered<T> = Answer<kind::Filtered<T>>;
/// One page of a list of `T`.
pub(crate) type Page<T> = Answer<kind::Page<T>>;
/// A stream with one `T` to a line.
pub(crate) type Frames<T> = Answer<kind::Frames<T>>;
pub(crate) type Text = Answer<kind::Text>;
/// A backup, or a volume's files.
pub(crate) type Archive = Answer<kind::Archive>;
/// A web page, or a file that one loads.
pub(crate) type Html = Answer<kind::Html>;
pub(crate) type FramesOrText<T> = Answer<kind::OrText<kind::Frames<T>>>;
pub(crate) type JsonOrText<T> = Answer<kind::OrText<kind::Json<T>>>;
pub(crate) type Websocket<In, Out> = Answer<kind::Websocket<In, Out>>;

pub(crate) type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

/// What an answer holds.
#[derive(Clone, Copy)]
pub(crate) enum Content {
    Empty,
    Json(SchemaFn),
    Filtered(SchemaFn),
    /// The schema is that of the whole list.
    Page(SchemaFn),
    Frames(SchemaFn),
    Text,
    Archive,
    Html,
    OrText(&'static Content),
    Websocket {
        input: SchemaFn,
        output: SchemaFn,
    },
}

impl Content {
    pub(crate) fn heeds_filter(self) -> bool {
        matches!(self, Self::Filtered(_) | Self::Page(_))
    }
}

pub(crate) trait AnswerKind: 'static {
    const CONTENT: Content;
}

pub(crate) mod kind {
    use super::{AnswerKind, Content, JsonSchema, PhantomData, SchemaGenerator};

    macro_rules! kinds {
        ($($name:ident $(<$($parameter:ident: $bound:path),*>)? => $content:expr;)*) => {$(
            pub(crate) struct $name $(<$($parameter),*>(PhantomData<($($parameter,)*)>))?;

            impl $(<$($parameter: $bound + 'static),*>)? AnswerKind for $name $(<$($parameter),*>)? {
                const CONTENT: Content = $content;
            }
        )*};
    }

    kinds! {
        Empty => Content::Empty;
        Json<T: JsonSchema> => Content::Json(SchemaGenerator::subschema_for::<T>);
        Filtered<T: JsonSchema> => Content::Filtered(SchemaGenerator::subschema_for::<T>);
        Page<T: JsonSchema> => Content::Page(SchemaGenerator::subschema_for::<Vec<T>>);
        Frames<T: JsonSchema> => Content::Frames(SchemaGenerator::subschema_for::<T>);
        Text => Content::Text;
        Archive => Content::Archive;
        Html => Content::Html;
        OrText<K: AnswerKind> => Content::OrText(&K::CONTENT);
        Websocket<In: JsonSchema, Out: JsonSchema> => Content::Websocket {
            input: SchemaGenerator::subschema_for::<In>,
            output: SchemaGenerator::subschema_for::<Out>,
        };
    }
}

impl<K> Answer<K> {
    /// The caller vouches that `response` is of this kind. Prefer a constructor that checks it.
    pub(crate) fn unchecked(response: impl IntoResponse) -> Self {
        Self { response: response.into_response(), kind: PhantomData }
    }

    pub(crate) fn with_status(mut self, status: StatusCode) -> Self {
        *self.response.status_mut() = status;
        self
    }

    pub(crate) fn with_header(mut self, name: &'static str, value: HeaderValue) -> Self {
        self.response.headers_mut().insert(name, value);
        self
    }

    /// Sets the index from which a blocking query can go on.
    pub(crate) fn with_index(self, index: Index) -> Self {
        self.with_header(INDEX_HEADER, index.0.into())
    }

    /// For an endpoint that gives plain text when asked to.
    pub(crate) fn or_text(self) -> Answer<kind::OrText<K>> {
        Answer::unchecked(self)
    }

    fn of(content_type: &'static str, body: impl Into<Body>) -> Self {
        Self::unchecked(([(header::CONTENT_TYPE, content_type)], body.into()))
    }
}

impl<K> IntoResponse for Answer<K> {
    fn into_response(self) -> Response {
        self.response
    }
}

impl Empty {
    pub(crate) fn ok() -> Self {
        Self::unchecked(())
    }

    pub(crate) fn no_content() -> Self {
        Self::unchecked(StatusCode::NO_CONTENT)
    }
}

impl<T> Json<T> {
    /// Records that the value was made from the items that passed the request's `filter`.
    pub(crate) fn filtered(self) -> Filtered<T> {
        Answer::unchecked(self)
    }
}

impl<T: Serialize> Frames<T> {
    /// An error breaks the response off, so that no client takes a part for the whole.
    pub(crate) fn stream(frames: impl Stream<Item = Result<T>> + Send + 'static) -> Self {
        Self::lines(frames.map(|frame| json_line(&frame?)))
    }

    /// For frames that are encoded already.
    pub(crate) fn lines(lines: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self::of(JSON, Body::from_stream(lines))
    }
}

impl Text {
    /// An error breaks the response off. The type keeps a browser from running what a task has written.
    pub(crate) fn stream(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self::of(TEXT, Body::from_stream(chunks))
    }

    pub(crate) fn new(content_type: &'static str, text: String) -> Self {
        Self::of(content_type, text)
    }

    /// For an endpoint that gives something else unless it is asked for text.
    pub(crate) fn instead_of<K>(self) -> Answer<kind::OrText<K>> {
        Answer::unchecked(self)
    }
}

impl Archive {
    pub(crate) fn new(content_type: &'static str, body: impl Into<Body>) -> Self {
        Self::of(content_type, body)
    }
}

impl Html {
    pub(crate) fn new(text: String) -> Self {
        Self::of("text/html; charset=utf-8", text)
    }
}

pub(crate) fn json_line(frame: &impl Serialize) -> Result<Bytes> {
    let mut line = serde_json::to_vec(frame).map_err(Error::internal)?;
    line.push(b'\n');
    Ok(line.into())
}

impl Request {
    pub(crate) fn json<T: Serialize>(&self, value: T) -> Result<Json<T>> {
        self.encode(&value)
    }

    /// Writes each item as it is made, so that a long list is never in memory except as text.
    pub(crate) fn json_page<T: Serialize>(&self, items: impl Iterator<Item = T> + Clone) -> Result<Page<T>> {
        self.encode(&LazyList(items))
    }

    fn encode<K>(&self, value: &impl Serialize) -> Result<Answer<K>> {
        let mut buffer = AnswerBuffer::new();
        let written = if self.flag("pretty")? {
            serde_json::to_writer_pretty(&mut buffer, value)
                .and_then(|()| buffer.write_all(b"\n").map_err(serde_json::Error::io))
        } else {
            serde_json::to_writer(&mut buffer, value)
        };
        written.map_err(|error| if error.is_io() { Error::overloaded(error) } else { Error::internal(error) })?;
        Ok(Answer::of(JSON, Bytes::from(buffer)))
    }
}

struct LazyList<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for LazyList<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
