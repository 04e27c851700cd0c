//! The `dns` block.

use drover_model::DEFAULT_NAMESPACE;

use crate::section::Section;

const DNS_PORT: u16 = 4653;

#[derive(Default)]
pub(crate) struct Dns {
    namespaces: Option<Vec<String>>,
    enabled: bool,
    port: Option<u16>,
}

impl Dns {
    pub(crate) fn read(&mut self, dns: &mut Section<'_>) {
        dns.set("enabled", &mut self.enabled);
        dns.set_nonzero::<u16, _>("port", &mut self.port);
        dns.set("namespaces", &mut self.namespaces);
    }

    /// Globs for the namespaces that DNS answers for. With ACLs off the default is all, since the API shows them too.
    pub(crate) fn namespaces(&self, acl_enabled: bool) -> Vec<String> {
        self.namespaces.clone().unwrap_or_else(|| vec![if acl_enabled { DEFAULT_NAMESPACE } else { "*" }.to_owned()])
    }

    /// `None` unless DNS is enabled.
    pub(crate) fn port(&self) -> Option<u16> {
        self.enabled.then(|| self.port.unwrap_or(DNS_PORT))
    }
}
