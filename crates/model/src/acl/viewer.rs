//! The permissions of whoever reads an answer or a page, which decide what they are shown.

use crate::acl::{Capability, Resource, Token};
use crate::variable::VariableKey;
use crate::volume::HostVolume;

/// The caller that an answer or a page is made for.
pub trait Viewer {
    /// Whether the caller has `capability` on the resource called `name`.
    fn may(&self, capability: Capability, resource: &Resource, name: &str) -> bool;
    fn may_on_variable(&self, capability: Capability, variable: &VariableKey) -> bool;
    fn is_management(&self) -> bool;
    /// `None` unless the caller presented an ACL token.
    fn token(&self) -> Option<&Token>;

    fn reads_nodes(&self) -> bool {
        self.may(Capability::Read, &Resource::Node, "")
    }

    /// Whether the caller may see `volume`. A dynamic volume belongs to a namespace, although its node describes it.
    fn sees_volume(&self, volume: &HostVolume) -> bool {
        match &volume.dynamic {
            Some(dynamic) => self.may(Capability::HostVolumeRead, &Resource::Namespace, &dynamic.namespace),
            None => self.reads_nodes(),
        }
    }
}
