//! The `[X-Fleet]` section. Each condition in it is understood or refused, and none is dropped.

use drover_model::NodeId;
use drover_model::job::{Constraint, Glob, Operator, UnitOption};

use crate::error::{BadCondition, BadPlacement};
use crate::metadata::Metadata;
use crate::name::{expand_specifiers, is_name_character};
use crate::text::{Entry, joined};
use crate::{UnitError, UnitName};

/// The most conditions in one unit, since the scheduler compares each with the others.
const CONDITIONS_MAX: usize = 256;
/// A placeholder for a template's instance, so that the rest of each line can be checked. It is a valid `MachineID`.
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

/// Whether an option can only be one of fleet's conditions. In `[Unit]`, `Conflicts` is systemd's.
pub(crate) fn is_condition(section: &str, name: &str) -> bool {
    key(name).is_some() && (section, name) != ("Unit", "Conflicts")
}

pub(crate) fn is_fleet_section(section: &str) -> bool {
    let letters: String = section.chars().filter(char::is_ascii_alphabetic).collect();
    ["xfleet", "fleet"].contains(&letters.to_ascii_lowercase().as_str())
}

/// A unit's `[X-Fleet]` conditions, each with its line number.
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
            placement.add(&name, option, *line).map_err(|error| UnitError::at(*line, error))?;
        }
        placement.check_combination().map_err(UnitError::overall)?;
        Ok(placement)
    }

    fn add(&mut self, name: &UnitName, option: &UnitOption, line: u32) -> Result<(), BadPlacement> {
        let Some(key) = key_of(option)? else { return Ok(()) };
        self.add_condition(key, &joined(&option.value), name, line)
            .map_err(|error| BadPlacement::Condition { key: option.name.clone(), error })?;
        if self.metadata.len() + self.peers.len() + self.conflicts.len() + self.replaces.len() > CONDITIONS_MAX {
            return Err(BadPlacement::TooMany { limit: CONDITIONS_MAX });
        }
        Ok(())
    }

    fn add_condition(&mut self, key: Key, value: &str, name: &UnitName, line: u32) -> Result<(), BadCondition> {
        let items = || names(value, name).map(|names| names.into_iter().map(|name| (line, name)));
        match key {
            Key::Global => self.is_global = boolean(value)?,
            Key::MachineId | Key::MachineOf if value.is_empty() => return Err(BadCondition::Empty),
            Key::MachineId => items()?.try_for_each(|(_, id)| self.pin(line, &id))?,
            Key::MachineMetadata => self.metadata.add(value, name, line)?,
            Key::MachineOf => self.peers.extend(items()?),
            Key::Conflicts => self.conflicts.extend(items()?),
            Key::Replaces => self.replaces.extend(items()?),
        }
        Ok(())
    }

    fn pin(&mut self, line: u32, id: &str) -> Result<(), BadCondition> {
        let id = match id.parse::<NodeId>() {
            Ok(whole) => whole.to_string(),
            Err(_) if id.len() == 8 && id.chars().all(|c| c.is_ascii_hexdigit()) => id.to_ascii_lowercase(),
            Err(_) => return Err(BadCondition::NotAMachineId(id.to_owned())),
        };
        match &self.machine {
            Some((first, other)) if *other != id => Err(BadCondition::SecondMachine { first_line: *first }),
            _ => {
                self.machine = Some((line, id));
                Ok(())
            }
        }
    }

    /// Refuses conditions that contradict each other.
    fn check_combination(&self) -> Result<(), BadPlacement> {
        for (kind, globs) in [("conflict", &self.conflicts), ("replace", &self.replaces)] {
            for (_, glob) in globs {
                if let Some((_, peer)) = self.peers.iter().find(|(_, peer)| Glob::new(glob).matches(peer)) {
                    return Err(BadPlacement::PeerExcluded { peer: peer.clone(), kind, glob: glob.clone() });
                }
            }
        }
        let machine = ("MachineID", self.machine.is_some());
        let global = ("Global", self.is_global);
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
            Some(((first, _), (second, _))) => Err(BadPlacement::Exclusive(first, second)),
            None => Ok(()),
        }
    }

    /// The conditions as constraints, in the order of their lines.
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

/// The condition that an option is; `None` for an option that is systemd's.
fn key_of(UnitOption { section, name, .. }: &UnitOption) -> Result<Option<Key>, BadPlacement> {
    if is_fleet_section(section) {
        let nearest = KEYS.iter().map(|(known, _)| (strsim::osa_distance(name, known), known)).min();
        let advice = match nearest {
            Some((..=3, known)) => format!("did you mean {known}?"),
            _ => "its keys are MachineID, MachineMetadata, MachineOf, Conflicts, Replaces and Global".into(),
        };
        return key(name).map(Some).ok_or_else(|| BadPlacement::UnknownKey {
            section: section.clone(),
            name: name.clone(),
            advice,
        });
    }
    if is_condition(section, name) {
        return Err(BadPlacement::WrongSection { section: section.clone(), name: name.clone() });
    }
    Ok(None)
}

fn boolean(value: &str) -> Result<bool, BadCondition> {
    match value.trim_matches(['"', '\'']).to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "t" | "1" => Ok(true),
        "false" | "no" | "off" | "f" | "0" | "" => Ok(false),
        _ => Err(BadCondition::NotABoolean(value.to_owned())),
    }
}

/// Splits a list of unit names or globs. No name holds a space, a comma or a quote, so each of those is a separator.
fn names(value: &str, unit: &UnitName) -> Result<Vec<String>, BadCondition> {
    let items = value.split(|c: char| c.is_whitespace() || ",\"'".contains(c)).filter(|item| !item.is_empty());
    items.map(|item| glob(&expand_specifiers(item, unit)?)).collect()
}

/// Checks and unescapes a glob. A backslash escapes the next character, unless it begins one of systemd's own
/// escapes, such as `\x2d`, which is part of the name.
fn glob(item: &str) -> Result<String, BadCondition> {
    let mut glob = String::new();
    let mut rest = item.chars().peekable();
    let mut in_class = false;
    while let Some(c) = rest.next() {
        match c {
            '\\' => glob.push(rest.next_if(|&next| next != 'x' && is_name_character(next)).unwrap_or(c)),
            '[' | ']' if in_class == (c == ']') && !glob.ends_with('[') => {
                in_class = !in_class;
                glob.push(c);
            }
            '*' | '?' => glob.push(c),
            '^' | '!' if in_class => glob.push(c),
            _ if is_name_character(c) => glob.push(c),
            _ => return Err(BadCondition::BadCharacter { glob: item.to_owned(), character: c }),
        }
    }
    if in_class { Err(BadCondition::UnclosedClass(item.to_owned())) } else { Ok(glob) }
}
