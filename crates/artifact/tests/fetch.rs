//! Whole attempts, against servers on loopback.

#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::sync::Arc;

use drover_artifact::{AgentS3, ArtifactError, Destination, Owner, Request, Staging, fetch};
use drover_http::{InternalSubnets, NetworkAccess, Proxies};
use drover_model::artifact::{Limits, Source};
use drover_model::job::{ArtifactMode, Texts};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

/// Starts a server that makes each response from the head of its request, and returns its origin.
async fn serve(respond: impl Fn(&str) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let mut stream = BufReader::new(stream);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            let response = respond(&head);
            stream.write_all(response.as_bytes()).await.ok();
        }
    });
    origin
}

fn ok(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn redirect(location: &str) -> String {
    format!("HTTP/1.1 302 Found\r\nConnection: close\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n")
}

/// Returns the task's directory.
async fn attempt(source: &str, adjust: impl FnOnce(&mut Request)) -> Result<TempDir, ArtifactError> {
    let task_dir = tempfile::tempdir().unwrap();
    let alloc_dir = tempfile::tempdir().unwrap();
    let path = task_dir.path().to_owned();
    let open_dir = Box::new(move || Ok(File::open(&path)?.into()));
    let mut request = Request {
        source: Source::parse(source, &Texts::new()).unwrap(),
        headers: [("X-Key".into(), "secret".into())].into(),
        insecure: false,
        mode: ArtifactMode::Any,
        destination: Destination { open_dir, file_name: None, owner: Owner::default() },
        limits: Limits::default(),
        access: NetworkAccess::Node,
        proxies: Proxies::none(),
        agent_s3: AgentS3::default(),
        netrc: Default::default(),
    };
    adjust(&mut request);
    let staging = Arc::new(Staging::new(alloc_dir.path().join("staging"), None));
    fetch(&Arc::new(request), &staging).await.map(|()| task_dir)
}

fn read(dir: &TempDir, name: &str) -> String {
    fs::read_to_string(dir.path().join(name)).unwrap()
}

#[tokio::test]
async fn headers_and_passwords_follow_a_redirect_only_on_their_own_site() {
    let other = serve(ok).await;
    let own = serve(move |head| match head.split(' ').nth(1) {
        Some("/away") => redirect(&other),
        Some("/near") => redirect("there"),
        Some("/round") => redirect("round"),
        _ => ok(head),
    });
    let own = own.await.replace("://", "://me:word@");
    let near = read(&attempt(&format!("{own}/near"), |_| {}).await.unwrap(), "near");
    assert!(near.contains("X-Key: secret") && near.contains("Authorization: Basic bWU6d29yZA=="), "{near}");
    let away = read(&attempt(&format!("{own}/away"), |_| {}).await.unwrap(), "away");
    assert!(!away.contains("secret") && !away.contains("Authorization"), "{away}");
    let endless = attempt(&format!("{own}/round"), |_| {}).await.unwrap_err();
    assert_eq!(endless.to_string(), "it is redirected over 10 times");
}

#[tokio::test]
async fn the_headers_of_an_https_source_do_not_go_to_a_plain_list_of_checksums() {
    // The list has no sum, so the source itself is never asked for.
    let plain = serve(|head| ok(if head.contains("secret") { "00000000000000000000000000000000" } else { "" })).await;
    let source = format!("{}/tool?checksum=file:{plain}/sums", plain.replace("http:", "https:"));
    assert!(matches!(attempt(&source, |_| {}).await, Err(ArtifactError::ChecksumNotListed)));
}

#[tokio::test]
async fn a_limit_or_a_forbidden_address_is_final_and_a_wrong_sum_is_not() {
    let source = format!("{}/tool", serve(|_| ok("four")).await);
    let too_large = attempt(&source, |request| request.limits.download_bytes = 3).await.unwrap_err();
    assert_eq!(too_large.to_string(), "it is over 3 bytes, the node's `http_max_size`");
    let access = NetworkAccess::Container(InternalSubnets::fixed(Vec::new()));
    let forbidden = attempt(&source, |request| request.access = access).await.unwrap_err();
    assert!(forbidden.to_string().starts_with("that address is inside the node"), "{forbidden}");
    let wrong = attempt(&format!("{source}?checksum={}", "0".repeat(32)), |_| {}).await.unwrap_err();
    assert!(wrong.to_string().starts_with("its checksum is 8cbad96aced40b3838dd9f07f6ef5772, not 0"), "{wrong}");
    assert_eq!([too_large, forbidden, wrong].map(|error| error.is_retryable()), [false, false, true]);
}

#[tokio::test]
async fn every_page_of_a_prefix_in_s3_is_fetched() {
    let origin = serve(|head| match head.split(' ').nth(1).unwrap() {
        "/bucket/?list-type=2&prefix=app%2F" => {
            ok("<R><Contents><Key>app/a&#43;b</Key></Contents><NextContinuationToken>t</NextContinuationToken></R>")
        }
        "/bucket/?continuation-token=t&list-type=2&prefix=app%2F" => {
            ok("<R><Contents><Key>app/c/d</Key></Contents></R>")
        }
        path => ok(path),
    });
    let dir = attempt(&format!("s3::{}/bucket/app/", origin.await), |_| {}).await.unwrap();
    assert_eq!([read(&dir, "a+b"), read(&dir, "c/d")], ["/bucket/app/a%2Bb", "/bucket/app/c/d"]);
}
