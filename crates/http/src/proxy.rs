//! Chooses the proxy for a URL.

use std::sync::Arc;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::access::is_local;
use crate::host_and_port;

/// Proxy settings. The default is to use none.
#[derive(Debug, Clone, Default)]
pub struct Proxies(Option<Arc<Matcher>>);

impl Proxies {
    pub fn none() -> Self {
        Self(None)
    }

    /// Reads `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, in upper or lower case.
    ///
    /// `ALL_PROXY` is left alone, as Nomad leaves it: it mostly names a SOCKS proxy, which this client cannot use.
    pub fn from_env() -> Self {
        let variable = |name: &str| {
            let values = [std::env::var(name), std::env::var(name.to_lowercase())];
            values.into_iter().flatten().find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self::new(&variable("HTTP_PROXY"), &variable("HTTPS_PROXY"), &variable("NO_PROXY"))
    }

    /// Takes the values of those three variables. An empty one is unset.
    pub fn new(http: &str, https: &str, no_proxy: &str) -> Self {
        Self(Some(Arc::new(Matcher::builder().http(http).https(https).no(no_proxy).build_lossy())))
    }

    /// Loopback never has a proxy, since the proxy would connect to its own machine.
    pub(crate) fn for_url(&self, url: &Uri) -> Option<Intercept> {
        let proxy = self.0.as_ref()?.intercept(url)?;
        let (host, _) = host_and_port(url).ok()?;
        (!names_loopback(host)).then_some(proxy)
    }
}

fn names_loopback(host: &str) -> bool {
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    last_label.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_local)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scheme_chooses_the_proxy_and_loopback_has_none() {
        let proxies = Proxies::new("plain.test:1", "http://secure.test:2", "inside.test, 192.0.2.0/24");
        let proxy = |url: &str| Some(proxies.for_url(&url.parse().unwrap())?.uri().host()?.to_owned());
        assert_eq!(proxy("http://a.test/").as_deref(), Some("plain.test"));
        assert_eq!(proxy("https://a.test/").as_deref(), Some("secure.test"));
        let exempt = ["vault.inside.test", "192.0.2.7:8500"];
        let loopback = ["LocalHost:1", "a.localhost.", "127.0.0.9", "[::1]:1", "[::ffff:127.0.0.1]", "0.0.0.0:1"];
        for host in exempt.into_iter().chain(loopback) {
            assert_eq!(proxy(&format!("http://{host}/")), None, "{host}");
        }
    }
}
