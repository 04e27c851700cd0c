//! `variable` and `variables` blocks, and the values given for them from outside.

use std::collections::BTreeMap;

use super::body::only_label;
use super::budget::{Failure, Result};
use super::types::Type;
use super::{Evaluator, Inputs, Scope, file_span};
use crate::syntax::{self, Expr, Item};
use crate::{Attribute, Diagnostic, FileId, Name, Node, Severity, Sources, Value};

/// A value from `-var` or the environment. Its text is added to the sources, so that errors can point into it.
pub(super) struct ExternalValue<'a> {
    name: &'a str,
    file: FileId,
    text: &'a str,
    from_environment: bool,
}

pub(super) fn add_external_values<'a>(sources: &mut Sources, inputs: &'a Inputs<'_>) -> Vec<ExternalValue<'a>> {
    let all = inputs.env.iter().map(|pair| (pair, true)).chain(inputs.vars.iter().map(|pair| (pair, false)));
    all.map(|((name, text), from_environment)| {
        let origin = if from_environment { format!("the environment's {name}") } else { format!("-var {name}") };
        ExternalValue { name, file: sources.add(origin, text), text, from_environment }
    })
    .collect()
}

struct Declaration<'a> {
    name: Name,
    /// The variable's type; `None` if the declaration has an error.
    of: Option<Type>,
    default: Option<Node>,
    given: Option<Given<'a>>,
    validations: Vec<&'a syntax::Block>,
}

enum Given<'a> {
    ExternalValue(&'a ExternalValue<'a>),
    InFile(Node),
}

type Declarations<'a> = BTreeMap<String, Declaration<'a>>;

impl Evaluator<'_> {
    pub(super) fn define_variables(&mut self, items: &[Item], external: &[ExternalValue<'_>], inputs: &Inputs<'_>) {
        let mut declarations = self.declare(items);
        let all_read = self.assign(&mut declarations, external, inputs);
        let mut validations = Vec::new();
        let mut variables = BTreeMap::new();
        for (name, mut declaration) in declarations {
            validations.push((name.clone(), std::mem::take(&mut declaration.validations)));
            let span = declaration.name.span;
            let value = if all_read { self.resolve(declaration) } else { Err(Failure::Reported) };
            variables.insert(name, self.or_invalid(value, span));
        }
        self.variables = variables;
        for (name, blocks) in validations {
            for block in blocks {
                self.ok(self.validate(&name, block));
            }
        }
    }

    fn declare<'b>(&self, items: &'b [Item]) -> Declarations<'b> {
        let mut all = Vec::new();
        for item in items {
            match item {
                Item::Block(block) if block.kind.text == "variable" => all.extend(self.ok(self.declaration(block))),
                Item::Block(block) if block.kind.text == "variables" => {
                    let declare = |(name, default)| self.declaration_from(name, None, Some(default), Vec::new());
                    all.extend(self.definitions(block).into_iter().map(declare));
                }
                _ => {}
            }
        }
        let mut declarations = Declarations::new();
        for declaration in all {
            let Name { text, span } = declaration.name.clone();
            if let Some(first) = declarations.insert(text.clone(), declaration) {
                let diagnostic = Diagnostic::error(span, format!("the variable `{text}` is declared twice"));
                self.report(diagnostic.also(first.name.span, "first declared here"));
            }
        }
        declarations
    }

    fn declaration<'b>(&self, block: &'b syntax::Block) -> Result<Declaration<'b>> {
        let name = only_label(block)?.clone();
        let fields = self.fields(block, &["type", "default", "description"], "validation");
        Ok(self.declaration_from(name, fields.get("type"), fields.get("default"), fields.blocks))
    }

    fn declaration_from<'b>(
        &self,
        name: Name,
        written: Option<&Expr>,
        default: Option<&Expr>,
        validations: Vec<&'b syntax::Block>,
    ) -> Declaration<'b> {
        let default = default.map(|default| self.or_invalid(self.value(default, Scope::EMPTY), default.span));
        let of = match written {
            Some(written) => self.ok(Type::read(self, written)),
            None => Some(default.as_ref().map_or(Type::Any, Type::like)),
        };
        Declaration { name, of, default, given: None, validations }
    }

    /// Gives each declaration the last value that is supplied for it. Returns false if a var file could not be read.
    fn assign<'b>(
        &self,
        declarations: &mut Declarations<'b>,
        external: &'b [ExternalValue<'b>],
        inputs: &Inputs<'_>,
    ) -> bool {
        let from = |environment| external.iter().filter(move |external| external.from_environment == environment);
        for external in from(true) {
            if let Some(declaration) = declarations.get_mut(external.name) {
                declaration.given = Some(Given::ExternalValue(external));
            }
        }
        let mut give = |name: &str, span, given| match declarations.get_mut(name) {
            Some(declaration) => declaration.given = Some(given),
            None => {
                let mut diagnostic =
                    Diagnostic::general(format!("a value is given for `{name}`, but no such variable is declared"));
                diagnostic.span = span;
                diagnostic.severity = if inputs.lenient { Severity::Warning } else { Severity::Error };
                self.ok::<()>(Err(self.suggest(diagnostic, name, declarations.keys().map(String::as_str))));
            }
        };
        let bodies: Vec<_> = inputs.var_files.iter().map(|&file| self.plain_file(file)).collect();
        let all_read = bodies.iter().all(Option::is_some);
        for body in bodies.into_iter().flatten() {
            for block in &body.blocks {
                self.report(Diagnostic::error(block.kind.span, "a file of variables holds only `name = value` lines"));
            }
            for Attribute { name, value } in body.attributes {
                give(&name.text, Some(name.span), Given::InFile(value));
            }
        }
        for external in from(false) {
            give(external.name, None, Given::ExternalValue(external));
        }
        all_read
    }

    fn resolve(&self, Declaration { name, of, default, given, .. }: Declaration<'_>) -> Result<Node> {
        let of = of.ok_or(Failure::Reported)?;
        let convert = |node| match of.convert(node, &self.budget) {
            Err(Failure::Recoverable(diagnostic)) => Err(diagnostic.also(name.span, "for this variable").into()),
            other => other,
        };
        let default = default.map(convert).transpose()?;
        match given {
            Some(Given::InFile(node)) => convert(node),
            Some(Given::ExternalValue(external)) => convert(self.read_external(external, &of)?),
            None => default.ok_or_else(|| {
                Diagnostic::error(name.span, format!("the variable `{}` has no value", name.text))
                    .help(format!("pass `-var {}=VALUE` or `-var-file FILE`, or give it a `default`", name.text))
                    .into()
            }),
        }
    }

    /// Takes the text as a string, unless the variable's type is a collection, in which case it is parsed as HCL.
    fn read_external(&self, external: &ExternalValue<'_>, of: &Type) -> Result<Node> {
        if matches!(of, Type::Any | Type::String | Type::Number | Type::Bool) {
            syntax::check_text(self.sources, external.file)?;
            return Ok(Value::string(external.text).at(file_span(self.sources, external.file)));
        }
        self.value(&syntax::parse_expression(self.sources, external.file)?, Scope::EMPTY)
    }

    fn validate(&self, variable: &str, block: &syntax::Block) -> Result<()> {
        let fields = self.fields(block, &["condition", "error_message"], "");
        let condition = fields.require("condition", block)?;
        let message = fields.require("error_message", block)?;
        if self.condition(condition, Scope::EMPTY)? {
            return Ok(());
        }
        let message = self.value(message, Scope::EMPTY)?.text()?.plain();
        Err(Diagnostic::error(condition.span, format!("the value of `{variable}` is refused: {message}")).into())
    }
}
