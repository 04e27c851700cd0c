//! `drover operator api`.

use std::io::{BufReader, IsTerminal, Read, stdin};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use ureq::http::{HeaderName, HeaderValue, Method};

use crate::{Context, DONE, Outcome};

/// That of a snapshot, the largest body that an agent takes.
const BODY_BYTES_MAX: u64 = 1 << 30;

#[derive(Args)]
pub struct Api {
    /// Such as /v1/jobs?prefix=web
    path: String,
    /// The method [default: POST if standard input brings a body, and otherwise GET]
    #[arg(short = 'X', value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// A header, as 'Name: value'. May be repeated
    #[arg(short = 'H', value_name = "HEADER", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Only the items that pass this test
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    /// Show the request, and the answer's status and headers, on standard error
    #[arg(long)]
    verbose: bool,
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write it as 'Name: value'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

impl Api {
    pub fn run(self, cx: &Context) -> Outcome {
        let (client, mut body) = (cx.client()?, Vec::new());
        if !stdin().is_terminal() && self.method != Some(Method::GET) {
            stdin().take(BODY_BYTES_MAX + 1).read_to_end(&mut body).context("cannot read standard input")?;
            ensure!(body.len() as u64 <= BODY_BYTES_MAX, "the body is over {} GiB", BODY_BYTES_MAX >> 30);
        }
        let method = self.method.unwrap_or(if body.is_empty() { Method::GET } else { Method::POST });
        let request = client.spelt_out(method, &self.path, body)?.maybe("filter", self.filter);
        if self.verbose {
            cx.err.line(format_args!("> {}", request.summary()))?;
        }
        let (head, body) = request.exchange_with(self.headers.into_iter().collect())?.into_parts();
        if self.verbose {
            cx.err.line(format_args!("< {}", head.status))?;
            for (name, value) in &head.headers {
                cx.err.line(format_args!("< {name}: {}", String::from_utf8_lossy(value.as_bytes())))?;
            }
        } else if !head.status.is_success() {
            cx.err.warning(format_args!("the agent answered {}", head.status))?;
        }
        // As with curl, any answer is a success.
        cx.out.copy(BufReader::new(body.into_reader())).and(DONE)
    }
}
