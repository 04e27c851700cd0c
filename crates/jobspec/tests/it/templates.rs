//! Mistakes in `template` blocks.

use crate::{refusal, with_lines};

fn refusal_of(blocks: &str) -> String {
    refusal("job.hcl", &with_lines("", &format!("config {{ command = \"x\" }}\n{blocks}")))
}

#[test]
fn a_mistake_in_a_templates_text_is_shown_at_its_line_of_the_job_file() {
    let shown =
        refusal_of("template {\ndestination = \"local/a\"\ndata = <<-T\n  fine\n  {{ kye \"a\" }}\n  fine\n  T\n}");
    assert!(shown.contains("job.hcl:11:3") && shown.contains("did you mean `key`?"), "{shown}");
}

#[test]
fn a_block_that_cannot_work_is_refused_with_its_cause() {
    for (inner, cause) in [
        ("destination = \"../../x\"", "must name a file in the task's folder"),
        ("destination = \"${NOMAD_TASK_DIR}/./first\"", "another template has this `destination`"),
        ("destination = \"x\"\nsource = \"y\"", "not both"),
        ("destination = \"x\"\nchange_mode = \"signal\"", "needs a `change_signal`"),
        ("destination = \"x\"\nchange_mode = \"script\"", "needs a `change_script`"),
        ("destination = \"x\"\nperms = \"4755\"", "must be octal"),
        ("destination = \"x\"\nwait {\nmin = \"2s\"\nmax = \"1s\"\n}", "`min` must not be more than `max`"),
    ] {
        let first = "template {\ndata = \"a\"\ndestination = \"local/first\"\n}";
        let shown = refusal_of(&format!("{first}\ntemplate {{\ndata = \"b\"\n{inner}\n}}"));
        assert!(shown.contains(cause), "{shown}");
    }
}
