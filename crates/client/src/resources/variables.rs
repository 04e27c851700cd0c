//! Variables and their locks.

use drover_model::LockId;
use drover_wire::variable::{PutVariableQuery, VariableLock, VariableRequest};
use drover_wire::{CasQuery, variable};

use super::{Ack, Base, join};
use crate::{Client, Query, WriteRequest};

impl Client {
    /// Lists variables, without their items.
    pub fn variables(&self) -> Query<Vec<variable::Variable>> {
        Base::new(self, "").get("/v1/vars")
    }

    /// One variable, in the client's namespace.
    pub fn variable(&self, path: &str) -> Variable<'_> {
        Variable(Base::new(self, join("/v1/var", path.trim_matches('/')).replace("%2F", "/")))
    }
}

/// One variable, in the client's namespace.
#[derive(Debug, Clone)]
pub struct Variable<'a>(Base<'a>);

impl Variable<'_> {
    /// The variable, with its items.
    pub fn get(&self) -> Query<variable::Variable> {
        self.0.get("")
    }

    /// Creates or replaces the variable. With `cas`, only if that is its `ModifyIndex`, where 0 means that it is new.
    pub fn put(&self, request: &VariableRequest, cas: Option<u64>) -> WriteRequest<variable::Variable> {
        self.0.put("", request).with(CasQuery { cas })
    }

    /// Deletes the variable.
    pub fn delete(&self) -> WriteRequest<Ack, CasQuery> {
        self.0.delete("")
    }

    /// Takes the variable's lock. The agent answers 409 while another holds it.
    pub fn acquire_lock(&self, request: &VariableRequest) -> WriteRequest<variable::Variable> {
        self.0.put("", request).with(PutVariableQuery { lock_acquire: true, ..Default::default() })
    }

    /// Keeps the lock for another TTL.
    pub fn renew_lock(&self, id: LockId) -> WriteRequest<Ack> {
        self.0.put("", &holding(id)).with(PutVariableQuery { lock_renew: true, ..Default::default() })
    }

    /// Gives the lock up, so that the next holder need not wait.
    pub fn release_lock(&self, id: LockId) -> WriteRequest<Ack> {
        self.0.put("", &holding(id)).with(PutVariableQuery { lock_release: true, ..Default::default() })
    }
}

fn holding(id: LockId) -> VariableRequest {
    VariableRequest { lock: Some(VariableLock { id: Some(id), ..Default::default() }), ..Default::default() }
}
