//! The flags that commands share for JSON, templates, detail and paging.

use std::fmt::Display;
use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use drover_client::{Query, Response};
use drover_model::Timestamp;
use drover_terminal::{human_duration, or_empty, short_id};
use jiff::tz::TimeZone;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Context, DONE, Outcome, Template, describe};

#[derive(Args, Clone, Default)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Print what this Go template makes of the JSON
    #[arg(short = 't', conflicts_with = "json")]
    pub template: Option<Template>,
}

impl Format {
    /// Whether the output is for a program.
    pub fn is_set(&self) -> bool {
        self.json || self.template.is_some()
    }

    /// Prints `answer` through the template, or else as JSON.
    pub fn print(&self, cx: &Context, answer: &impl Serialize) -> Result<()> {
        let answer = serde_json::to_value(answer)?;
        let Some(template) = &self.template else { return cx.out.json(&answer) };
        let mut text = template.render(&answer)?;
        text.push(b'\n');
        cx.out.copy(text.as_slice())
    }

    /// Prints the agent's own JSON, whole, if the output is for a program. Otherwise `print` lays the answer out.
    pub fn show<T: DeserializeOwned>(
        &self,
        cx: &Context,
        response: &Response<T>,
        print: impl FnOnce(T) -> Result<()>,
    ) -> Outcome {
        if self.is_set() {
            self.print(cx, &response.json()?)?;
        } else {
            print(response.decode()?)?;
        }
        DONE
    }
}

#[derive(Args, Default)]
pub struct Listing {
    /// Show at most this many
    #[arg(long, value_name = "COUNT")]
    per_page: Option<u32>,
    /// Start where the page before ended
    #[arg(long, value_name = "TOKEN")]
    page_token: Option<String>,
    /// Show only those that pass this test, such as 'Status == "running"'
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

impl Listing {
    /// Sends `query` with the flags' page and filter, and prints the answer as [`Format::show`] does.
    pub fn show<T: DeserializeOwned, P: Serialize>(
        &self,
        cx: &Context,
        mut query: Query<Vec<T>, P>,
        print: impl FnOnce(Vec<T>) -> Result<()>,
    ) -> Outcome {
        if let Some(count) = self.per_page {
            query = query.per_page(count as usize);
        }
        if let Some(token) = &self.page_token {
            query = query.page_token(token);
        }
        if let Some(expression) = &self.filter {
            query = query.filter(expression);
        }
        let page = query.response()?;
        self.format.show(cx, &page, print)?;
        if let Some(token) = page.next_token() {
            cx.err.line(format_args!("\nThere are more. For the next page, add -page-token={token}"))?;
        }
        DONE
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct Detail {
    /// Show whole ids, exact times and more
    #[arg(long)]
    pub verbose: bool,
}

impl Detail {
    pub fn id(self, id: impl Display) -> String {
        if self.verbose { id.to_string() } else { short_id(id) }
    }

    /// Like [`Self::id`], and empty for none.
    pub fn optional_id(self, id: Option<impl Display>) -> String {
        self.id(or_empty(id))
    }

    /// How long ago `time` was, or with `-verbose` the local date and time.
    pub fn time(self, time: Timestamp) -> String {
        if self.verbose {
            return describe::zoned(time, TimeZone::system()).strftime("%FT%T%:z").to_string();
        }
        match Timestamp::from(SystemTime::now()).since(time).as_secs() {
            0 => "just now".to_owned(),
            seconds => format!("{} ago", human_duration(seconds)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_is_ahead_of_this_clock_is_just_now() {
        let hour = std::time::Duration::from_secs(3600);
        assert_eq!(Detail::default().time((SystemTime::now() + hour).into()), "just now");
        assert_eq!(Detail::default().time((SystemTime::now() - 25 * hour).into()), "1d1h ago");
    }
}
