//! Every field and variant that agents decode, against the list in `stored/schema.txt` of the format that added each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use drover_model::Format;
use quote::ToTokens;
use syn::{Attribute, Field, Fields, Item};

/// The crates whose types go into the log, snapshots, backups and a node's journals, or between agents.
const CRATES: [&str; 7] = ["model", "state", "protocol", "server", "node", "hooks", "supervisor"];
const LIST: &str = "tests/it/stored/schema.txt";

/// Each member's line, as in `model Alloc.copy: u32`, with whether an older agent can do without it.
type Members = BTreeMap<String, bool>;

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string().replace(' ', "")
}

fn options(attributes: &[Attribute]) -> String {
    let is_ours =
        |attribute: &&Attribute| ["serde", "spec", "derive"].iter().any(|name| attribute.path().is_ident(name));
    attributes.iter().filter(is_ours).map(text).collect()
}

/// The options that decide the name under which a member is stored, except for a plain `rename`.
fn renamed(attributes: &[Attribute]) -> String {
    let options = options(attributes);
    let is_rename = |option: &&str| ["rename_all", "json=", "word="].iter().any(|key| option.starts_with(key));
    options.split(['(', ',', ')']).filter(is_rename).map(|rename| format!(" {rename}")).collect()
}

/// A member is listed under its stored name, so that renaming it in the code leaves the list as it is.
fn stored_name(name: String, attributes: &[Attribute]) -> String {
    let options = options(attributes);
    let rename = options.split(['(', ',', ')']).find_map(|option| option.strip_prefix("rename="));
    rename.map_or(name, |stored| stored.trim_matches('"').to_owned())
}

fn add_fields(members: &mut Members, owner: &str, fields: &Fields) {
    for (position, Field { ident, ty, attrs, .. }) in fields.iter().enumerate() {
        let name = stored_name(ident.as_ref().map_or_else(|| position.to_string(), ToString::to_string), attrs);
        let options = options(attrs);
        let is_skipped_at_default = options.contains("default") && options.contains("skip_serializing_if");
        let is_optional = options.contains("since=") || is_skipped_at_default;
        members.insert(format!("{owner}.{name}: {}{}", text(ty), renamed(attrs)), is_optional);
    }
}

fn add_dir(members: &mut Members, name: &str, dir: &Path) {
    let is_decoded =
        |attributes: &[Attribute]| ["Deserialize", "#[spec"].iter().any(|marker| options(attributes).contains(marker));
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            add_dir(members, name, &path);
        }
        if path.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        for item in syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap().items {
            match item {
                // A table that is stored as another type has only indexes besides.
                Item::Struct(item) if is_decoded(&item.attrs) && !options(&item.attrs).contains("into=") => {
                    add_fields(members, &format!("{name} {}{}", item.ident, renamed(&item.attrs)), &item.fields);
                }
                Item::Enum(item) if is_decoded(&item.attrs) => {
                    for variant in &item.variants {
                        let renames = renamed(&item.attrs) + &renamed(&variant.attrs);
                        let variant_name = stored_name(variant.ident.to_string(), &variant.attrs);
                        let owner = format!("{name} {}::{variant_name}{renames}", item.ident);
                        add_fields(members, &owner, &variant.fields);
                        members.insert(owner, true);
                    }
                }
                _ => {}
            }
        }
    }
}

fn owner_of(line: &str) -> &str {
    line.split_once('.').map_or(line, |(owner, _)| owner)
}

#[test]
fn what_is_stored_and_sent_changes_only_in_ways_that_the_last_release_can_live_with() {
    let mut members = Members::new();
    for name in CRATES {
        add_dir(&mut members, name, Path::new(&format!("crates/{name}/src")));
    }
    let list = fs::read_to_string(LIST).unwrap();
    let entries = list.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(' ').unwrap());
    let formats: BTreeMap<&str, u32> = entries.map(|(format, line)| (line, format.parse().unwrap())).collect();
    let newest = Format::NEWEST.number();

    let gone: Vec<_> = formats.keys().filter(|line| !members.contains_key(**line)).collect();
    assert!(gone.is_empty(), "{LIST} has these and the code has not. What a release stored must still open: {gone:#?}");
    let unlisted: String = members
        .keys()
        .filter(|line| !formats.contains_key(&***line))
        .map(|line| format!("{newest} {line}\n"))
        .collect();
    assert!(
        unlisted.is_empty(),
        "Add these to {LIST}, and keep new variants from older agents by their format:\n{unlisted}"
    );

    let released: BTreeSet<_> =
        formats.iter().filter(|&(_, &format)| format < newest).map(|(line, _)| owner_of(line)).collect();
    let is_added_to_released = |line: &str| formats[line] == newest && released.contains(owner_of(line));
    let always_written: Vec<_> =
        members.iter().filter(|&(line, &is_optional)| !is_optional && is_added_to_released(line)).collect();
    assert!(
        always_written.is_empty(),
        "These need `since`, or `default` and `skip_serializing_if`: {always_written:#?}"
    );
}
