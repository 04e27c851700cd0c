//! Jobs, and what comes of them: evaluations, deployments, allocations and services.

pub(super) mod allocs;
pub(super) mod deployments;
pub(super) mod evals;
mod launches;
pub(crate) mod plan;
pub(super) mod read;
mod scaling;
mod services;
pub(super) mod submit;
mod submitted;
mod tags;
mod template_inputs;
mod versions;

use drover_model::acl::Capability::*;
use drover_state::Table;

use super::{DELETE, GET, JOBS, PUT};
use crate::auth::Rule::*;
use crate::query::Changed;
use crate::route::{self, Route, view, write};

const ALLOCS: Changed = |cx| cx.state.modified(Table::Allocs);
const EVALS: Changed = |cx| cx.state.modified(Table::Evals);
const DEPLOYMENTS: Changed = |cx| cx.state.modified(Table::Deployments);
const SERVICES: Changed = |cx| cx.state.modified(Table::Services);
const SCALING: Changed = |cx| cx.state.modified(Table::ScalingPolicies);

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        view("/v1/jobs", Namespaces(ListJobs), JOBS, read::list),
        write(PUT, "/v1/jobs", NamespaceInBody(SubmitJob), submit::register),
        route::read(PUT, "/v1/jobs/parse", Namespace(ParseJob), submit::parse),
        route::read(PUT, "/v1/validate/job", NamespaceInBody(ReadJob), submit::validate),
        view("/v1/job/{job}", Namespace(ReadJob), read::changed, read::job),
        write(PUT, "/v1/job/{job}", NamespaceInBody(SubmitJob), submit::register),
        write(DELETE, "/v1/job/{job}", Namespace(SubmitJob), submit::stop),
        route::read(PUT, "/v1/job/{job}/plan", NamespaceInBody(SubmitJob), plan::plan),
        write(PUT, "/v1/job/{job}/evaluate", Namespace(SubmitJob), submit::evaluate),
        write(PUT, "/v1/job/{job}/dispatch", Namespace(DispatchJob), launches::dispatch),
        write(PUT, "/v1/job/{job}/dispatch/payload", Namespace(DispatchJob), launches::dispatch_payload),
        write(PUT, "/v1/job/{job}/periodic/force", Either(&Namespace(SubmitJob), &Namespace(DispatchJob)), launches::force),
        view("/v1/job/{job}/launches", Namespace(ReadJob), read::changed, launches::list),
        view("/v1/job/{job}/summary", Namespace(ReadJob), read::changed, read::summary),
        view("/v1/job/{job}/versions", Namespace(ReadJob), read::changed, versions::list),
        view("/v1/job/{job}/submission", Namespace(ReadJob), read::changed, versions::source),
        view("/v1/job/{job}/allocations", Namespace(ReadJob), read::changed, read::allocs),
        view("/v1/job/{job}/evaluations", Namespace(ReadJob), read::changed, read::evals),
        view("/v1/job/{job}/deployment", Namespace(ReadJob), read::changed, deployments::latest_of_job),
        view("/v1/job/{job}/deployments", Namespace(ReadJob), read::changed, deployments::of_job),
        write(PUT, "/v1/job/{job}/revert", Namespace(SubmitJob), versions::revert),
        write(PUT, "/v1/job/{job}/stable", Namespace(SubmitJob), versions::set_stable),
        view("/v1/job/{job}/why", Namespace(ReadJob), read::changed, read::why),

        write(PUT, "/v1/job/{job}/start", Namespace(SubmitJob), submit::start),
        write(PUT, "/v1/job/{job/versions/tag}/tag", Namespace(SubmitJob), tags::apply),
        write(DELETE, "/v1/job/{job/versions/tag}/tag", Namespace(SubmitJob), tags::unset),
        view("/v1/job/{job}/actions", Namespace(ReadJob), read::changed, read::actions),

        view("/v1/job/{job}/scale", NamespaceEither(ReadJobScaling, ReadJob), read::changed, scaling::status),
        write(PUT, "/v1/job/{job}/scale", NamespaceEither(ScaleJob, SubmitJob), scaling::scale),
        view("/v1/scaling/policies", Namespaces(ListScalingPolicies), SCALING, scaling::list),
        view("/v1/scaling/policy/{policy}", ScalingPolicy(ReadScalingPolicy), scaling::changed, scaling::read),

        view("/v1/allocations", Namespaces(ReadJob), ALLOCS, allocs::list),
        view("/v1/allocation/{alloc}", Alloc(ReadJob), allocs::changed, allocs::read),
        write(PUT, "/v1/allocation/{alloc}/stop", Alloc(AllocLifecycle), allocs::stop),

        view("/v1/evaluations", Namespaces(ReadJob), EVALS, evals::list),
        view("/v1/evaluations/count", Namespaces(ReadJob), EVALS, evals::count),
        view("/v1/evaluation/{eval}", Eval(ReadJob), evals::changed, evals::read),
        view("/v1/evaluation/{eval}/allocations", Eval(ReadJob), evals::allocs_changed, evals::allocs),

        view("/v1/deployments", Namespaces(ReadJob), DEPLOYMENTS, deployments::list),
        view("/v1/deployment/{deployment}", Deployment(ReadJob), deployments::changed, deployments::read),
        view("/v1/deployment/allocations/{deployment}", Deployment(ReadJob), deployments::allocs_changed, deployments::allocs),
        write(PUT, "/v1/deployment/promote/{deployment}", Deployment(SubmitJob), deployments::promote),
        write(PUT, "/v1/deployment/fail/{deployment}", Deployment(SubmitJob), deployments::fail),
        write(PUT, "/v1/deployment/pause/{deployment}", Deployment(SubmitJob), deployments::pause),
        write(PUT, "/v1/deployment/allocation-health/{deployment}", Deployment(SubmitJob), deployments::set_health),

        view("/v1/services", Catalog, SERVICES, services::list),
        view("/v1/service/{name}", Catalog, services::changed, services::read),
        write(DELETE, "/v1/service/{name/id}", Namespace(SubmitJob), services::delete),
        view("/v1/job/{job}/services", Namespace(ReadJob), SERVICES, services::of_job),
        view("/v1/allocation/{alloc}/services", Alloc(ReadJob), SERVICES, services::of_alloc),
        view("/v1/allocation/{alloc}/checks", Alloc(ReadJob), allocs::changed, services::reported_checks),
        route::read(GET, "/v1/client/allocation/{alloc}/checks", Alloc(ReadJob), services::checks),
    ]
}
