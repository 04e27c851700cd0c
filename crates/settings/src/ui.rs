//! The `ui` block.

use crate::section::Section;

/// The settings of the web UI.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ui {
    /// Whether this agent serves the pages.
    pub enabled: bool,
    /// Shown on every page, to tell one cluster from another.
    pub label: String,
    pub label_background: String,
    pub label_colour: String,
    pub consul_url: String,
    pub vault_url: String,
}

impl Default for Ui {
    fn default() -> Self {
        let [label, label_background, label_colour, consul_url, vault_url] = Default::default();
        Self { enabled: true, label, label_background, label_colour, consul_url, vault_url }
    }
}

impl Ui {
    pub(crate) fn read(&mut self, ui: &mut Section<'_>) {
        ui.set("enabled", &mut self.enabled);
        ui.block("label", |label| {
            label.set("text", &mut self.label);
            label.set("background_color", &mut self.label_background);
            label.set("text_color", &mut self.label_colour);
        });
        ui.block("consul", |consul| consul.set("ui_url", &mut self.consul_url));
        ui.block("vault", |vault| vault.set("ui_url", &mut self.vault_url));
        // The Content Security Policy is fixed, at the strictest under which the pages work.
        ui.ignore("content_security_policy show_cli_hints");
    }
}
