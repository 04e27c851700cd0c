//! A state as a word and a colour.

use maud::{Markup, Render, html};

/// The colour of a state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tone {
    Bad,
    Warning,
    Busy,
    Good,
    Idle,
}

/// Renders as the tone's class in the stylesheets.
impl Render for Tone {
    fn render_to(&self, buffer: &mut String) {
        buffer.push_str(match self {
            Self::Bad => "bad",
            Self::Warning => "wary",
            Self::Busy => "busy",
            Self::Good => "good",
            Self::Idle => "idle",
        });
    }
}

/// A state as a coloured word.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Badge(pub Tone, pub &'static str);

impl Render for Badge {
    fn render(&self) -> Markup {
        html! { span.badge.(self.0) { (self.1) } }
    }
}
