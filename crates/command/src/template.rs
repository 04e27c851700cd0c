//! Go templates over an answer, for `-t`.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer};
use drover_template::{RenderContext, Rendering};
use serde_json::Value;

/// Text that has been checked, so that a mistake in it is found before a command has done anything.
#[derive(Clone)]
pub struct Template(String);

impl std::str::FromStr for Template {
    type Err = drover_template::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        drover_template::Template::parse(text, "", "").map(|_| Self(text.into()))
    }
}

impl Template {
    pub(crate) fn render(&self, answer: &Value) -> Result<Vec<u8>> {
        let template = drover_template::Template::parse(&self.0, "", "")?;
        match template.render_over(answer, &mut Shell).context("the template failed")? {
            Rendering::Text(text) => Ok(text),
            Rendering::Unanswered | Rendering::Missing(_) => {
                bail!("here a template can read only the command's answer")
            }
        }
    }
}

/// Bytes from the system's secure source of randomness.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    use ring::rand::{SecureRandom, SystemRandom};
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("every supported system has a source of randomness");
    bytes
}

/// What a template sees at the command line: the environment, and no store.
struct Shell;

impl RenderContext for Shell {
    fn input(&mut self, _: &Input) -> Option<Arc<InputAnswer>> {
        None
    }

    fn env(&mut self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn is_secret(&mut self, _: &str) -> bool {
        false
    }

    fn namespace(&self) -> &str {
        drover_model::DEFAULT_NAMESPACE
    }

    fn now(&self) -> Timestamp {
        std::time::SystemTime::now().into()
    }

    fn random(&mut self) -> u64 {
        u64::from_le_bytes(random_bytes())
    }

    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rendered(template: &str) -> Result<String, String> {
        let answer = json!([
            {"ID": "web", "Count": 3, "Time": 1798782753266512656u64, "Meta": {"team": "shop"}},
            {"ID": "db", "Count": 1, "Meta": null},
        ]);
        let text = template.parse::<Template>().unwrap().render(&answer).map_err(|error| format!("{error:#}"))?;
        Ok(String::from_utf8(text).unwrap())
    }

    #[test]
    fn whole_numbers_stay_whole() {
        let template = r#"{{with index $ 0}}{{printf "%03d" .Count}} {{.Time}} {{range .Count}}x{{end}}{{end}}"#;
        assert_eq!(rendered(template).unwrap(), "003 1798782753266512656 xxx");
    }

    #[test]
    fn a_key_that_meta_lacks_is_empty_but_a_field_that_is_lacking_is_named() {
        assert_eq!(rendered(r#"{{range .}}{{index .Meta "team"}}/{{len .Meta}};{{end}}"#).unwrap(), "shop/1;/0;");
        assert!(rendered("{{range .}}{{.Id}}{{end}}").unwrap_err().ends_with(r#"there is no item "Id""#));
    }

    #[test]
    fn no_store_is_read() {
        assert_eq!(rendered(r#"{{key "a"}}"#).unwrap_err(), "here a template can read only the command's answer");
    }
}
