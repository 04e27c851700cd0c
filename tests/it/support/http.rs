//! HTTP apart from the usual request to an agent: raw requests, other servers, and a server for checks to probe.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::typestate::AgentScope;

use super::wait::TIMEOUT;
use super::{Agent, until};

/// A client that ignores the environment's proxy settings.
pub(crate) fn http_config() -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder().proxy(None)
}

/// The body of the answer, if its status is a success.
pub(crate) fn try_request(method: &str, url: &str, header: (&str, &str), body: &str) -> Option<String> {
    let request = ureq::http::Request::builder().method(method).uri(url).header(header.0, header.1).body(body).unwrap();
    http_config().build().new_agent().run(request).ok()?.body_mut().read_to_string().ok()
}

/// A request that has been sent, and whose answer can be read later.
pub(crate) struct RawRequest(pub(crate) TcpStream);

impl RawRequest {
    pub(crate) fn new(agent: &Agent, head: &str) -> Self {
        let mut stream = TcpStream::connect((agent.ip.as_str(), 4646)).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "{head}\r\n\r\n").unwrap();
        Self(stream)
    }

    pub(crate) fn get(agent: &Agent, path: &str) -> Self {
        Self::new(agent, &format!("GET {path} HTTP/1.0"))
    }

    pub(crate) fn text(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }

    /// The value of one header, and the body.
    pub(crate) fn answer(self, header: &str) -> (Option<String>, Value) {
        let text = self.text();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        let mut headers = head.lines().filter_map(|line| line.split_once(": "));
        let value = headers.find(|(name, _)| name.eq_ignore_ascii_case(header)).map(|(_, value)| value.to_owned());
        (value, serde_json::from_str(body).unwrap())
    }
}

/// Serves on loopback until the tests end. `answer` is given a request's head, and returns the status, with any headers
/// after it, and the body.
pub(crate) fn serve_canned(answer: impl Fn(&str) -> (String, String) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head: String = lines.map(|line| line + "\n").collect();
            if !head.is_empty() {
                let (status, body) = answer(&head);
                write!(
                    stream,
                    "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                )
                .ok();
            }
        }
    });
    address
}

/// An HTTP server in place of a task's own. It answers with a status that the test sets, and records the requests.
pub(crate) struct WebServer {
    pub(crate) port: u16,
    state: Arc<WebState>,
}

#[derive(Default)]
struct WebState {
    status: AtomicU16,
    requests: Mutex<Vec<String>>,
    closed: AtomicBool,
}

impl WebServer {
    pub(crate) fn new(status: u16) -> Self {
        Self::over(status, |stream| stream)
    }

    /// Serves over a stream that `wrap` makes of each connection, such as TLS.
    pub(crate) fn over<S: Read + Write>(status: u16, wrap: impl Fn(TcpStream) -> S + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(WebState { status: status.into(), ..WebState::default() });
        let web = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !state.closed.load(Ordering::SeqCst)) {
                state.answer(wrap(stream)).ok();
            }
        });
        web
    }

    pub(crate) fn set(&self, status: u16) {
        self.state.status.store(status, Ordering::SeqCst);
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.state.requests.lock().unwrap().clone()
    }

    pub(crate) fn await_probes(&self, more: usize) {
        let enough = self.requests().len() + more;
        until("more probes", || self.requests().len() >= enough);
    }
}

impl WebState {
    fn answer(&self, stream: impl Read + Write) -> std::io::Result<()> {
        let mut stream = BufReader::new(stream);
        let mut request = String::new();
        while stream.read_line(&mut request)? > 2 {}
        let length = request.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request)?;
        let status = self.status.load(Ordering::SeqCst);
        let mut requests = self.requests.lock().unwrap();
        let (status, location) =
            if request.starts_with("GET /moved ") { (302, "Location: /\r\n") } else { (status, "") };
        requests.push(request);
        let body = format!("answer {}", requests.len());
        write!(stream.get_mut(), "HTTP/1.0 {status} -\r\n{location}Content-Length: {}\r\n\r\n{body}", body.len())
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        self.state.closed.store(true, Ordering::SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}
