//! The names of units, templates and instances.

use std::fmt;
use std::str::FromStr;

use crate::error::BadCondition;

const NAME_BYTES_MAX: usize = 256;
/// The unit types whose names may have an `@`.
const TEMPLATE_TYPES: [&str; 5] = ["service", "socket", "timer", "path", "target"];
const OTHER_TYPES: [&str; 8] = ["mount", "automount", "device", "swap", "slice", "scope", "snapshot", "busname"];

/// A valid unit name, which is also safe to use as a file name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnitName(String);

/// Why a text is not a unit name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("a unit's name may have {NAME_BYTES_MAX} bytes at most")]
    TooLong,
    #[error("the unit name {0:?} does not end in a type, such as .service or .timer")]
    NoType(String),
    #[error("the unit name {0:?} has nothing before its type or its @")]
    NoPrefix(String),
    #[error("the unit name {0:?} may hold only ASCII letters, digits and :-_.\\@")]
    Character(String),
    #[error("the unit name {0:?} has an @, and units of its type have no templates")]
    NoTemplates(String),
}

impl FromStr for UnitName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        let (stem, kind) = name.rsplit_once('.').unwrap_or((name, ""));
        if name.len() > NAME_BYTES_MAX {
            Err(BadName::TooLong)
        } else if !is_type(kind) {
            Err(BadName::NoType(name.into()))
        } else if stem.is_empty() || stem.starts_with('@') {
            Err(BadName::NoPrefix(name.into()))
        } else if !stem.chars().all(is_name_character) {
            Err(BadName::Character(name.into()))
        } else if stem.contains('@') && !TEMPLATE_TYPES.contains(&kind) {
            Err(BadName::NoTemplates(name.into()))
        } else {
            Ok(Self(name.into()))
        }
    }
}

fn is_type(word: &str) -> bool {
    TEMPLATE_TYPES.contains(&word) || OTHER_TYPES.contains(&word)
}

pub(crate) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || ":-_.\\@".contains(c)
}

impl UnitName {
    /// The unit that a command's argument means: the last part of its path, plus `.service` if that has no type.
    pub fn from_argument(argument: &str) -> Result<Self, BadName> {
        let name = argument.rsplit('/').next().unwrap_or(argument);
        if Self::has_type(name) { name.parse() } else { format!("{name}.service").parse() }
    }

    /// Whether a name or path ends in a unit type.
    pub fn has_type(name: &str) -> bool {
        name.rsplit_once('.').is_some_and(|(_, kind)| is_type(kind))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The unit's type, as in `service`.
    pub fn kind(&self) -> &str {
        self.0.rsplit_once('.').map_or("", |(_, kind)| kind)
    }

    fn stem(&self) -> &str {
        self.0.rsplit_once('.').map_or("", |(stem, _)| stem)
    }

    fn prefix_and_instance(&self) -> (&str, &str) {
        self.stem().split_once('@').unwrap_or((self.stem(), ""))
    }

    /// Whether the name has an `@` with no instance after it, as in `web@.service`.
    pub fn is_template(&self) -> bool {
        self.stem().split_once('@').is_some_and(|(_, instance)| instance.is_empty())
    }

    /// The template of an instance.
    pub fn template(&self) -> Option<Self> {
        Some(self.with_instance("")).filter(|_| !self.prefix_and_instance().1.is_empty())
    }

    pub(crate) fn with_instance(&self, instance: &str) -> Self {
        Self(format!("{}@{instance}.{}", self.prefix_and_instance().0, self.kind()))
    }

    /// What `%n`, `%N`, `%p` and `%i` stand for.
    pub(crate) fn specifier(&self, letter: char) -> Option<&str> {
        match letter {
            'n' => Some(&self.0),
            'N' => Some(self.stem()),
            'p' => Some(self.prefix_and_instance().0),
            'i' => Some(self.prefix_and_instance().1),
            _ => None,
        }
    }
}

/// Fills in fleet's four specifiers. Their values hold only name characters, so they cannot change a line's syntax.
pub(crate) fn expand_specifiers(text: &str, name: &UnitName) -> Result<String, BadCondition> {
    let mut parts = text.split('%');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.chars().next().map(|letter| (letter, name.specifier(letter))) {
            Some((_, Some(""))) => return Err(BadCondition::NoInstance(name.to_string())),
            Some((_, Some(value))) => expanded.extend([value, &part[1..]]),
            Some((letter @ ('H' | 'I' | 'P' | 'm'), None)) => return Err(BadCondition::UnknownSpecifier(letter)),
            _ => expanded.extend(["%", part]),
        }
    }
    Ok(expanded)
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
