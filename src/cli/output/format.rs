//! The flags that commands share for JSON and for paging.

use anyhow::Result;
use clap::Args;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::cli::client::{Request, decode};
use crate::cli::{Context, DONE, Outcome};

#[derive(Args, Clone, Default)]
pub(in crate::cli) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(in crate::cli) json: bool,
    #[arg(short = 't', hide = true, value_parser = refuse_template)]
    template: Option<String>,
}

fn refuse_template(_: &str) -> Result<String, &'static str> {
    Err("drover cannot format output with a Go template; use -json with a tool such as jq")
}

impl Format {
    /// Prints the API's answer as JSON if that was asked for, and otherwise as `print` lays it out.
    pub(in crate::cli) fn show<T: DeserializeOwned>(
        &self,
        cx: &Context,
        answer: Value,
        print: impl FnOnce(T) -> Result<()>,
    ) -> Outcome {
        if self.json {
            cx.out.json(&answer)?
        } else {
            print(decode(answer)?)?
        }
        DONE
    }
}

#[derive(Args, Default)]
pub(in crate::cli) struct Listing {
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
    pub(in crate::cli) format: Format,
}

impl Listing {
    pub(in crate::cli) fn show<T: DeserializeOwned>(
        &self,
        cx: &Context,
        request: Request<'_>,
        print: impl FnOnce(Vec<T>) -> Result<()>,
    ) -> Outcome {
        let request = request.maybe("per_page", self.per_page).maybe("next_token", self.page_token.as_ref());
        let page = request.maybe("filter", self.filter.as_ref()).page()?;
        self.format.show(cx, page.value, print)?;
        if let Some(token) = page.next_token {
            cx.err.line(format_args!("\nThere are more. For the next page, add -page-token={token}"))?;
        }
        DONE
    }
}
