//! systemd's quoting, escapes, specifiers and variables, in command lines and environments.

use std::iter::Peekable;
use std::str::Chars;

use drover_model::job::Texts;

use super::Host;
use crate::UnitName;

/// One command of an `Exec*=` line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exec {
    pub program: String,
    /// The prefix `@`: the program's `argv[0]`.
    pub argv0: Option<String>,
    /// The prefix `-`: a failure of the command is ignored.
    pub may_fail: bool,
    /// The prefix `+` or `!`: `User=` does not apply.
    pub is_privileged: bool,
    /// The prefix `:`: variables are not filled in.
    is_literal: bool,
    arguments: Vec<String>,
}

struct Word {
    text: String,
    /// Whether the word had neither quotes nor escapes.
    is_bare: bool,
}

impl Exec {
    /// The commands of one line, where a lone `;` separates them.
    pub(super) fn read_all(line: &str, fill: &dyn Fn(&str) -> Option<String>) -> Option<Vec<Self>> {
        let words = split(line)?;
        let commands = words.split(|word| word.is_bare && word.text == ";").filter_map(<[Word]>::split_first);
        commands.map(|(first, arguments)| Self::read(&first.text, arguments, fill)).collect()
    }

    fn read(first: &str, arguments: &[Word], fill: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let (prefixes, program) = first.split_at(first.find(|c| !"-+!:@".contains(c))?);
        let program = fill(program).filter(|program| program.starts_with('/') || !program.contains(['/', '|', '$']))?;
        let mut arguments = arguments.iter().map(|word| fill(&word.text));
        Some(Self {
            program,
            argv0: if prefixes.contains('@') { Some(arguments.next()??) } else { None },
            may_fail: prefixes.contains('-'),
            // `!!` is for kernels without ambient capabilities, and means nothing on others.
            is_privileged: prefixes.contains('+') || prefixes.matches('!').count() == 1,
            is_literal: prefixes.contains(':'),
            arguments: arguments.collect::<Option<_>>()?,
        })
    }

