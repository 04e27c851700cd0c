//! `drover ui`.

use std::process::{Command, Stdio};

use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::json;
use ureq::http::StatusCode;

use super::client::{Client, Refusal, escaped, path, saved_token};
use super::output::DIM;
use super::{Context, DONE, Outcome, find};

#[derive(Args)]
pub struct Ui {
    /// A job, or the id of an allocation or node
    name: Option<String>,
    /// Only print the link, and open no browser
    #[arg(long)]
    show_url: bool,
    /// The link signs in whenever there is a token.
    #[arg(long, hide = true)]
    authenticate: bool,
}

impl Ui {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let mut page = self.name.map_or(Ok("/ui".to_owned()), |name| page_of(&client, &name))?;
        let secret = one_time_token(&client)?;
        if let Some(secret) = &secret {
            let separator = if page.contains('?') { '&' } else { '?' };
            page += &format!("{separator}{}={}", drover_api::LINK_PARAMETER, escaped(secret));
        }
        let url = format!("{}{page}", client.url());
        cx.out.line(&url)?;
        if secret.is_some() {
            cx.err.styled(DIM, "This link signs you in. It works once, within 10 minutes.")?;
        }
        let has_display = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
        if let Some(Err(error)) = (has_display && !self.show_url).then(|| open(&url)) {
            cx.err.warning(format_args!("no browser was opened: {error:#}"))?;
        }
        DONE
    }
}

fn page_of(client: &Client, name: &str) -> Result<String> {
    let job = find::maybe_job(client, name)?;
    if job.as_ref().is_none_or(|job| job.id != name) {
        if let Some(alloc) = find::maybe_alloc(client, name)? {
            return Ok(path!("/ui/allocations/{}", alloc.id));
        }
        // A token that covers only jobs still finds a job by the start of its name.
        if let Ok(Some(node)) = find::maybe_node(client, name) {
            return Ok(path!("/ui/clients/{}", node.id));
        }
    }
    let job = job.ok_or_else(|| find::no_job(client, name))?;
    if job.namespace == drover_model::DEFAULT_NAMESPACE {
        return Ok(path!("/ui/jobs/{}", job.id));
    }
    Ok(path!("/ui/jobs/{}?namespace={}", job.id, job.namespace))
}

/// `None` if there is no token to stand for, or the cluster asks for none.
fn one_time_token(client: &Client) -> Result<Option<String>> {
    let is_needless = |refusal: &Refusal| refusal.status == StatusCode::BAD_REQUEST || !client.has_token();
    match client.put("/v1/acl/token/onetime", json!({})).value() {
        Err(error) if error.downcast_ref().is_some_and(is_needless) => Ok(None),
        answer => Ok(answer?["OneTimeToken"]["OneTimeSecretID"].as_str().map(str::to_owned)),
    }
}

/// By way of a file that only this user can read, since any user can read a program's arguments.
fn open(url: &str) -> Result<()> {
    let redirect = maud::html! {
        (maud::DOCTYPE) meta http-equiv="refresh" content={ "0; url=" (url) }; a href=(url) { "drover" }
    };
    let path = saved_token::save("ui.html", &redirect.into_string())?.keep()?;
    let mut opener = Command::new("xdg-open");
    opener.arg(path).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.spawn().map(drop).context("cannot run xdg-open")
}
