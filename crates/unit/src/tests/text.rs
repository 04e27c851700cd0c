//! Names, options, the canonical text and its hash.

use drover_model::job::UnitOption;

use super::read;
use crate::{UnitFile, UnitName, canonical_text, hash};

#[test]
fn the_hash_is_the_one_that_fleet_gives() {
    let unit = read("a.service", "[Service]\nExecStart=/bin/sleep 1000").unwrap();
    assert_eq!(hash(&unit.options), "2d432f4a06608c1a8b2848b66c836793a1d48ce6");
}

#[test]
fn the_canonical_text_merges_sections_and_keeps_continued_lines() {
    let text =
        "preamble\n[Service]\n  A = 1\n# note \\\nB=hidden\n[Empty]\n[Unit]\nC=\n[Service]\nD=x \\\n  y \\\n\nA=2\n";
    let canonical = canonical_text(&read("a.service", text).unwrap().options);
    assert_eq!(canonical, "[Service]\nA=1\nD=x \\\n  y \\\n\nA=2\n\n[Unit]\nC=\n");
    assert_eq!(canonical_text(&read("a.service", &canonical).unwrap().options), canonical);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "[Service]\nExecStart=/bin/echo a \\\n  b\n\n[X-Fleet]\nGlobal=true\n";
    for saved in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace('\n', " \t\n")] {
        assert_eq!(canonical_text(&read("a.service", &saved).unwrap().options), clean, "{saved:?}");
    }
}

#[test]
fn a_typographic_quote_is_refused_only_where_a_plain_one_would_group_words() {
    for line in ["ExecStart=/bin/sh -c “a b”", "Environment=A=‘b c’", "[X-Fleet]\nMachineMetadata=“role=db”"]
    {
        assert!(
            read("a.service", &format!("[Service]\n{line}")).unwrap_err().message.contains("typographic"),
            "{line}"
        );
    }
    read("a.service", "[Unit]\nDescription=“Web”\n[Service]\nExecStart=/bin/echo it’s \"a “b”\"").unwrap();
}

#[test]
fn a_comment_after_a_condition_is_not_taken_for_part_of_its_value() {
    let with = |value| read("a.service", &format!("[X-Fleet]\nMachineMetadata={value}"));
    assert!(with("role=db # the primary").unwrap_err().message.contains("comment"));
    with("\"role=db #1\" colour=#fff").unwrap();
}

#[test]
fn a_mistake_names_its_line() {
    let long = format!("[Unit]\nA={}", "x".repeat(3000));
    for text in
        ["[Unit]\nno sign", "\n[Unit] more", "\n[Unit", "[Unit]\nA=1\rB=2", "\nMachineOf=a.service\n[Unit]\nA=1", &long]
    {
        assert_eq!(read("a.service", text).unwrap_err().line, Some(2), "{text:?}");
    }
    assert_eq!(read("a.service", "[X-Fleet]\n# why \\\nMachineOf=b.service").unwrap_err().line, Some(3));
}

#[test]
fn an_option_cannot_smuggle_in_another() {
    let option = |value: &str| UnitOption { section: "Unit".into(), name: "Description".into(), value: value.into() };
    let submit = |options| UnitFile::from_options("a.service".parse().unwrap(), options, None);
    assert!(submit(vec![option("a\n[Service]\nUser=root")]).is_err());
    assert!(submit(vec![option("a\\"), option("b")]).is_err());
    assert_eq!(submit(vec![option(" a ")]).unwrap().options, [option(" a ")]);
}

#[test]
fn names_are_checked_and_completed() {
    for bad in [".service", "@a.service", "a", "a.thing", "a b.service", "../a.service", "a@b.mount"] {
        assert!(bad.parse::<UnitName>().is_err(), "{bad}");
    }
    let meant = |argument| UnitName::from_argument(argument).unwrap();
    assert_eq!(
        ["units/web@1", "all.target"].map(|argument| meant(argument).to_string()),
        ["web@1.service", "all.target"]
    );
    assert_eq!(meant("web@a@b.c.timer").template(), Some(meant("web@.timer")));
    assert!(meant("web@").is_template() && meant("web@").template().is_none() && !meant("web@a@").is_template());
}