    /// The arguments with variables filled in. `$NAME` as a whole word becomes the words of its value, and `${NAME}`
    /// stays within its word.
    pub fn arguments(&self, environment: &Texts) -> Vec<String> {
        let value = |name: &str| environment.get(name).map_or("", String::as_str);
        let fill = |word: &String| match word.strip_prefix('$').filter(|name| is_variable(name)).map(value) {
            _ if self.is_literal => vec![word.clone()],
            Some(value) => match split(value) {
                Some(words) => words.into_iter().map(|word| word.text).collect(),
                None => value.split_whitespace().map(str::to_owned).collect(),
            },
            None => vec![fill_variables(word, &value)],
        };
        self.arguments.iter().flat_map(fill).collect()
    }
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn fill_variables<'a>(word: &str, value: &dyn Fn(&str) -> &'a str) -> String {
    let mut filled = String::new();
    let mut rest = word;
    while let Some((before, after)) = rest.split_once('$') {
        let braced = after.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let (text, left) = match braced.filter(|(name, _)| is_variable(name)) {
            Some((name, left)) => (value(name), left),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        filled.extend([before, text]);
        rest = left;
    }
    filled + rest
}

/// Splits a line into unquoted words. `None` if a quote is not closed.
fn split(line: &str) -> Option<Vec<Word>> {
    let mut words = Vec::new();
    let mut rest = line.chars().peekable();
    loop {
        while rest.next_if(|c| c.is_whitespace()).is_some() {}
        if rest.peek().is_none() {
            return Some(words);
        }
        words.push(word(&mut rest)?);
    }
}

fn word(rest: &mut Peekable<Chars<'_>>) -> Option<Word> {
    let mut bytes = Vec::new();
    let mut is_bare = true;
    let mut open = None;
    while let Some(c) = rest.next_if(|c| open.is_some() || !c.is_whitespace()) {
        match c {
            '"' | '\'' if open.is_none_or(|quote| quote == c) => open = open.xor(Some(c)),
            '\\' => bytes.extend(escape(rest, bytes.is_empty() && open.is_none())?),
            _ => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
        is_bare &= !"\"'\\".contains(c);
    }
    String::from_utf8(bytes).ok().filter(|_| open.is_none()).map(|text| Word { text, is_bare })
}

/// Reads what follows a backslash. An escape that C does not have is kept as it is written.
fn escape(rest: &mut Peekable<Chars<'_>>, starts_word: bool) -> Option<Vec<u8>> {
    let letter = rest.next()?;
    let mut number = |first: Option<char>, digits, radix| {
        u32::from_str_radix(&first.into_iter().chain(rest.by_ref().take(digits)).collect::<String>(), radix).ok()
    };
    let byte = |number: u32| u8::try_from(number).ok().filter(|&byte| byte != 0).map(|byte| vec![byte]);
    let character = |number: u32| Some(char::from_u32(number)?.to_string().into_bytes());
    match letter {
        'x' => byte(number(None, 2, 16)?),
        '0'..='3' => byte(number(Some(letter), 2, 8)?),
        'u' => character(number(None, 4, 16)?),
        'U' => character(number(None, 8, 16)?),
        ';' if starts_word => Some(b";".into()),
        _ => Some(match "abfnrtvs\\\"'".find(letter) {
            Some(position) => vec![b"\x07\x08\x0c\n\r\t\x0b \\\"'"[position]],
            None => format!("\\{letter}").into_bytes(),
        }),
    }
}

/// Fills in `%` specifiers. `None` if the text has one that only systemd knows.
pub(super) fn fill_specifiers(text: &str, name: &UnitName, host: &Host) -> Option<String> {
    let mut filled = String::new();
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        match (c == '%').then(|| rest.next_if(|&next| next == '%' || next.is_ascii_alphanumeric())).flatten() {
            None | Some('%') => filled.push(c),
            Some('H') => filled += &host.hostname,
            Some('m') => filled += &host.machine_id,
            Some(letter @ ('I' | 'P')) => {
                let escaped = name.specifier(letter.to_ascii_lowercase())?.replace('-', "/");
                filled += &word(&mut escaped.chars().peekable())?.text;
            }
            Some(letter) => filled += name.specifier(letter)?,
        }
    }
    Some(filled)
}

/// The variables of an `Environment=` line.
pub(super) fn assignments(line: &str, fill: &dyn Fn(&str) -> Option<String>) -> Option<Vec<(String, String)>> {
    let assignment = |word: Word| {
        let text = fill(&word.text)?;
        let (name, value) = text.split_once('=').filter(|(name, _)| is_variable(name))?;
        Some((name.to_owned(), value.to_owned()))
    };
    split(line)?.into_iter().map(assignment).collect()
}

/// The variables of an `EnvironmentFile=`. As in systemd, a line that sets none is skipped.
pub fn environment_file(text: &str) -> Texts {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut variables = Texts::new();
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        rest = match line.split_once('=').filter(|(name, _)| is_variable(name.trim())) {
            Some((name, _)) => {
                let mut value = rest[name.len() + 1..].chars();
                variables.insert(name.trim().to_owned(), file_value(&mut value));
                value.as_str()
            }
            None => after,
        };
    }
    variables
}

/// Reads to the end of the line, or further within quotes. Quotes count only before any other text.
fn file_value(rest: &mut Chars<'_>) -> String {
    let mut value = String::new();
    let mut open = None;
    let mut is_bare = false;
    let mut kept = 0;
    while let Some(c) = rest.next() {
        match (c, open) {
            ('\n', None) => break,
            (' ' | '\t', None) if !is_bare => {}
            ('"' | '\'', None) if !is_bare => open = Some(c),
            (_, Some(quote)) if c == quote => open = None,
            ('\\', None | Some('"')) => match rest.next() {
                None | Some('\n') => {}
                Some(next) if open.is_none() || "\"\\`$".contains(next) => value.push(next),
                Some(next) => value.extend([c, next]),
            },
            _ => {
                is_bare |= open.is_none();
                value.push(c);
            }
        }
        if open.is_some() || !c.is_whitespace() {
            kept = value.len();
        }
    }
    value.truncate(kept);
    value
}
