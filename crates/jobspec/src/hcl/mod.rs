//! Job files in HCL. They are turned into the API's JSON by walking the model's schema, so both forms mean the same.

mod block;
mod shorthand;
mod value;

use drover_hcl::{Diagnostic, Parsed};
use drover_model::Job;
use drover_model::job::FieldPath;
use drover_model::job::schema::Spec;
use serde_json::Value as Json;

use self::block::Reader;
use crate::draft::Draft;

pub(crate) fn read(Parsed { body, diagnostics }: Parsed, file_name: &str, draft: &mut Draft) -> Option<Json> {
    draft.note(diagnostics);
    let (jobs, others): (Vec<_>, Vec<_>) = body.blocks.into_iter().partition(|block| block.kind.text == "job");
    for name in body.attributes.iter().map(|it| &it.name).chain(others.iter().map(|it| &it.kind)) {
        let mistake = Diagnostic::error(name.span, format!("`{}` cannot stand outside a job", name.text));
        let mistake =
            mistake.help("a file holds one `job \"name\" { ... }`, and may hold `variable` and `locals` blocks");
        draft.note([mistake.suggest(&name.text, ["job", "variable", "variables", "locals"])]);
    }

    let mut jobs = jobs.into_iter();
    let Some(job) = jobs.next() else {
        if !draft.has_errors() {
            let mistake = Diagnostic::general(format!("{file_name} holds no job"));
            draft.note([mistake.help("a job starts with `job \"name\" {`")]);
        }
        return None;
    };
    draft.note(jobs.map(|second| {
        Diagnostic::error(second.kind.span, "a file can hold only one job").also(job.kind.span, "the first is here")
    }));
    Some(Reader::new(draft).block(job, Job::SHAPE, &FieldPath::root(), false))
}
