//! The client that reaches Vault, Consul and artifacts, against certificates as `openssl` makes them.

use std::net::TcpStream;
use std::process::Command;

use drover_http::{Client, ClientTls, Options};

use crate::support::daemon::Daemon;
use crate::support::{Cluster, Output, fresh_ip, until};

const NEW_KEY: &str = "-nodes -keyout key.pem -subj /CN=server.test";
const NAMED: &str = "-addext subjectAltName=DNS:server.test";
const P256: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
const P521: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-521";

/// A server with `cert.pem` and `key.pem`.
struct Server {
    files: Cluster,
    address: String,
    _process: Daemon,
}

impl Server {
    /// `script` makes the files, and `flags` go to `openssl s_server`.
    fn start(script: &str, flags: &str) -> Self {
        let files = Cluster::new();
        Output::of(Command::new("sh").args(["-ec", script]).current_dir(files.path(""))).ok();
        let address = format!("{}:8443", fresh_ip());
        let serve =
            format!("cd \"$0\"; exec openssl s_server -www -accept {address} -cert cert.pem -key key.pem {flags} 2>&-");
        let process = Daemon::start("sh", &["-c", &serve, files.path("").to_str().unwrap()]);
        until("it listens", || TcpStream::connect(&address).is_ok());
        Self { files, address, _process: process }
    }

    fn trusting(&self, file: &str) -> ClientTls {
        ClientTls { ca_file: Some(self.files.path(file)), ..ClientTls::default() }
    }

    /// `ok`, or the error of a request that expects this name in the certificate.
    fn get(&self, tls: ClientTls, name: &str) -> String {
        let client = Client::new(Options { tls, server_name: Some(name.into()), ..Options::default() });
        let request = drover_http::Request::get(format!("https://{}/", self.address)).body(Default::default()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(client.send(request)).map_or_else(|error| error.to_string(), |_| "ok".into())
    }
}

fn unverified() -> ClientTls {
    ClientTls { skip_verify: true, ..ClientTls::default() }
}

#[test]
#[ignore = "needs openssl"]
fn a_self_signed_certificate_is_trusted_as_its_own_authority_for_its_own_name() {
    let other = format!("openssl req -x509 {P256} {NEW_KEY} {NAMED} -out other.pem");
    let server = Server::start(&format!("{other}; openssl req -x509 {P256} {NEW_KEY} {NAMED} -out cert.pem"), "");
    assert_eq!(server.get(server.trusting("cert.pem"), "server.test"), "ok");
    assert!(server.get(server.trusting("cert.pem"), "another.test").contains("not valid for name"));
    assert!(server.get(server.trusting("other.pem"), "server.test").contains("is not itself among the trusted ones"));
}

#[test]
#[ignore = "needs openssl"]
fn a_trusted_certificate_that_has_expired_is_refused() {
    for is_authority in ["TRUE", "FALSE"] {
        let request = format!("openssl req {P256} {NEW_KEY} {NAMED} -addext basicConstraints=CA:{is_authority}");
        let sign = "openssl x509 -req -key key.pem -copy_extensions copy -days 0 -out cert.pem";
        let server = Server::start(&format!("{request} -out request.pem; {sign} -in request.pem"), "");
        until("it is refused", || server.get(server.trusting("cert.pem"), "server.test").contains("expired"));
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_certificate_of_version_1_serves_unverified_and_as_a_clients() {
    let script = format!(
        "openssl req {P256} {NEW_KEY} -out request.pem; openssl x509 -req -in request.pem -key key.pem -out cert.pem"
    );
    for version in ["-tls1_2", "-tls1_3"] {
        let server = Server::start(&script, &format!("{version} -Verify 1 -CAfile cert.pem"));
        let identity = Some((server.files.path("cert.pem"), server.files.path("key.pem")));
        assert_eq!(server.get(ClientTls { identity, ..unverified() }, "server.test"), "ok", "{version}");
        let refusal = server.get(unverified(), "server.test");
        assert!(refusal.contains("wants a client certificate"), "{version}: {refusal}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn keys_on_the_curve_p521_are_verified() {
    let authority = |name: &str| format!("openssl req -x509 {P521} -nodes -keyout ca.key -subj /CN=ca -out {name}");
    let request = format!("openssl req {P521} {NEW_KEY} {NAMED} -out request.pem");
    let sign = "openssl x509 -req -in request.pem -CA ca.pem -CAkey ca.key -copy_extensions copy -out cert.pem";
    for version in ["-tls1_2", "-tls1_3", "-tls1_3 -groups P-521"] {
        let server =
            Server::start(&format!("{}; {}; {request}; {sign}", authority("other.pem"), authority("ca.pem")), version);
        assert_eq!(server.get(server.trusting("ca.pem"), "server.test"), "ok", "{version}");
        assert_eq!(server.get(unverified(), "server.test"), "ok", "{version}");
        let refusal = server.get(server.trusting("other.pem"), "server.test");
        assert_eq!(refusal, "its certificate has a signature that is not valid");
    }
}
