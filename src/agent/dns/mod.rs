//! Answers DNS queries for healthy services, over UDP and TCP.

mod message;
mod udp;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use drover_api::Backend;
use drover_model::alloc::service::Endpoint;
use drover_model::job::Glob;
use drover_network::Networks;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::Tasks;
use message::{Query, ServiceName};
use udp::ReplySocket;

/// How many queries are worked on at once over each of UDP and TCP. More wait in the kernel's queue.
const QUERIES_MAX: usize = 256;
const CONNECTION_IDLE_MAX: Duration = Duration::from_secs(5);
/// The pause after a failure to receive or accept, which is mostly a lack of file descriptors.
const RETRY: Duration = Duration::from_millis(100);
/// How long a client waits for a server, how long it then repeats the answer, and for how many names.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const CACHE_TTL: Duration = Duration::from_secs(1);
const CACHED_MAX: usize = 4096;

type Endpoints = Option<Arc<[Endpoint]>>;
type Slot = Arc<OnceCell<Endpoints>>;

/// Who may ask about which namespace. A query carries no token, so only its source address can tell.
pub(super) struct Access {
    /// Globs for the namespaces that anybody may ask about.
    pub public: Vec<String>,
    pub networks: Option<Arc<Networks>>,
}

impl Access {
    /// The name to look up, if `source` may. A group with an address of its own on this node may ask about its own
    /// namespace. DNS ignores case and namespaces do not, so the result is spelt as the allowed namespace is.
    fn allowed(&self, source: IpAddr, asked: &ServiceName) -> Option<ServiceName> {
        let own = self.networks.as_ref().and_then(|networks| networks.job_namespace_at(source.to_canonical()));
        let named = own.iter().chain(&self.public).find(|name| name.eq_ignore_ascii_case(&asked.namespace));
        let is_matched = || self.public.iter().any(|glob| Glob::new(glob).matches(&asked.namespace));
        let namespace = named.or_else(|| is_matched().then_some(&asked.namespace))?;
        Some(ServiceName { namespace: namespace.clone(), name: asked.name.clone() })
    }
}

struct Resolver {
    access: Access,
    backend: Backend,
    remembered: Mutex<HashMap<ServiceName, (Instant, Slot)>>,
}

pub(super) async fn serve(address: SocketAddr, access: Access, backend: Backend, tasks: &mut Tasks) -> Result<()> {
    let bound = tokio::try_join!(ReplySocket::bind(address), TcpListener::bind(address));
    let (udp, tcp) = bound.with_context(|| format!("cannot listen for DNS at {address} (`dns.port` chooses where)"))?;
    let resolver = Arc::new(Resolver { access, backend, remembered: Mutex::default() });
    let (udp, own) = (Arc::new(udp), resolver.clone());
    tasks.spawn(each(move || {
        let (udp, resolver) = (udp.clone(), own.clone());
        async move {
            let mut query = vec![0; message::UDP_BYTES_MAX];
            let (length, route) = udp.receive(&mut query).await?;
            Ok(async move {
                udp.reply(&resolver.answer(&query[..length], route.peer.ip(), true).await?, &route).await.ok().map(drop)
            })
        }
    }));
    let tcp = Arc::new(tcp);
    tasks.spawn(each(move || {
        let (tcp, resolver) = (tcp.clone(), resolver.clone());
        async move {
            let (stream, from) = tcp.accept().await?;
            Ok(resolver.converse(stream, from.ip()))
        }
    }));
    Ok(())
}

/// Runs each piece of work that `next` brings, a bounded number at a time.
async fn each<N, W>(next: impl Fn() -> N) -> anyhow::Error
where
    N: Future<Output = io::Result<W>>,
    W: Future<Output = Option<()>> + Send + 'static,
{
    let turns = Arc::new(Semaphore::new(QUERIES_MAX));
    loop {
        let permit = turns.clone().acquire_owned().await;
        match next().await {
            Ok(work) => drop(tokio::spawn(async move { (work.await, permit) })),
            Err(error) => {
                tracing::warn!("cannot take a DNS query: {error}");
                sleep(RETRY).await;
            }
        }
    }
}

impl Resolver {
    async fn converse(self: Arc<Self>, mut stream: TcpStream, source: IpAddr) -> Option<()> {
        loop {
            let exchange = async {
                let mut query = vec![0; stream.read_u16().await.ok()?.into()];
                stream.read_exact(&mut query).await.ok()?;
                let answer = self.answer(&query, source, false).await?;
                let length = u16::try_from(answer.len()).ok()?.to_be_bytes();
                stream.write_all(&[&length, &answer[..]].concat()).await.ok()
            };
            timeout(CONNECTION_IDLE_MAX, exchange).await.ok()??;
        }
    }

    /// `None` for what is no query.
    async fn answer(&self, bytes: &[u8], source: IpAddr, over_udp: bool) -> Option<Vec<u8>> {
        let query = Query::read(bytes, over_udp)?;
        let found = match query.service().map(|name| self.access.allowed(source, name)) {
            Some(Some(name)) => self.find(&name).await,
            // The answer is that for a service which does not exist, so it confirms no name.
            Some(None) => Some(Arc::default()),
            None => None,
        };
        query.answer(found.as_deref(), fastrand::usize(..))
    }

    /// `None` if no server can be asked.
    async fn find(&self, name: &ServiceName) -> Endpoints {
        match &self.backend {
            Backend::Server { server, .. } => {
                Some(server.watch().borrow().discover(&name.namespace, &name.name).into())
            }
            Backend::Client(uplink) => {
                let ask = async || {
                    let answer = timeout(LOOKUP_TIMEOUT, uplink.discover(&name.namespace, &name.name)).await;
                    Some(answer.ok()?.ok()?.into())
                };
                self.slot(name).get_or_init(ask).await.clone()
            }
        }
    }

    /// Queries for one name share an answer while it is fresh, so that a busy name costs the servers little.
    fn slot(&self, name: &ServiceName) -> Slot {
        let mut remembered = self.remembered.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, slot)) = remembered.get(name).filter(|(asked, _)| asked.elapsed() < CACHE_TTL) {
            return slot.clone();
        }
        if remembered.len() >= CACHED_MAX {
            remembered.clear();
        }
        remembered.entry(name.clone()).insert_entry((Instant::now(), Arc::default())).get().1.clone()
    }
}
