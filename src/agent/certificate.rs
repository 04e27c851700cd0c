//! The certificate that HTTPS is served with: the user's own, or one from the cluster's authority.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use drover_api::Backend;
use drover_http::certificate_pem;
use drover_http::read_pem;
use drover_model::trust::Digest;
use drover_protocol::authority::{Issued, fingerprint};
use drover_protocol::{Clock, Identity};
use drover_settings::{Certificate, Settings};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Tasks, files};

/// How often an agent looks whether its certificate is due, or its authority has changed.
const CHECK_EVERY: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Reloading(watch::Receiver<Arc<CertifiedKey>>);

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().clone())
    }
}

/// Serves the user's own certificate, whose files are read again on SIGHUP.
pub(super) fn from_files(
    files: Certificate,
    mut hangups: Signal,
    tasks: &mut Tasks,
) -> Result<Arc<dyn ResolvesServerCert>> {
    let (current, served) = watch::channel(load(&files)?);
    tasks.spawn(async move {
        while hangups.recv().await.is_some() {
            match load(&files) {
                Ok(certificate) => drop(current.send_replace(certificate)),
                Err(error) => tracing::error!("keeping the old certificate: {error:#}"),
            }
        }
        anyhow::anyhow!("signals are no longer delivered")
    });
    Ok(Arc::new(Reloading(served)))
}

fn load(Certificate { cert_file, key_file }: &Certificate) -> Result<Arc<CertifiedKey>> {
    let chain = read_pem(cert_file).and_then(|pem| CertificateDer::pem_slice_iter(&pem).collect());
    let chain = chain.with_context(|| format!("cannot read the certificate in {}", cert_file.display()))?;
    let key = read_pem(key_file)
        .and_then(|pem| PrivateKeyDer::from_pem_slice(&pem))
        .with_context(|| format!("cannot read the key in {}", key_file.display()))?;
    let pair = CertifiedKey::from_der(chain, key, &drover_protocol::crypto_provider());
    Ok(Arc::new(
        pair.with_context(|| format!("{} is not a certificate for {}", cert_file.display(), key_file.display()))?,
    ))
}

/// Serves a certificate from the cluster's authority, and keeps the authority's certificate in `authority_file`, for users to give to their clients.
pub(super) fn from_cluster(
    settings: &Settings,
    backend: Backend,
    authority_file: PathBuf,
    tasks: &mut Tasks,
) -> Arc<dyn ResolvesServerCert> {
    let identity = Identity::for_https();
    let served = identity.clone();
    let names = names(settings);
    tasks.spawn(async move {
        let mut held = None::<Issued>;
        let mut pause = FIRST_RETRY;
        let mut last_warning = String::new();
        loop {
            let signer = authority(&backend);
            let is_current =
                |held: &Issued| Clock::System.now() < held.renew_at && signer == fingerprint(&held.authority);
            if !held.as_ref().is_some_and(is_current) {
                match renew(&identity, &backend, &names, &authority_file).await {
                    Ok(issued) => held = Some(issued),
                    // Failures are expected while a leader is elected, so the quick first retries log none.
                    Err(_) if pause < CHECK_EVERY => {}
                    Err(error) => {
                        let warning = format!("{error:#}");
                        if warning != last_warning {
                            tracing::warn!("no certificate for HTTPS yet: {warning}");
                        }
                        last_warning = warning;
                    }
                }
            }
            sleep(pause).await;
            pause = CHECK_EVERY.min(pause * 5 / 4);
        }
    });
    served
}

async fn renew(
    identity: &Identity,
    backend: &Backend,
    names: &[String],
    authority_file: &std::path::Path,
) -> Result<Issued> {
    let issued = match backend {
        Backend::Server { server, .. } => server.certify_https(identity.public_key(), names)?,
        Backend::Client(uplink) => uplink.certify_https(identity.public_key().clone()).await?,
    };
    identity.set_certificate(&issued);
    tokio::task::block_in_place(|| files::write(authority_file, 0o644, &certificate_pem(&issued.authority)))?;
    Ok(issued)
}

/// The authority as this agent last heard of it. Restoring a backup can change it.
fn authority(backend: &Backend) -> Option<Digest> {
    match backend {
        Backend::Server { server, .. } => fingerprint(&server.watch().borrow().cluster()?.certificate),
        Backend::Client(uplink) => fingerprint(&uplink.membership().borrow().as_ref()?.issued.authority),
    }
}

/// The names that users may reach a server by. A client's names are chosen by the servers.
fn names(settings: &Settings) -> Vec<String> {
    let mut names = vec![drover_protocol::net::host(&settings.advertise_http).to_owned()];
    names.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
    let bound = settings.http.iter().map(|listener| listener.address.ip()).filter(|ip| !ip.is_unspecified());
    let named = std::iter::once(&settings.name).chain(&settings.http_allowed_hosts);
    let named = named.filter(|name| rustls::pki_types::ServerName::try_from(name.as_str()).is_ok());
    names.extend(bound.map(|ip| ip.to_string()).chain(named.cloned()));
    names.sort();
    names.dedup();
    names
}
