//! The flags that commands share for JSON, templates and paging.

use anyhow::Result;
use clap::Args;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Template;
use crate::client::{Request, decode};
use crate::{Context, DONE, Outcome};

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

    /// Prints the answer through the template, or else as JSON.
    pub fn print(&self, cx: &Context, answer: &Value) -> Result<()> {
        let Some(template) = &self.template else { return cx.out.json(answer) };
        let mut text = template.render(answer)?;
        text.push(b'\n');
        cx.out.copy(text.as_slice())
    }

    /// Prints the API's answer for a program if that was asked for, and otherwise as `print` lays it out.
    pub fn show<T: DeserializeOwned>(
        &self,
        cx: &Context,
        answer: Value,
        print: impl FnOnce(T) -> Result<()>,
    ) -> Outcome {
        if self.is_set() {
            self.print(cx, &answer)?
        } else {
            print(decode(answer)?)?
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
    pub fn show<T: DeserializeOwned>(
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
