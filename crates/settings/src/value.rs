//! How each type of setting is read.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use drover_hcl::{Diagnostic, Node, Value};
use drover_model::job::Nanos;
use drover_model::{Mhz, Mib};

pub(crate) type Result<T> = std::result::Result<T, Diagnostic>;

/// A type that a setting's value converts to.
pub(crate) trait FromNode: Sized {
    fn from_node(node: &Node) -> Result<Self>;
}

/// Text that stays out of logs.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

macro_rules! from_node {
    ($($type:ty => $read:expr,)*) => {$(
        impl FromNode for $type {
            fn from_node(node: &Node) -> Result<Self> {
                let read: fn(&Node) -> Result<Self> = $read;
                read(node)
            }
        }
    )*};
}

from_node! {
    bool => Node::boolean,
    u16 => Node::integer,
    usize => Node::integer,
    Mhz => |node| node.integer().map(Mhz),
    Mib => |node| node.integer().map(Mib),
    String => |node| Ok(node.text()?.plain().trim().to_owned()),
    Secret => |node| String::from_node(node).map(Secret),
    PathBuf => |node| std::path::absolute(String::from_node(node)?).map_err(|error| error_at(node, error)),
    Duration => |node| String::from_node(node)?.parse::<Nanos>().map(|nanos| nanos.0).map_err(|error| error_at(node, error)),
    Vec<String> => words,
    Vec<RangeInclusive<u16>> => ranges,
    Vec<RangeInclusive<u32>> => ranges,
    BTreeSet<u16> => |node| Ok(ranges::<u16>(node)?.into_iter().flatten().collect()),
}

impl<T: FromNode> FromNode for Option<T> {
    fn from_node(node: &Node) -> Result<Self> {
        T::from_node(node).map(Some)
    }
}

/// An error at `node`.
pub(crate) fn error_at(node: &Node, message: impl ToString) -> Diagnostic {
    Diagnostic::error(node.span, message.to_string())
}

/// A list of strings, or one string with commas in it.
fn words(node: &Node) -> Result<Vec<String>> {
    let words: Vec<String> = match &node.value {
        Value::List(items) => items.iter().map(String::from_node).collect::<Result<_>>()?,
        _ => String::from_node(node)?.split(',').map(|word| word.trim().to_owned()).collect(),
    };
    Ok(words.into_iter().filter(|word| !word.is_empty()).collect())
}

/// Reads ranges such as `"22,8500-8600"`.
fn ranges<T: FromStr + Ord>(node: &Node) -> Result<Vec<RangeInclusive<T>>> {
    let range = |word: &str| {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let bad =
        |word| error_at(node, format!("`{word}` is not a number or a range that fits here")).help("write \"22,80-89\"");
    words(node)?.into_iter().map(|word| range(&word).ok_or_else(|| bad(word))).collect()
}

pub(crate) fn percentage(node: &Node) -> Result<f64> {
    let percent = node.number()?.as_f64();
    if (0.0..=100.0).contains(&percent) {
        Ok(percent)
    } else {
        Err(error_at(node, "expected a percentage from 0 to 100"))
    }
}

/// The choice that `node` names, in any letter case.
pub(crate) fn one_of<T: Copy>(node: &Node, choices: &[(&str, T)]) -> Result<T> {
    let word = String::from_node(node)?;
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        error_at(node, format!("expected one of {}", names.join(", "))).suggest(&word, names)
    })
}
