//! A button, the question that it asks, and the call to the API that follows a yes. `actions.js` does the rest.

use maud::{Markup, Render, html};
use serde_json::Value;

use super::{Icon, prose};
use crate::link::Link;

/// A button that calls the API, after a dialog has asked for confirmation.
pub(crate) struct Action {
    verb: &'static str,
    /// The function of `actions.js` that carries the action out.
    does: &'static str,
    method: &'static str,
    url: Link,
    body: Option<Value>,
    question: String,
    consequence: String,
    fields: Markup,
    on_success: OnSuccess,
    class: &'static str,
    icon: Option<Icon>,
}

/// What the page does once the call has succeeded.
enum OnSuccess {
    Notice(String),
    GoTo(Link),
    /// Shows this field of the answer, after this text.
    Show(&'static str, &'static str),
}

impl Action {
    pub(crate) fn put(verb: &'static str, url: Link, body: Value) -> Self {
        Self { method: "PUT", body: Some(body), ..Self::new(verb, "call", url) }
    }

    pub(crate) fn delete(verb: &'static str, url: Link) -> Self {
        Self { method: "DELETE", ..Self::new(verb, "call", url) }.destructive()
    }

    /// Restarts the allocations that the API lists at `list`, one after another.
    pub(crate) fn restart_in_turn(list: Link) -> Self {
        Self::new("Restart", "restart", list)
    }

    pub(crate) fn sign_out() -> Self {
        let action = Self { icon: Some(Icon::LEAVE), ..Self::new("Sign out", "sign-out", Link::to("/ui/session")) };
        action.confirming("Sign out?", "This browser's session ends. Your token stays valid.")
    }

    fn new(verb: &'static str, does: &'static str, url: Link) -> Self {
        Self {
            verb,
            does,
            method: "",
            url,
            body: None,
            question: String::new(),
            consequence: String::new(),
            fields: html! {},
            on_success: OnSuccess::Notice("Done.".into()),
            class: "",
            icon: None,
        }
    }

    /// Sets the dialog's question, and the sentence about what a yes does.
    pub(crate) fn confirming(self, question: impl Into<String>, consequence: impl Into<String>) -> Self {
        Self { question: question.into(), consequence: consequence.into(), ..self }
    }

    /// Adds inputs to the dialog. Their names are paths into the body, or query parameters if there is no body.
    pub(crate) fn with_fields(self, fields: Markup) -> Self {
        Self { fields, ..self }
    }

    pub(crate) fn with_notice(self, notice: impl Into<String>) -> Self {
        Self { on_success: OnSuccess::Notice(notice.into()), ..self }
    }

    pub(crate) fn going_to(self, page: Link) -> Self {
        Self { on_success: OnSuccess::GoTo(page), ..self }
    }

    pub(crate) fn showing(self, field: &'static str, words: &'static str) -> Self {
        Self { on_success: OnSuccess::Show(field, words), ..self }
    }

    /// Styles the button as the page's primary action.
    pub(crate) fn main(self) -> Self {
        Self { class: "main", ..self }
    }

    /// Styles the button as destructive.
    pub(crate) fn destructive(self) -> Self {
        Self { class: "grave", ..self }
    }

    /// The form without a dialog, for a page that asks for confirmation in its own way.
    pub(crate) fn without_dialog(&self) -> Markup {
        self.form(html! { p.refusal role="alert" {} div.row { button.main type="submit" { (self.verb) } } })
    }

    fn form(&self, content: Markup) -> Markup {
        let (done, then, shows) = match &self.on_success {
            OnSuccess::Notice(words) => (Some(words.as_str()), None, None),
            OnSuccess::GoTo(page) => (None, Some(page), None),
            OnSuccess::Show(field, words) => (Some(*words), None, Some(field)),
        };
        html! {
            form.stack data-does=(self.does) data-method=(self.method) data-url=(self.url) data-body=[&self.body]
                data-done=[done] data-then=[then] data-shows=[shows] { (content) }
        }
    }
}

impl Render for Action {
    fn render(&self) -> Markup {
        let question = html! {
            h2 #question { (self.question) }
            p.soft { (prose(&self.consequence)) }
            (self.fields)
            output {}
            p.refusal role="alert" {}
            footer {
                button type="button" data-cancels { "Cancel" }
                button class=(if self.class.is_empty() { "main" } else { self.class }) type="submit" { (self.verb) }
            }
        };
        html! {
            @match self.icon {
                Some(icon) => button.bare data-asks=(self.verb) aria-label=(self.verb) title=(self.verb) { (icon) },
                None => button class=(self.class) data-asks=(self.verb) { (self.verb) },
            }
            template { (self.form(question)) }
        }
    }
}
