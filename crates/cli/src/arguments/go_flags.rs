//! Go's way of writing flags (`-detach`, `-detach=false`), put into the form that clap reads.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};

/// A command line, and what was noticed while it was translated.
pub(crate) struct ParsedLine {
    /// In the form that clap reads.
    pub arguments: Vec<OsString>,
    /// The name of the innermost command.
    pub command: String,
    /// The commands' names, and the arguments that are not flags.
    pub words: Vec<OsString>,
    pub unknown_flags: Vec<String>,
    /// The names of all the flags that were given.
    pub flags: Vec<String>,
    /// The flags that the grammar takes for every command, and that this one does not define for itself.
    pub general_flags: Vec<String>,
}

pub(crate) fn translate(root: &Command, arguments: Vec<OsString>) -> ParsedLine {
    let mut command = root;
    let mut words = Vec::new();
    let mut unknown_flags = Vec::new();
    let mut flags = Vec::new();
    let mut rest = arguments.into_iter();
    let mut arguments: Vec<OsString> = rest.next().into_iter().collect();
    while let Some(argument) = rest.next() {
        let text = argument.to_str().unwrap_or_default();
        if text == "--" {
            arguments.push(argument);
            break;
        } else if let Some(flag) = text.strip_prefix("--").or(text.strip_prefix('-')).filter(|flag| !flag.is_empty()) {
            let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            let known = command.get_arguments().chain(root.get_arguments()).find(|known| is_named(known, name));
            if known.is_none() {
                unknown_flags.push(name.to_owned());
            }
            flags.push(name.to_owned());
            push_flag(&mut arguments, name, value, known, &mut rest);
        } else if let Some(inner) = command.find_subcommand(&argument) {
            command = inner;
            words.push(argument.clone());
            arguments.push(argument);
        } else if command.get_positionals().any(Arg::is_trailing_var_arg_set) {
            // What follows is another program's command line.
            arguments.extend(["--".into(), argument]);
            break;
        } else {
            words.push(argument.clone());
            arguments.push(argument);
        }
    }
    arguments.extend(rest);
    let defines = |command: &Command, name: &str| command.get_arguments().any(|flag| is_named(flag, name));
    let general_flags = flags.iter().filter(|flag| defines(root, flag) && !defines(command, flag)).cloned().collect();
    ParsedLine { arguments, command: command.get_name().to_owned(), words, unknown_flags, flags, general_flags }
}

fn is_named(flag: &Arg, name: &str) -> bool {
    flag.get_long() == Some(name) || flag.get_short().is_some_and(|letter| name.chars().eq([letter]))
}

fn push_flag(
    arguments: &mut Vec<OsString>,
    name: &str,
    value: Option<&str>,
    known: Option<&Arg>,
    rest: &mut impl Iterator<Item = OsString>,
) {
    let mut flag = OsString::from(format!("{}{name}", if name.chars().count() == 1 { "-" } else { "--" }));
    let is_switch = known.is_some_and(|known| matches!(known.get_action(), ArgAction::SetTrue));
    let wants_value = known.is_some_and(|known| known.get_action().takes_values() && !known.is_require_equals_set());
    let value = match value {
        Some("true" | "1") if is_switch => None,
        Some("false" | "0") if is_switch => return arguments.retain(|earlier| *earlier != flag),
        None if wants_value => rest.next(),
        value => value.map(OsString::from),
    };
    if let Some(value) = value {
        flag.push("=");
        flag.push(value);
    }
    arguments.push(flag);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> String {
        let line =
            translate(&crate::grammar::whole::<crate::ClientOnly>(), line.split(' ').map(OsString::from).collect());
        line.arguments.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn the_grammar_is_consistent() {
        crate::grammar::whole::<crate::ClientOnly>().debug_assert();
    }

    #[test]
    fn flags_take_one_dash_or_two_and_values_in_either_form() {
        assert_eq!(
            translated("drover job run -detach --var a=-b -check-index=3 -address -x -"),
            "drover job run --detach --var=a=-b --check-index=3 --address=-x -"
        );
    }

    #[test]
    fn a_switch_may_be_given_a_value_and_the_last_one_counts() {
        assert_eq!(translated("drover stop -purge -yes=true -purge=false a"), "drover stop --yes a");
        assert_eq!(translated("drover plan -diff=false a"), "drover plan --diff=false a");
    }

    #[test]
    fn a_command_to_run_in_a_task_keeps_its_own_flags() {
        assert_eq!(
            translated("drover alloc exec -i -task t 1a ls -la -task"),
            "drover alloc exec -i --task=t -- 1a ls -la -task"
        );
    }
}
