//! Keeps secrets out of what is said about missing inputs.
//!
//! The name of an input is shown to whoever may read the job, and a template can build a name out of anything. So each
//! value is traced: it counts as secret if a secret went into the pipeline that made it, whatever was done to it since.

use std::rc::Rc;

use drover_model::input::{ConsulQuery, Input};

use crate::value::Value;

/// Replaces a store's own error message, which may quote the name that it was asked for.
pub(crate) const REASON_WITHHELD: &str = "the reason is not shown, since it may quote the name";

/// A value, and what went into it.
#[derive(Clone, Default)]
pub(crate) struct Traced {
    pub value: Value,
    pub is_secret: bool,
    /// The name of a variable that should have been set, and stands in this text as nothing.
    pub unset: Option<Rc<str>>,
}

/// Whether an input's contents are secret. Consul is not a store of secrets, and lists hold only names.
pub(crate) fn holds_secrets(input: &Input) -> bool {
    match input {
        Input::Variable { .. } | Input::Secret { .. } => true,
        Input::File(path) => path.split('/').any(|step| step == "secrets"),
        _ => false,
    }
}

/// The text that is shown in place of a name that was made from a secret.
pub(crate) fn placeholder(line: u32) -> String {
    format!("<made from a secret at line {line}>")
}

/// An input of the same kind, with a placeholder for its name.
pub(crate) fn conceal(input: &Input, line: u32) -> Input {
    let name = placeholder(line);
    let namespace = drover_model::DEFAULT_NAMESPACE.into();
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
