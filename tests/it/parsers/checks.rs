//! What must hold of each parser whatever its input, besides that it does not panic. The fuzzers run these too.

use std::net::IpAddr;
use std::sync::Arc;

use drover_hcl::{Body, Colour, Diagnostic, Inputs, Sources, Text};
use drover_jobspec::Options;
use drover_model::input::{Input, InputAnswer};
use drover_model::job::{Change, Constraint, Glob, Nanos, NodeFacts, Selector, Target, UnitState, change, diff};
use drover_model::{Job, Timestamp};
use drover_template::{RenderContext, Template};
use drover_unit::service::{ExecPhase, Host, Service};
use drover_unit::{UnitFile, canonical_text};
use serde_json::{Value, json};

pub(crate) fn hcl(text: &str) {
    let mut sources = Sources::default();
    let file = sources.add("file", text);
    let diagnostics = drover_hcl::evaluate(&mut sources, file, &Inputs::default()).diagnostics;
    assert_eq!(sources.render(&diagnostics, Colour::Plain).is_empty(), diagnostics.is_empty());
}

/// Laying a file out changes only its spaces, never its meaning, and a second time changes nothing.
pub(crate) fn fmt(text: &str) {
    let format = |text| drover_hcl::format(&mut Sources::default(), "file", text);
    let Ok(once) = format(text) else { return };
    assert_eq!(format(&once).as_ref(), Ok(&once));
    let marks = |text: &str| text.replace([' ', '\t', '\r', '\u{feff}'], "");
    assert_eq!(marks(text), marks(&once));
    if !["uuidv4", "bcrypt"].iter().any(|random| text.contains(random)) {
        assert_eq!(meaning(text), meaning(&once), "{once}");
    }
}

fn meaning(text: &str) -> Option<Value> {
    fn dump(body: &Body) -> Value {
        let attributes = body
            .attributes
            .iter()
            .map(|attribute| json!([attribute.name.text, attribute.value.to_json(Text::for_run_time)]));
        let blocks = body.blocks.iter().map(|block| {
            json!([block.kind.text, Vec::from_iter(block.labels.iter().map(|label| &label.text)), dump(&block.body)])
        });
        attributes.chain(blocks).collect()
    }
    let mut sources = Sources::default();
    let file = sources.add("file", text);
    let parsed = drover_hcl::evaluate(&mut sources, file, &Inputs::default());
    (!parsed.diagnostics.iter().any(Diagnostic::is_error)).then(|| dump(&parsed.body))
}

/// A job in HCL or JSON is refused with a reason, or else reaches a server as it was read.
pub(crate) fn job(text: &str) {
    if let Ok(Ok(job)) = serde_json::from_str(text).map(|body| drover_jobspec::from_json(&body)) {
        drover_jobspec::admit(&job);
    }
    let outcome = drover_jobspec::check("file", text, &Options::default());
    let shown = outcome.render(Colour::Plain);
    let Some(job) = outcome.job else { return assert!(shown.contains("error")) };
    assert_eq!(Job::from_json(&json!(job)).as_ref(), Ok(&job));
    assert_eq!(diff(None, &job).groups.len(), job.groups.len());
    assert!(job.groups.iter().all(|group| change(&job, &job, &group.name) == Change::None));
}

/// What systemd is given reads back as what was checked.
pub(crate) fn unit(text: &str) {
    let Ok(unit) = UnitFile::read("web@a-1.service".parse().unwrap(), text) else { return };
    drover_jobspec::admit(&unit.job(UnitState::Launched, "file").0);
    if let Ok(again) = UnitFile::read(unit.name.clone(), &canonical_text(&unit.options)) {
        assert_eq!(canonical_text(&again.options).trim_end(), canonical_text(&unit.options).trim_end());
    }
    if let Ok(service) = Service::read(&unit.name, &unit.options, &Host::default()) {
        for command in service.commands(ExecPhase::Start) {
            command.arguments(&service.environment);
        }
    }
}

/// Up to the first `|` is a rule, read in each way that one can be; the rest is the value of every fact of a node.
pub(crate) fn selector(text: &str) {
    struct Node<'a>(&'a str);
    impl NodeFacts for Node<'_> {
        fn fact(&self, _: &Target) -> Option<&str> {
            Some(self.0)
        }
    }
    let (rule, fact) = text.split_once('|').unwrap_or((text, "1.2.3"));
    if let (Ok(plain), Ok(negated)) = (Selector::parse(rule), Selector::parse(&format!("NOT ({rule})"))) {
        assert_ne!(plain.matches(&Node(fact)), negated.matches(&Node(fact)));
    }
    for operator in ["version", "semver", "regexp", "set_contains", "<"] {
        let constraint = json!({ "LTarget": "${meta.a}", "Operand": operator, "RTarget": rule });
        if let Ok(drover_model::job::Rule::Select(selector)) =
            serde_json::from_value::<Constraint>(constraint).unwrap().rule()
        {
            selector.matches(&Node(fact));
        }
    }
    Glob::new(rule).matches(fact);
}

pub(crate) fn duration(text: &str) {
    if let Ok(duration) = text.parse::<Nanos>() {
        assert_eq!(duration.to_string().parse(), Ok(duration));
    }
}

pub(crate) fn template(text: &str) {
    match Template::parse(text, "", "") {
        Ok(template) => assert_eq!(template.render(&mut Silent), template.render(&mut Silent)),
        Err(error) => assert!((1..=text.split('\n').count()).contains(&(error.line as usize)), "{error}"),
    }
}

struct Silent;

impl RenderContext for Silent {
    fn input(&mut self, _: &Input) -> Option<Arc<InputAnswer>> {
        None
    }

    fn env(&mut self, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    fn is_secret(&mut self, name: &str) -> bool {
        name.contains('s')
    }

    fn namespace(&self) -> &str {
        "default"
    }

    fn now(&self) -> Timestamp {
        Timestamp(0)
    }

    fn random(&mut self) -> u64 {
        7
    }

    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        vec![("eth0".into(), [10, 0, 0, 1].into())]
    }
}

/// Both kinds: an `env` template's, in which any value can be written as JSON, and systemd's.
pub(crate) fn env_file(text: &str) {
    drover_unit::service::environment_file(text);
    if let Ok(variables) = drover_template::read_env_file(text.as_bytes()) {
        let written: String = variables.iter().map(|(name, value)| format!("{name}={}\n", json!(value))).collect();
        assert_eq!(drover_template::read_env_file(written.as_bytes()), Ok(variables));
    }
}
