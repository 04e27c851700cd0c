//! `drover ui`.

use std::process::{Command, Stdio};

use anyhow::{Context as _, Result};
use clap::Args;
use drover_client::{Client, StatusCode, escape};
use drover_command::{Context, DONE, Outcome, find, saved_token};
use drover_model::DEFAULT_NAMESPACE;
use drover_terminal::DIM;
use drover_wire::acl::ONE_TIME_TOKEN_PARAMETER;

/// The program that opens a file in the user's browser.
const OPENER: &str = if cfg!(target_os = "macos") {
    "open"
} else if cfg!(windows) {
    "explorer"
} else {
    "xdg-open"
};

#[derive(Args)]
pub(crate) struct Ui {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let page = self.name.map_or(Ok("/ui".to_owned()), |name| page_of(&client, &name))?;
        let mut url = format!("{}{page}", client.address());
        let secret = one_time_token(&client)?;
        if let Some(secret) = &secret {
            let separator = if page.contains('?') { '&' } else { '?' };
            url += &format!("{separator}{ONE_TIME_TOKEN_PARAMETER}={}", escape(secret));
        }
        cx.out.line(&url)?;
        if secret.is_some() {
            cx.err.styled(DIM, "This link signs you in. It works once, within 10 minutes.")?;
        }
        if has_display()
            && !self.show_url
            && let Err(error) = open(&url)
        {
            cx.err.warning(format_args!("no browser was opened: {error:#}"))?;
        }
        DONE
    }
}

fn page_of(client: &Client, name: &str) -> Result<String> {
    let job = find::maybe_job(client, name)?;
    if job.as_ref().is_none_or(|job| job.id != name) {
        if let Some(alloc) = find::maybe_alloc(client, name)? {
            return Ok(format!("/ui/allocations/{}", alloc.id));
        }
        // A token that covers only jobs still finds a job by the start of its name.
        if let Ok(Some(node)) = find::maybe_node(client, name) {
            return Ok(format!("/ui/clients/{}", node.id));
        }
    }
    let job = job.ok_or_else(|| find::no_job(client, name))?;
    Ok(match job.client.namespace() {
        None | Some(DEFAULT_NAMESPACE) => format!("/ui/jobs/{}", escape(&job.id)),
        Some(namespace) => format!("/ui/jobs/{}?namespace={}", escape(&job.id), escape(namespace)),
    })
}

/// `None` if there is no token to stand for, or the cluster asks for none.
fn one_time_token(client: &Client) -> Result<Option<String>> {
    let is_needless = |status| status == StatusCode::BAD_REQUEST || !client.has_token();
    match client.tokens().one_time().send() {
        Err(error) if error.status().is_some_and(is_needless) => Ok(None),
        answer => Ok(Some(answer?.one_time_token.one_time_secret_id)),
    }
}

fn has_display() -> bool {
    cfg!(any(target_os = "macos", windows))
        || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some())
}

/// Opens `url` by way of a file that only this user can read, since any user can read a program's arguments.
fn open(url: &str) -> Result<()> {
    let redirect = maud::html! {
        (maud::DOCTYPE) meta http-equiv="refresh" content={ "0; url=" (url) }; a href=(url) { "drover" }
    };
    let path = saved_token::save("ui.html", &redirect.into_string())?.keep()?;
    let mut opener = Command::new(OPENER);
    opener.arg(path).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.spawn().with_context(|| format!("cannot run {OPENER}"))?;
    Ok(())
}
