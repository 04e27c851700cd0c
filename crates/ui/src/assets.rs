//! The stylesheets, scripts and icon, which are embedded in the binary.

/// One file under `/ui/assets`.
pub struct Asset {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! assets {
    ($($name:literal)*) => { &[$(Asset { name: $name, text: include_str!(concat!("../assets/", $name)) }),*] };
}

const ALL: &[Asset] = assets! {
    "actions.js" "api.js" "base.css" "charts.js" "editor.js" "files.js" "icon.svg" "live.js" "logs.js" "main.js"
    "parts.css" "screen.js" "sign-in.js" "terminal.js" "theme.js" "variable.js"
};

/// The asset with this file name.
pub fn named(name: &str) -> Option<&'static Asset> {
    ALL.iter().find(|asset| asset.name == name)
}

impl Asset {
    pub fn content_type(&self) -> &'static str {
        match self.name.rsplit('.').next() {
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        }
    }
}
