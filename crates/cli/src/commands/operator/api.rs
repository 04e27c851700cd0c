//! `drover operator api`.

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use drover_client::{HeaderName, HeaderValue, Method};
use drover_command::{Context, DONE, Outcome};

/// The size of a snapshot, which is the largest body that an agent takes.
const BODY_BYTES_MAX: u64 = 1 << 30;

#[derive(Args)]
pub(crate) struct Api {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let mut body = Vec::new();
        if !stdin().is_terminal() && self.method != Some(Method::GET) {
            stdin().take(BODY_BYTES_MAX + 1).read_to_end(&mut body).context("cannot read standard input")?;
            ensure!(body.len() as u64 <= BODY_BYTES_MAX, "the body is over {} GiB", BODY_BYTES_MAX >> 30);
        }
        let method = self.method.unwrap_or(if body.is_empty() { Method::GET } else { Method::POST });
        // A URL is taken only if it is the agent's own, since another host would be given the token.
        let target = self.path.strip_prefix(&client.address().to_string()).unwrap_or(&self.path);
        ensure!(target.starts_with('/'), "give a path such as /v1/jobs, and the agent's address in -address");
        let mut request = client.raw(method, target, body)?;
        if let Some(expression) = &self.filter {
            request = request.param("filter", expression);
        }
        if self.verbose {
            cx.err.line(format_args!("> {}", request.summary()))?;
        }
        let (status, answer) = request.send(self.headers.into_iter().collect())?;
        if self.verbose {
            cx.err.line(format_args!("< {status}"))?;
            for (name, value) in answer.headers() {
                cx.err.line(format_args!("< {name}: {}", String::from_utf8_lossy(value.as_bytes())))?;
            }
        } else if !status.is_success() {
            cx.err.warning(format_args!("the agent answered {status}"))?;
        }
        // As with curl, any answer is a success.
        cx.out.copy(answer).and(DONE)
    }
}
