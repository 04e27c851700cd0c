//! fleet's API.

use drover_model::AllocId;
use drover_wire::fleet::{
    FleetPageQuery, JournalQuery, Machine, MachinePage, MetadataPatch, SystemdState, SystemdStatePage, Unit, UnitPage,
    UnitRequest, UnitStateQuery,
};
use serde::de::DeserializeOwned;

use super::{Ack, Base, join};
use crate::request::Call;
use crate::{Client, Download, Method, Query, Result, WriteRequest};

impl Client {
    /// fleet's units and machines. The lists are read to their last page.
    pub fn fleet(&self) -> Fleet<'_> {
        Fleet(Base::new(self, "/fleet/v1"))
    }
}

/// fleet's units and machines. The lists are read to their last page.
#[derive(Debug, Clone)]
pub struct Fleet<'a>(Base<'a>);

impl Fleet<'_> {
    /// Lists the stored units.
    pub fn units(&self) -> Result<Vec<Unit>> {
        all_pages(self.0.call(Method::GET, "/units"), |page: UnitPage| (page.units, page.next_page_token))
    }

    /// Lists how units stand on their machines.
    pub fn states(&self, query: &UnitStateQuery) -> Result<Vec<SystemdState>> {
        let call = self.0.call(Method::GET, "/state").params(query);
        all_pages(call, |page: SystemdStatePage| (page.states, page.next_page_token))
    }

    /// Lists the machines that are up.
    pub fn machines(&self) -> Result<Vec<Machine>> {
        all_pages(self.0.call(Method::GET, "/machines"), |page: MachinePage| (page.machines, page.next_page_token))
    }

    /// Changes machines' metadata.
    pub fn patch_machines(&self, changes: &[MetadataPatch]) -> WriteRequest<Ack> {
        WriteRequest::new(self.0.call(Method::PATCH, "/machines").json(&changes))
    }

    /// One stored unit.
    pub fn unit(&self, name: &str) -> Query<Unit> {
        self.0.get(&join("/units", name))
    }

    /// Creates a unit, replaces its options, or changes its desired state.
    pub fn put_unit(&self, name: &str, request: &UnitRequest) -> WriteRequest<Ack> {
        self.0.put(&join("/units", name), request)
    }

    /// Stops a unit, and forgets it.
    pub fn destroy_unit(&self, name: &str) -> WriteRequest<Ack> {
        self.0.delete(&join("/units", name))
    }

    /// Reads the journal of a unit that runs under systemd. The agent answers 404 for any other.
    pub fn journal(&self, alloc: AllocId, query: &JournalQuery) -> Result<Download> {
        self.0.call(Method::GET, &join("/journal", alloc)).params(query).download()
    }
}

fn all_pages<P: DeserializeOwned, T>(call: Call, split: fn(P) -> (Vec<T>, Option<String>)) -> Result<Vec<T>> {
    let mut all = Vec::new();
    let mut next_page_token = None;
    loop {
        let (items, token) = split(Query::new(call.clone()).with(FleetPageQuery { next_page_token }).send()?);
        all.extend(items);
        if token.is_none() {
            return Ok(all);
        }
        next_page_token = token;
    }
}
