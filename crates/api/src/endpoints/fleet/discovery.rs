//! The description of fleet's API, in the form of Google's discovery documents.

use drover_wire::fleet::{Discovery, DiscoveryMethod, DiscoveryParameter, DiscoveryResource};

use crate::context::Context;
use crate::error::Result;
use crate::http::answer::Json;

pub(super) async fn document(cx: Context) -> Result<Json<Discovery>> {
    let machines = [
        method("Machine", "List", "GET", "machines", &["nextPageToken"]),
        method("Machine", "Patch", "PATCH", "machines", &[]),
    ];
    let units = [
        method("Unit", "List", "GET", "units", &["nextPageToken"]),
        method("Unit", "Get", "GET", "units/{unitName}", &[]),
        method("Unit", "Set", "PUT", "units/{unitName}", &[]),
        method("Unit", "Delete", "DELETE", "units/{unitName}", &[]),
    ];
    let states = [
        method("UnitState", "List", "GET", "state", &["nextPageToken", "unitName", "machineID"]),
        method("UnitState", "Get", "GET", "state/{unitName}", &[]),
    ];
    let resources = [("Machines", machines.into()), ("Units", units.into()), ("UnitState", states.into())];
    cx.json(Discovery {
        kind: "discovery#restDescription".into(),
        discovery_version: "v1".into(),
        protocol: "rest".into(),
        id: "fleet:v1".into(),
        name: "fleet".into(),
        version: "v1".into(),
        title: "fleet's API, served by drover".into(),
        base_path: "/fleet/v1/".into(),
        service_path: "fleet/v1/".into(),
        resources: resources.map(|(name, methods)| (name.to_owned(), DiscoveryResource { methods })).into(),
    })
}

fn method(resource: &str, name: &str, verb: &str, path: &str, query: &[&str]) -> (String, DiscoveryMethod) {
    let parameter = |name: &str, location: &str| {
        (
            name.to_owned(),
            DiscoveryParameter { kind: "string".into(), location: location.into(), required: location == "path" },
        )
    };
    let in_path = path.contains('{').then(|| parameter("unitName", "path"));
    let parameters = query.iter().map(|name| parameter(name, "query")).chain(in_path).collect();
    (
        name.to_owned(),
        DiscoveryMethod {
            id: format!("fleet.{resource}.{name}"),
            http_method: verb.into(),
            path: path.into(),
            parameters,
        },
    )
}
