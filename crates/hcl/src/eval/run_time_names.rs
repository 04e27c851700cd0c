//! Functions run while the file is read, so they see a run-time name and not its value. This finds where that matters.

use super::{Evaluator, Scope};
use crate::functions::Call;
use crate::syntax::Expr;
use crate::{Diagnostic, Node, Text, Value};

/// The prefixes of names that the node fills in. Any other name in a longer string may be meant for a shell.
const NODE_PREFIXES: [&str; 4] = ["NOMAD_", "attr.", "meta.", "node."];
/// How many names of one argument are looked at.
const NAMES_MAX: usize = 8;
/// The functions whose result depends on the characters of their first argument.
const READS_TEXT: &str = "abspath base64decode base64encode basename bcrypt csvdecode dirname lower md5 pathexpand \
    regex_replace replace sha1 sha256 sha512 split strlen strrev substr title trim trimprefix trimsuffix upper urlencode";

/// Each `${NOMAD_...}`, or fact about the node, in a text.
fn node_names(text: &str) -> impl Iterator<Item = &str> {
    let names = text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names.filter(|name| NODE_PREFIXES.iter().any(|prefix| name.trim_start().starts_with(prefix)))
}

impl Evaluator<'_> {
    /// Refuses a call that works on nothing but a run-time name, and warns of one that may be meant to.
    pub(super) fn check_run_time_names(&self, call: &Call<'_>, written: &[Expr], result: &Node, scope: Scope<'_>) {
        let function = call.name.text.as_str();
        let reads_text = READS_TEXT.split_whitespace().any(|name| name == function);
        for (position, (expression, argument)) in written.iter().zip(call.arguments).enumerate() {
            let is_read = position == 0 && reads_text;
            let is_only_a_name = self.is_run_time_name(expression, scope);
            // A function of a list or an object may well leave out the item that has a name.
            let Value::String(Text(text)) = &argument.value else { continue };
            let names: Vec<_> = if is_only_a_name {
                vec![text.trim_matches(['$', '{', '}'])]
            } else {
                node_names(text).take(NAMES_MAX).collect()
            };
            let is_lost = |name: &str| !result.any_text(&|text| text.0.contains(name));
            // An edit of a whole file's text is seldom meant for the values in it.
            let is_one_line = !text.trim_end().contains('\n');
            let is_never_empty = function == "coalesce" && is_only_a_name && position + 1 < written.len();
            let is_meant_for_value = (is_read && is_one_line) || is_never_empty;
            let Some(name) = names.iter().find(|name| is_meant_for_value || is_lost(name)) else { continue };
            let message = format!("`{function}` sees the name `{name}` here, not the value that it has at run time");
            let is_certain = is_meant_for_value && is_only_a_name;
            let diagnostic = if is_certain {
                Diagnostic::error(expression.span, message)
            } else {
                Diagnostic::warning(expression.span, message)
            };
            self.report(diagnostic.help("a `template` with `env = true` can compute with that value"));
        }
    }
}
