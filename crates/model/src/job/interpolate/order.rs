//! The variables that a job defines, and the order in which they can be filled in.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::scan::names;
use super::{Error, env_name, variable_of};
use crate::job::Texts;

pub(in crate::job) const META_PREFIX: &str = "NOMAD_META_";

/// One entry of `env` or `meta`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::job) struct Definition<'a> {
    pub(in crate::job) key: &'a str,
    pub(in crate::job) is_meta: bool,
    pub(in crate::job) text: &'a str,
}

/// Each variable that a task's `meta` and `env` define, by its name in the environment.
pub(in crate::job) struct Definitions<'a>(BTreeMap<String, Definition<'a>>);

impl<'a> Definitions<'a> {
    pub(in crate::job) fn new(meta: &'a Texts, env: &'a Texts) -> Self {
        let entries =
            |texts: &'a Texts, is_meta| texts.iter().map(move |(key, text)| Definition { key, is_meta, text });
        // A meta key is also offered in upper case.
        let upper =
            entries(meta, true).map(|entry| (format!("{META_PREFIX}{}", env_name(entry.key).to_uppercase()), entry));
        let exact = entries(meta, true).map(|entry| (format!("{META_PREFIX}{}", env_name(entry.key)), entry));
        Self(upper.chain(exact).chain(entries(env, false).map(|entry| (env_name(entry.key), entry))).collect())
    }

    pub(in crate::job) fn get(&self, variable: &str) -> Option<Definition<'a>> {
        self.0.get(variable).copied()
    }

    /// The variable that `${name}` stands for. A dash is folded only where it cannot be a shell's `${A-default}`.
    pub(in crate::job) fn variable<'n>(&self, name: &'n str) -> Cow<'n, str> {
        let name = variable_of(name);
        let folded = env_name(name);
        let is_defined = name.starts_with("NOMAD_") || self.get(&folded).is_some_and(|entry| entry.key == name);
        if is_defined { folded.into() } else { name.into() }
    }

    /// Each variable after those that it refers to. One that names itself means the value that it overrides.
    pub(in crate::job) fn in_order(&self) -> Result<Vec<(&str, Definition<'a>)>, Error> {
        let mut finished = BTreeMap::new();
        let mut order = Vec::new();
        for start in self.0.keys() {
            // The search keeps a stack of its own, so that a long chain cannot overflow the thread's.
            let mut chain = vec![(start.as_str(), self.needs(start))];
            finished.entry(start.as_str()).or_insert(false);
            while let Some((variable, needs)) = chain.last_mut() {
                let Some(needed) = needs.next() else {
                    if finished.insert(*variable, true) != Some(true) {
                        order.push((*variable, self.0[*variable]));
                    }
                    chain.pop();
                    continue;
                };
                match finished.get(needed) {
                    Some(true) => {}
                    Some(false) => {
                        let cycle = chain.iter().map(|(variable, _)| *variable).skip_while(|link| *link != needed);
                        return Err(Error::Cycle(cycle.chain([needed]).map(str::to_owned).collect()));
                    }
                    None => {
                        finished.insert(needed, false);
                        chain.push((needed, self.needs(needed)));
                    }
                }
            }
        }
        Ok(order)
    }

    /// The defined variables that a variable refers to.
    fn needs<'s>(&'s self, variable: &'s str) -> impl Iterator<Item = &'s str> {
        let defined = names(self.0[variable].text).filter_map(|name| self.0.get_key_value(&*self.variable(name)));
        // Only an `env` entry has a value to override; meta that names itself is a cycle.
        defined.filter(move |(needed, entry)| *needed != variable || entry.is_meta).map(|(needed, _)| needed.as_str())
    }
}
