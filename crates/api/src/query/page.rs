//! Filtering a list, and cutting it into pages.

use std::fmt::{self, Display};
use std::str::FromStr;

use axum::http::HeaderValue;
use drover_model::Index;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::http::Request;
use crate::http::answer::Page;

pub(crate) fn filter_on_non_list() -> Error {
    Error::unsupported("the parameter `filter` on what is not a list")
}

impl Request {
    /// The items whose `view` passes the request's `filter`.
    pub(crate) fn filter<T, V: Serialize>(
        &self,
        items: impl Iterator<Item = T>,
        view: impl Fn(&T) -> V,
    ) -> Result<Vec<T>> {
        self.filter_stubs(items, view, |_| ())
    }

    /// The filter may name the fields of `stub`, and also those that only `full` has.
    fn filter_stubs<T, V: Serialize, F: Serialize>(
        &self,
        items: impl Iterator<Item = T>,
        stub: impl Fn(&T) -> V,
        full: impl Fn(&T) -> F,
    ) -> Result<Vec<T>> {
        let Some(text) = self.parameter("filter") else { return Ok(items.collect()) };
        let invalid = |error| Error::invalid(format_args!("`filter`: {error}"));
        let filter: drover_filter::Filter = text.parse().map_err(invalid)?;
        let mut passed = Vec::new();
        for item in items {
            let stub = serde_json::to_value(stub(&item)).map_err(Error::internal)?;
            if filter.matches(&stub, || serde_json::to_value(full(&item)).unwrap_or_default()).map_err(invalid)? {
                passed.push(item);
            }
        }
        Ok(passed)
    }

    /// One page of `items` in the order of `position`, as `filter`, `next_token`, `per_page` and `reverse` ask.
    pub(crate) fn page<T, P, V: Serialize>(
        &self,
        items: impl Iterator<Item = T>,
        position: impl Fn(&T) -> P,
        view: impl Fn(&T) -> V,
    ) -> Result<Page<V>>
    where
        P: Ord + Display + FromStr<Err: Display>,
    {
        self.page_of_stubs(items, position, view, |_| ())
    }

    /// Like [`Self::page`], for a `stub` that abridges a `full` record.
    pub(crate) fn page_of_stubs<T, P, V: Serialize, F: Serialize>(
        &self,
        items: impl Iterator<Item = T>,
        position: impl Fn(&T) -> P,
        stub: impl Fn(&T) -> V,
        full: impl Fn(&T) -> F,
    ) -> Result<Page<V>>
    where
        P: Ord + Display + FromStr<Err: Display>,
    {
        let items = self.filter_stubs(items, &stub, full)?.into_iter();
        let first = self.parsed::<P>("next_token")?;
        let reverse = self.flag("reverse")?;
        let order = |a: &P, b: &P| if reverse { b.cmp(a) } else { a.cmp(b) };
        let items = items.map(|item| (position(&item), item));
        let mut items: Vec<_> =
            items.filter(|(at, _)| first.as_ref().is_none_or(|first| order(first, at).is_le())).collect();
        let mut next_token = None;
        if let Some(size) = self.parsed::<usize>("per_page")?.filter(|&size| 0 < size && size < items.len()) {
            let (_, (next, _), _) = items.select_nth_unstable_by(size, |a, b| order(&a.0, &b.0));
            next_token = Some(HeaderValue::try_from(next.to_string()).map_err(Error::internal)?);
            items.truncate(size);
        }
        items.sort_unstable_by(|a, b| order(&a.0, &b.0));
        let page = self.json_page(items.iter().map(|(_, item)| stub(item)))?;
        Ok(match next_token {
            Some(token) => page.with_header("x-nomad-nexttoken", token),
            None => page,
        })
    }

    /// Where a record stands in its list: the oldest first, or by id when there is a prefix.
    pub(crate) fn by_age<Id>(&self, created: Index, id: Id) -> Position<u64, Id> {
        Position(if self.prefix().is_empty() { created.0 } else { 0 }, id)
    }
}

/// A position in a list that is ordered by two keys. The text of the first key must hold no dot.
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
