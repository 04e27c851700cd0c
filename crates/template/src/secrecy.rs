//! Keeps secrets out of what is said about missing inputs.
//!
//! The name of an input is shown to whoever may read the job, and a template can make one out of anything. So each value
//! is traced: it is a secret if one went into the pipeline that made it, whatever has been done to it since.

use drover_model::input::{ConsulQuery, Input};

use crate::value::Value;

/// A store's own words may quote the name that it was asked for.
pub(crate) const REASON_WITHHELD: &str = "the reason is not shown, since it may quote the name";

#[derive(Clone, Default)]
pub(crate) struct Traced {
    pub value: Value,
    pub is_secret: bool,
}

/// Whether its contents are. Consul is no store of secrets, and lists hold only names.
pub(crate) fn holds_secrets(input: &Input) -> bool {
    match input {
        Input::Variable { .. } | Input::Secret { .. } => true,
        Input::File(path) => path.split('/').any(|step| step == "secrets"),
        _ => false,
    }
}

/// Is shown in place of a name that was made from a secret.
pub(crate) fn stand_in(line: u32) -> String {
    format!("<made from a secret at line {line}>")
}

/// The same kind of input, with nothing of its name.
pub(crate) fn conceal(input: &Input, line: u32) -> Input {
    let (name, namespace) = (stand_in(line), drover_model::DEFAULT_NAMESPACE.into());
    match input {
        Input::Consul(query) => Input::Consul(ConsulQuery { topic: query.topic, name, parameters: Vec::new() }),
        Input::Service { .. } => Input::Service { namespace, name },
        Input::Services { .. } => input.clone(),
        Input::Variable { .. } => Input::Variable { namespace, path: name },
        Input::Variables { .. } => Input::Variables { namespace, prefix: name },
        Input::Secret { .. } => Input::Secret { path: name, data: Vec::new() },
        Input::Secrets { .. } => Input::Secrets { path: name },
        Input::File(_) => Input::File(name),
    }
}
