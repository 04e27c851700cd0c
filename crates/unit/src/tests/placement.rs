//! `[X-Fleet]`: each spelling gives the rules that it means, or a refusal.

use drover_model::job::{FieldPath, Job, JobKind, Rule, UnitState};

use super::read;
use crate::UnitError;

fn job(section: &str) -> Result<Job, UnitError> {
    let unit = read("web@es-1.service", &format!("[Service]\nExecStart=/bin/true\n[X-Fleet]\n{section}"))?;
    Ok(unit.job(UnitState::Launched, "web@.service").0)
}

fn rules(section: &str) -> Vec<String> {
    let in_words = |rule| match rule {
        Rule::Select(selector) => selector.to_string().replace("${meta.", "").replace('}', ""),
        Rule::Beside(peer) => format!("beside {peer}"),
        Rule::AwayFrom(peer) => format!("away from {peer}"),
        other => panic!("{other:?}"),
    };
    job(section).unwrap().constraints.iter().map(|constraint| in_words(constraint.rule().unwrap())).collect()
}

#[test]
fn pairs_mean_the_same_however_they_are_quoted() {
    for line in [
        r#""a=1" "b=%i""#,
        "a=1 b=%i",
        r#""a=1" b=%i"#,
        r#"a=1 "b=%i""#,
        "a=1,b=%i",
        "\"a=1\"\t\"b=%i\"",
        "'a=1' b=\"%i\"",
        "\"a=1\" \\\n  \"b=%i\"",
        "a = 1\nX-ConditionMachineMetadata=b==%i",
    ] {
        assert_eq!(rules(&format!("MachineMetadata={line}")), ["a = 1", "b = es-1"], "{line}");
    }
}

#[test]
fn a_value_is_plain_text() {
    assert_eq!(rules("MachineMetadata=site=New York, NY"), [r#"site = "New York, NY""#]);
    assert_eq!(rules(r#"MachineMetadata="state=OR" node.role=50%"#), ["state = OR", r#"node.role = "50%""#]);
}

#[test]
fn values_of_one_key_are_ored_and_all_else_is_anded() {
    let section = "MachineMetadata=rank=pet ram>=4\nMachineMetadata=rank=cattle ram<8\n\
        MachineMetadata=NOT(\"role=db\" OR host!=%i)";
    assert_eq!(
        rules(section),
        ["rank = pet OR rank = cattle", "ram >= 4", "ram < 8", "NOT (role = db OR host != es-1)"]
    );
}

#[test]
fn a_list_on_one_line_is_a_list() {
    let expected = ["beside a.service", "beside b@es-1.service", "away from web@[0-9]*", "away from c\\x2d.service"];
    assert_eq!(rules("MachineOf=a.service b@%i.service\nX-Conflicts=\"%p@[0-9]*\", c\\x2d\\.service"), expected);
}

#[test]
fn a_machine_is_named_by_its_whole_id_or_its_first_eight_characters() {
    assert_eq!(rules("MachineID=0A1b2c3d"), [r#"${node.unique.id regexp "^0a1b2c3d""#]);
    assert_eq!(
        rules(&format!("MachineID={}", "a".repeat(32))),
        ["${node.unique.id = aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"]
    );
    assert!(read("pin@.service", "[X-Fleet]\nMachineID=%i").is_ok());
}

#[test]
fn what_is_not_understood_is_refused_with_its_line() {
    let metadata = ["a=", "=1", "a", "a=b=c", "\"a=1 b=2\"", "a=1 or b=2", "a=1 OR", "\"a=1", "a=>1", "a=%H"];
    let others = ["MachineID=abc", "MachineOf=", "Conflicts=a[", "Conflicts=a=b", "Global=ture", "MachineMetdata=a=1"];
    for line in metadata.map(|value| format!("MachineMetadata={value}")).into_iter().chain(others.map(String::from)) {
        assert_eq!(job(&line).map_err(|error| error.line), Err(Some(4)), "{line}");
    }
    assert!(read("a.service", "[Service]\nMachineOf=b.service").is_err());
    assert!(read("a.service", "[X-Fleet]\nMachineMetadata=host=%i").is_err());
}

#[test]
fn keys_that_contradict_each_other_are_refused_in_fleets_words() {
    let refusal = |section| job(section).unwrap_err().to_string();
    assert_eq!(refusal("Global=yes\nMachineOf=a.service"), "Global cannot be used with Peers");
    assert_eq!(
        refusal("MachineID=0a1b2c3d\nMachineOf=a.service\nConflicts=a*"),
        r#"unresolvable requirements: peer "a.service" matches conflict "a*""#
    );
}

#[test]
fn a_near_miss_of_the_section_counts_and_rules_keep_their_lines() {
    let unit = read("a.service", "[Service]\nType=notify\n\n[X-fleet]\nglobal=On\nMachineMetadata=a=1").unwrap();
    let (job, source) = unit.job(UnitState::Inactive, "a.service");
    assert_eq!((job.kind, job.groups[0].count), (JobKind::System, 0));
    let line = |path| source.lines.locate(&path).unwrap().line;
    assert_eq!((line(FieldPath::root().item("Constraints", 0)), line(FieldPath::task(0, 0).field("Driver"))), (6, 2));
}

#[test]
fn a_comparison_with_several_words_needs_quotes() {
    for value in ["rank!=pet,cattle", "rank!=pet cattle", "rank != pet # no pets", "disks>=4 or so"] {
        assert_eq!(job(&format!("MachineMetadata={value}")).map_err(|error| error.line), Err(Some(4)), "{value}");
    }
    for value in [r#"site != "New York""#, r#""site!=New York""#] {
        assert_eq!(rules(&format!("MachineMetadata={value}")), [r#"site != "New York""#]);
    }
    assert_eq!(rules("MachineMetadata=disks >= 4"), ["disks >= 4"]);
}

#[test]
fn conflicts_cannot_be_lost_to_a_comment_or_a_missing_section() {
    assert_eq!(job("# apart \\\nConflicts=web*").unwrap_err().line, Some(5));
    assert_eq!(read("a.service", "Conflicts=web*\n[Unit]\nA=1").unwrap_err().line, Some(1));
    assert!(read("a.service", "[Unit]\n# off \\\nConflicts=b.service\nA=1").is_ok());
}
