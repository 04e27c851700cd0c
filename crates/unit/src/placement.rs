//! The `[X-Fleet]` section. Each condition in it is understood or refused, and none is dropped.

use drover_model::NodeId;
use drover_model::job::{Constraint, Glob, Operator, UnitOption};

use crate::metadata::Metadata;
use crate::name::is_name_character;
use crate::text::{Entry, joined};
use crate::{UnitError, UnitName};

/// The most conditions in one unit. The scheduler weighs each against the others.
const CONDITIONS_MAX: usize = 256;
/// Stands in for the instance of a template, so that the rest of each line can be checked. It is a valid `MachineID`.
const ANY_INSTANCE: &str = "00000000";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Key {
    MachineId,
    MachineMetadata,
    MachineOf,
    Conflicts,
    Replaces,
    Global,
}

const KEYS: [(&str, Key); 11] = [
    ("MachineID", Key::MachineId),
    ("MachineMetadata", Key::MachineMetadata),
    ("MachineOf", Key::MachineOf),
    ("Conflicts", Key::Conflicts),
    ("Replaces", Key::Replaces),
    ("Global", Key::Global),
    ("X-ConditionMachineID", Key::MachineId),
    ("X-ConditionMachineBootID", Key::MachineId),
    ("X-ConditionMachineMetadata", Key::MachineMetadata),
    ("X-ConditionMachineOf", Key::MachineOf),
    ("X-Conflicts", Key::Conflicts),
];

fn key(name: &str) -> Option<Key> {
    KEYS.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, key)| key)
}

/// Whether a name can only be one of fleet's. In `[Unit]`, `Conflicts` is systemd's.
pub(crate) fn is_condition(section: &str, name: &str) -> bool {
    key(name).is_some() && (section, name) != ("Unit", "Conflicts")
}

pub(crate) fn is_fleet_section(section: &str) -> bool {
    let letters: String = section.chars().filter(char::is_ascii_alphabetic).collect();
    ["xfleet", "fleet"].contains(&letters.to_ascii_lowercase().as_str())
}

/// Each item comes with its line.
#[derive(Debug, Clone, Default)]
pub(crate) struct Placement {
    pub is_global: bool,
    machine: Option<(u32, String)>,
    metadata: Metadata,
    peers: Vec<(u32, String)>,
    conflicts: Vec<(u32, String)>,
    pub replaces: Vec<(u32, String)>,
}

impl Placement {
    pub(crate) fn read(name: &UnitName, entries: &[Entry]) -> Result<Self, UnitError> {
        let name = if name.is_template() { name.with_instance(ANY_INSTANCE) } else { name.clone() };
        let mut placement = Self::default();
        for Entry { option, line } in entries {
            placement.add(&name, option, *line).map_err(|message| UnitError::at(*line, message))?;
        }
        placement.check_combination().map_err(UnitError::overall)?;
        Ok(placement)
    }

    fn add(&mut self, name: &UnitName, option: &UnitOption, line: u32) -> Result<(), String> {
        let Some(key) = key_of(option)? else { return Ok(()) };
        let value = joined(&option.value);
        let items = || names(&value, name).map(|names| names.into_iter().map(|name| (line, name)));
        let added = match key {
            Key::Global => is_true(&value).map(|is_global| self.is_global = is_global),
            Key::MachineId | Key::MachineOf if value.is_empty() => Err("no machine can meet an empty value".into()),
            Key::MachineId => items().and_then(|mut ids| ids.try_for_each(|(_, id)| self.pin(line, &id))),
            Key::MachineMetadata => self.metadata.add(&value, name, line),
            Key::MachineOf => items().map(|items| self.peers.extend(items)),
            Key::Conflicts => items().map(|items| self.conflicts.extend(items)),
            Key::Replaces => items().map(|items| self.replaces.extend(items)),
        };
        added.map_err(|message| format!("{}: {message}", option.name))?;
        if self.metadata.len() + self.peers.len() + self.conflicts.len() + self.replaces.len() > CONDITIONS_MAX {
            return Err(format!("the unit has more than the limit of {CONDITIONS_MAX} conditions"));
        }
        Ok(())
    }

    fn pin(&mut self, line: u32, id: &str) -> Result<(), String> {
        let id = match id.parse::<NodeId>() {
            Ok(whole) => whole.to_string(),
            Err(_) if id.len() == 8 && id.chars().all(|c| c.is_ascii_hexdigit()) => id.to_ascii_lowercase(),
            Err(_) => return Err(format!("{id:?} is neither a machine's whole id nor its first 8 characters")),
        };
        match &self.machine {
            Some((first, other)) if *other != id => Err(format!("line {first} names another machine already")),
            _ => {
                self.machine = Some((line, id));
                Ok(())
            }
        }
    }

