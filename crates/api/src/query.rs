//! Blocking queries, filtering and paging.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use drover_filter::Filter;
use drover_model::Index;
use drover_model::job::Nanos;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::load::READS;
use crate::request::Request;
use crate::route::{Changed, Render};
use crate::views::Each;

const WAIT_DEFAULT: Duration = Duration::from_secs(5 * 60);
const WAIT_MAX: Duration = Duration::from_secs(10 * 60);

pub(crate) fn duration(name: &str, text: &str) -> Result<Duration> {
    text.parse().map(|Nanos(duration)| duration).map_err(|error| Error::invalid(format_args!("`{name}`: {error}")))
}

/// Marks an answer that has heeded the request's `filter`.
#[derive(Clone)]
struct Filtered;

pub(crate) fn filtered(mut response: Response) -> Response {
    response.extensions_mut().insert(Filtered);
    response
}

pub(crate) fn no_list() -> Error {
    Error::unsupported("the parameter `filter` on what is not a list")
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

    /// The items that pass the request's `filter`. It may name what `view` shows, and what only `full` does.
    pub(crate) fn filter<T, V: Serialize, F: Serialize>(
        &self,
        items: impl IntoIterator<Item = T>,
        view: impl Fn(&T) -> V,
        full: impl Fn(&T) -> F,
    ) -> Result<Vec<T>> {
        let Some(text) = self.text("filter") else { return Ok(Vec::from_iter(items)) };
        let faulty = |error| Error::invalid(format_args!("`filter`: {error}"));
        let (filter, mut kept) = (text.parse::<Filter>().map_err(faulty)?, Vec::new());
        for item in items {
            if filter.matches(&json!(view(&item)), || json!(full(&item))).map_err(faulty)? {
                kept.push(item);
            }
        }
        Ok(kept)
    }

    /// One page of `items` in the order of `position`, as `filter`, `next_token`, `per_page` and `reverse` ask.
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
        self.page_of_stubs(items, position, view, |_| ())
    }

    /// The same for a `view` that abridges a `full` record.
    pub(crate) fn page_of_stubs<T, P, V: Serialize, F: Serialize>(
        &self,
        items: impl Iterator<Item = T>,
        position: impl Fn(&T) -> P,
        view: impl Fn(&T) -> V,
        full: impl Fn(&T) -> F,
    ) -> Result<Response>
    where
        P: Ord + Display + FromStr<Err: Display>,
    {
        let items = self.filter(items, &view, full)?.into_iter();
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
        Ok(filtered(response))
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
    let changed = move |cx: &Context| changed(cx).max(cx.state.restored()).max(Index(1));
    let seen = Index(cx.parsed("index")?.unwrap_or(0));
    let deadline = Instant::now() + cx.patience()?;
    if changed(&cx) <= seen {
        let (server, recheck) = (cx.server.clone(), cx.recheck());
        let news = server.until(move |state| {
            cx.state = state.clone();
            changed(&cx) > seen
        });
        tokio::select! {
            // A leader that is cut off hears of no change, so the query is asked again of the next one.
            () = server.leadership_lost() => return Err(drover_server::ServerError::NotLeader.into()),
            _ = timeout_at(deadline, news) => {}
        }
        // Its token may have been deleted meanwhile.
        let latest = server.watch().borrow().clone();
        cx = recheck(latest)?;
    }
    let (index, known_leader) = (changed(&cx), cx.server.leader().is_some());
    // A server that has heard from no leader since it started is as stale as can be.
    let silence =
        cx.server.last_contact().map_or(u32::MAX, |silence| silence.as_millis().try_into().unwrap_or(u32::MAX));
    let render = move || match render(&cx)? {
        answer if cx.text("filter").is_some() && answer.extensions().get::<Filtered>().is_none() => Err(no_list()),
        answer => Ok(answer),
    };
    let mut response = with_index(READS.run(render).await.into_response(), index);
    let headers = response.headers_mut();
    headers.insert("x-nomad-knownleader", HeaderValue::from_static(if known_leader { "true" } else { "false" }));
    headers.insert("x-nomad-lastcontact", HeaderValue::from(silence));
    Ok(response)
}
