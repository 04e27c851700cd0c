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
use crate::report::Report;

pub(crate) fn read(Parsed { body, diagnostics }: Parsed, file_name: &str, report: &mut Report) -> Option<Json> {
    report.extend(diagnostics);
    let (jobs, others): (Vec<_>, Vec<_>) = body.blocks.into_iter().partition(|block| block.kind.text == "job");
    let attribute_names = body.attributes.iter().map(|attribute| &attribute.name);
    for name in attribute_names.chain(others.iter().map(|block| &block.kind)) {
        let error = Diagnostic::error(name.span, format!("`{}` cannot stand outside a job", name.text));
        let error = error.help("a file holds one `job \"name\" { ... }`, and may hold `variable` and `locals` blocks");
        report.extend([error.suggest(&name.text, ["job", "variable", "variables", "locals"])]);
    }

    let mut jobs = jobs.into_iter();
    let Some(job) = jobs.next() else {
        if !report.has_errors() {
            let error = Diagnostic::general(format!("{file_name} holds no job"));
            report.extend([error.help("a job starts with `job \"name\" {`")]);
        }
        return None;
    };
    report.extend(jobs.map(|second| {
        Diagnostic::error(second.kind.span, "a file can hold only one job").also(job.kind.span, "the first is here")
    }));
    Some(Reader::new(report).block(job, Job::SHAPE, &FieldPath::root(), false))
}
