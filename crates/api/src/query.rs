//! Blocking queries and paging.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use drover_model::Index;
use drover_model::job::Nanos;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::answer::off_thread;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::request::Request;
use crate::route::{Changed, Render};
use crate::views::Each;

const WAIT_DEFAULT: Duration = Duration::from_secs(5 * 60);
const WAIT_MAX: Duration = Duration::from_secs(10 * 60);

pub(crate) fn duration(name: &str, text: &str) -> Result<Duration> {
    text.parse().map(|Nanos(duration)| duration).map_err(|error| Error::invalid(format_args!("`{name}`: {error}")))
}

impl Request {
    /// How long it may wait for a change.
    pub(crate) fn patience(&self) -> Result<Duration> {
        let wait = self.text("wait").map(|text| duration("wait", text)).transpose()?;
        Ok(match self.parsed("index")? {
            None | Some(0u64) => Duration::ZERO,
            Some(_) => wait.filter(|wait| !wait.is_zero()).unwrap_or(WAIT_DEFAULT).min(WAIT_MAX),
        })
    }

    /// One page of `items` in the order of `position`, as `next_token`, `per_page` and `reverse` ask.
    pub(crate) fn page<T, P, V>(
        &self,
        items: impl Iterator<Item = T>,
        position: impl Fn(&T) -> P,
        view: impl Fn(&T) -> V,
    ) -> Result<Response>
    where
        P: Ord + Display + FromStr<Err: Display>,
        V: Serialize,
    {
        let (first, reverse) = (self.parsed::<P>("next_token")?, self.flag("reverse")?);
        let order = |a: &P, b: &P| if reverse { b.cmp(a) } else { a.cmp(b) };
        let items = items.map(|item| (position(&item), item));
        let mut items: Vec<_> =
            items.filter(|(at, _)| first.as_ref().is_none_or(|first| order(first, at).is_le())).collect();
        let mut next = None;
        if let Some(size) = self.parsed::<usize>("per_page")?.filter(|&size| 0 < size && size < items.len()) {
            let (_, (at, _), _) = items.select_nth_unstable_by(size, |a, b| order(&a.0, &b.0));
            next = Some(HeaderValue::try_from(at.to_string()).map_err(Error::internal)?);
            items.truncate(size);
        }
        items.sort_unstable_by(|a, b| order(&a.0, &b.0));
        let mut response = self.json(Each(items.iter().map(|(_, item)| view(item))))?;
        response
            .headers_mut()
            .extend(next.map(|next| (axum::http::HeaderName::from_static("x-nomad-nexttoken"), next)));
        Ok(response)
    }

    /// Where a record stands in its list: the oldest first, or by id when there is a prefix.
    pub(crate) fn by_age<Id>(&self, created: Index, id: Id) -> Position<u64, Id> {
        Position(if self.prefix().is_empty() { created.0 } else { 0 }, id)
    }
}

/// A place in a list that is ordered by two things. The text of the first holds no dot.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position<A, B>(pub A, pub B);

impl<A: Display, B: Display> Display for Position<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl<A: FromStr, B: FromStr> FromStr for Position<A, B> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let position = text.split_once('.').and_then(|(a, b)| Some(Self(a.parse().ok()?, b.parse().ok()?)));
        position.ok_or("expected the X-Nomad-NextToken of the page before")
    }
}

/// Waits until what the request asks about has changed since its `index`, and then shows it.
pub(crate) async fn view(mut cx: Context, changed: Changed, render: Render) -> Result<Response> {
    // A restore changes everything; and a client that was given 0 and sent it back would never wait.
    let changed = |cx: &Context| changed(cx).max(cx.state.restored()).max(Index(1));
    let seen = Index(cx.parsed("index")?.unwrap_or(0));
    let deadline = Instant::now() + cx.patience()?;
    if changed(&cx) <= seen {
        let mut states = cx.server.watch();
        loop {
            cx.state = states.borrow_and_update().clone();
            if changed(&cx) > seen || !matches!(timeout_at(deadline, states.changed()).await, Ok(Ok(()))) {
                break;
            }
        }
        // Its token may have been deleted meanwhile.
        cx = cx.recheck()(cx.state.clone())?;
    }
    let (index, known_leader) = (changed(&cx), cx.server.leader().is_some());
    let mut response = with_index(off_thread(move || render(&cx)).await.into_response(), index);
    let headers = response.headers_mut();
    headers.insert("x-nomad-knownleader", HeaderValue::from_static(if known_leader { "true" } else { "false" }));
    headers.insert("x-nomad-lastcontact", HeaderValue::from(0));
    Ok(response)
}