    /// The messages are fleet's own, which its clients' scripts may know.
    fn check_combination(&self) -> Result<(), String> {
        for (kind, globs) in [("conflict", &self.conflicts), ("replace", &self.replaces)] {
            for (_, glob) in globs {
                if let Some((_, peer)) = self.peers.iter().find(|(_, peer)| Glob::new(glob).matches(peer)) {
                    return Err(format!("unresolvable requirements: peer {peer:?} matches {kind} {glob:?}"));
                }
            }
        }
        let (machine, global) = (("MachineID", self.machine.is_some()), ("Global", self.is_global));
        let [peers, conflicts, replaces] =
            [("Peers", &self.peers), ("Conflicts", &self.conflicts), ("Replaces", &self.replaces)]
                .map(|(name, items)| (name, !items.is_empty()));
        let exclusive = [
            (machine, peers),
            (machine, conflicts),
            (machine, global),
            (machine, replaces),
            (global, peers),
            (global, replaces),
            (conflicts, replaces),
        ];
        match exclusive.into_iter().find(|((_, first), (_, second))| *first && *second) {
            Some(((first, _), (second, _))) => Err(format!("{first} cannot be used with {second}")),
            None => Ok(()),
        }
    }

    /// In the order of their lines.
    pub(crate) fn constraints(&self) -> Vec<(u32, Constraint)> {
        let bare = |operator| move |(line, value)| (line, Constraint { attribute: String::new(), operator, value });
        let machine = self.machine.clone().map(|(line, id)| {
            let (operator, value) =
                if id.len() == 8 { (Operator::Regexp, format!("^{id}")) } else { (Operator::Equal, id) };
            (line, Constraint { attribute: "${node.unique.id}".into(), operator, value })
        });
        let mut constraints = Vec::from_iter(machine);
        constraints.extend(self.metadata.expressions().map(bare(Operator::Match)));
        constraints.extend(self.peers.iter().cloned().map(bare(Operator::Beside)));
        constraints.extend(self.conflicts.iter().cloned().map(bare(Operator::AwayFrom)));
        constraints.sort_by_key(|(line, _)| *line);
        constraints
    }
}

/// `None` for an option that is systemd's business.
fn key_of(UnitOption { section, name, .. }: &UnitOption) -> Result<Option<Key>, String> {
    if is_fleet_section(section) {
        let nearest = KEYS.iter().map(|(known, _)| (strsim::osa_distance(name, known), known)).min();
        let advice = match nearest {
            Some((..=3, known)) => format!("did you mean {known}?"),
            _ => "its keys are MachineID, MachineMetadata, MachineOf, Conflicts, Replaces and Global".into(),
        };
        return key(name).map(Some).ok_or_else(|| format!("[{section}] has no key {name:?}; {advice}"));
    }
    if is_condition(section, name) {
        return Err(format!("{name} would have no effect in [{section}]: put it under [X-Fleet]"));
    }
    Ok(None)
}

fn is_true(value: &str) -> Result<bool, String> {
    match value.trim_matches(['"', '\'']).to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "t" | "1" => Ok(true),
        "false" | "no" | "off" | "f" | "0" | "" => Ok(false),
        _ => Err(format!("expected true or false, not {value:?}")),
    }
}

/// Fills in fleet's four specifiers. They hold only the characters of names, so they cannot add to a line's syntax.
pub(crate) fn expand(text: &str, name: &UnitName) -> Result<String, String> {
    let mut parts = text.split('%');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.chars().next().map(|letter| (letter, name.specifier(letter))) {
            Some((_, Some(""))) => return Err(format!("%i stands for nothing, since {name} is no instance")),
            Some((_, Some(value))) => expanded.extend([value, &part[1..]]),
            Some((letter @ ('H' | 'I' | 'P' | 'm'), None)) => {
                return Err(format!("%{letter} is not filled in here: only %n, %N, %p and %i are"));
            }
            _ => expanded.extend(["%", part]),
        }
    }
    Ok(expanded)
}

/// No name holds a space, a comma or a quote, so each of those separates two.
fn names(value: &str, unit: &UnitName) -> Result<Vec<String>, String> {
    let items = value.split(|c: char| c.is_whitespace() || ",\"'".contains(c)).filter(|item| !item.is_empty());
    items.map(|item| glob(&expand(item, unit)?)).collect()
}

/// A backslash takes the next character as it is, unless it begins one of systemd's escapes, such as `\x2d`.
fn glob(item: &str) -> Result<String, String> {
    let (mut glob, mut rest, mut in_class) = (String::new(), item.chars().peekable(), false);
    while let Some(c) = rest.next() {
        match c {
            '\\' => glob.push(rest.next_if(|&next| next != 'x' && is_name_character(next)).unwrap_or(c)),
            '[' | ']' if in_class == (c == ']') && !glob.ends_with('[') => {
                in_class = !in_class;
                glob.push(c);
            }
            _ if is_name_character(c) || "*?".contains(c) || (in_class && "^!".contains(c)) => glob.push(c),
            _ => return Err(format!("{item:?} can match no unit, because of the {c:?}")),
        }
    }
    if in_class { Err(format!("{item:?} has a `[` that is not closed")) } else { Ok(glob) }
}
