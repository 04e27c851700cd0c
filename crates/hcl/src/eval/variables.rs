//! `variable` and `variables` blocks, and the values given for them from outside.

use std::collections::BTreeMap;

use super::body::only_label;
use super::budget::{Failure, Result};
use super::types::Type;
use super::{Evaluator, Inputs, Scope, whole};
use crate::syntax::{self, Expr, Item};
use crate::{Attribute, Diagnostic, FileId, Name, Node, Severity, Sources, Value};

/// A value typed on a command line or in the environment. It is a source of its own, so that it has a span.
pub(super) struct Typed<'a> {
    name: &'a str,
    file: FileId,
    text: &'a str,
    from_environment: bool,
}

pub(super) fn add_typed_values<'a>(sources: &mut Sources, inputs: &'a Inputs<'_>) -> Vec<Typed<'a>> {
    let all = inputs.env.iter().map(|pair| (pair, true)).chain(inputs.vars.iter().map(|pair| (pair, false)));
    all.map(|((name, text), from_environment)| {
        let origin = if from_environment { format!("the environment's {name}") } else { format!("-var {name}") };
        Typed { name, file: sources.add(origin, text), text, from_environment }
    })
    .collect()
}

struct Declaration<'a> {
    name: Name,
    /// `None` if the declaration has a mistake.
    of: Option<Type>,
    default: Option<Node>,
    given: Option<Given<'a>>,
    validations: Vec<&'a syntax::Block>,
}

enum Given<'a> {
    Typed(&'a Typed<'a>),
    InFile(Node),
}

type Declarations<'a> = BTreeMap<String, Declaration<'a>>;

impl Evaluator<'_> {
    pub(super) fn define_variables(&mut self, items: &[Item], typed: &[Typed<'_>], inputs: &Inputs<'_>) {
        let mut declarations = self.declare(items);
        let all_read = self.assign(&mut declarations, typed, inputs);
        let mut validations = Vec::new();
        let mut variables = BTreeMap::new();
        for (name, mut declaration) in declarations {
            validations.push((name.clone(), std::mem::take(&mut declaration.validations)));
            let span = declaration.name.span;
            let value = if all_read { self.settle(declaration) } else { Err(Failure::Reported) };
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
                    let declare = |(name, default)| self.typed_by(name, None, Some(default), Vec::new());
                    all.extend(self.definitions(block).into_iter().map(declare));
                }
                _ => {}
            }
        }
        let mut declarations = Declarations::new();
        for declaration in all {
            let Name { text, span } = declaration.name.clone();
            if let Some(first) = declarations.insert(text.clone(), declaration) {
                let mistake = Diagnostic::error(span, format!("the variable `{text}` is declared twice"));
                self.report(mistake.also(first.name.span, "first declared here"));
            }
        }
        declarations
    }

    fn declaration<'b>(&self, block: &'b syntax::Block) -> Result<Declaration<'b>> {
        let name = only_label(block)?.clone();
        let fields = self.fields(block, &["type", "default", "description"], "validation");
        Ok(self.typed_by(name, fields.get("type"), fields.get("default"), fields.blocks))
    }

    fn typed_by<'b>(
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

    /// Gives each declaration its last value. False if a file of values could not be read.
    fn assign<'b>(&self, declarations: &mut Declarations<'b>, typed: &'b [Typed<'b>], inputs: &Inputs<'_>) -> bool {
        let from = |environment| typed.iter().filter(move |typed| typed.from_environment == environment);
        for typed in from(true) {
            if let Some(declaration) = declarations.get_mut(typed.name) {
                declaration.given = Some(Given::Typed(typed));
            }
        }
        let mut give = |name: &str, span, given| match declarations.get_mut(name) {
            Some(declaration) => declaration.given = Some(given),
            None => {
                let mut mistake =
                    Diagnostic::general(format!("a value is given for `{name}`, but no such variable is declared"));
                mistake.span = span;
                mistake.severity = if inputs.lenient { Severity::Warning } else { Severity::Error };
                self.ok::<()>(Err(self.suggest(mistake, name, declarations.keys().map(String::as_str))));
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
        from(false).for_each(|typed| give(typed.name, None, Given::Typed(typed)));
        all_read
    }

    fn settle(&self, Declaration { name, of, default, given, .. }: Declaration<'_>) -> Result<Node> {
        let of = of.ok_or(Failure::Reported)?;
        let convert = |node| match of.convert(node, &self.budget) {
            Err(Failure::Mistake(mistake)) => Err(mistake.also(name.span, "for this variable").into()),
            other => other,
        };
        let default = default.map(convert).transpose()?;
        match given {
            Some(Given::InFile(node)) => convert(node),
            Some(Given::Typed(typed)) => convert(self.read_typed(typed, &of)?),
            None => default.ok_or_else(|| {
                Diagnostic::error(name.span, format!("the variable `{}` has no value", name.text))
                    .help(format!("pass `-var {}=VALUE` or `-var-file FILE`, or give it a `default`", name.text))
                    .into()
            }),
        }
    }

    /// Typed text is a string as it stands, unless the variable wants a collection.
    fn read_typed(&self, typed: &Typed<'_>, of: &Type) -> Result<Node> {
        if matches!(of, Type::Any | Type::String | Type::Number | Type::Bool) {
            syntax::admit(self.sources, typed.file)?;
            return Ok(Value::string(typed.text).at(whole(self.sources, typed.file)));
        }
        self.value(&syntax::parse_expression(self.sources, typed.file)?, Scope::EMPTY)
    }

    fn validate(&self, variable: &str, block: &syntax::Block) -> Result<()> {
        let fields = self.fields(block, &["condition", "error_message"], "");
        let (condition, message) = (fields.require("condition", block)?, fields.require("error_message", block)?);
        if self.condition(condition, Scope::EMPTY)? {
            return Ok(());
        }
        let message = self.value(message, Scope::EMPTY)?.text()?.plain();
        Err(Diagnostic::error(condition.span, format!("the value of `{variable}` is refused: {message}")).into())
    }
}
