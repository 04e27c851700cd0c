//! The client against a server that gives scripted answers.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use drover_client::wire::event::EventQuery;
use drover_client::wire::job::JobAllocsQuery;
use drover_client::{Client, Config, Error, Method, StatusCode};

/// Answers one request with each of `answers`. The thread returns the requests' heads.
#[cfg(test)]
fn serve(answers: Vec<String>) -> (Client, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let server = thread::spawn(move || {
        let exchange = |answer: String| {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).unwrap() > 2 {}
            stream.get_mut().write_all(answer.as_bytes()).unwrap();
            head
        };
        answers.into_iter().map(exchange).collect()
    });
    (Client::new(Config { address, token: Some("secret".into()), ..Config::default() }).unwrap(), server)
}

fn answer(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

#[test]
fn names_are_escaped_and_options_become_parameters() {
    let (client, server) = serve(vec![answer(200, "X-Nomad-NextToken: b\r\n", "[]")]);
    let query = client
        .in_namespace("a&b")
        .job("web/1?")
        .allocs()
        .with(JobAllocsQuery { all: true, ..JobAllocsQuery::default() })
        .per_page(2);
    let page = query.response().unwrap();
    assert_eq!(page.next_token(), Some("b"));
    assert_eq!(page.decode().unwrap(), []);
    let head = &server.join().unwrap()[0];
    assert!(head.starts_with("GET /v1/job/web%2F1%3F/allocations?namespace=a%26b&all=true&per_page=2 "), "{head}");
    assert!(head.to_lowercase().contains("x-nomad-token: secret"), "{head}");
}

#[test]
fn a_refusal_has_its_status_and_its_message_in_any_form() {
    let refusals = [
        (403, "no access\n", "no access"),
        (400, r#"{"error": {"code": 400, "message": "bad unit"}}"#, "bad unit"),
        (409, r#"{"Namespace": "a", "Path": "b", "ModifyIndex": 1, "Items": {"k": "v"}, "Conflict": "held"}"#, "held"),
        (302, "", "the agent answered 302 Found"),
    ];
    let (client, _) = serve(refusals.map(|(status, body, _)| answer(status, "Location: /\r\n", body)).into());
    for (status, _, message) in refusals {
        let error = client.agent().leader().send().unwrap_err();
        assert_eq!(error.status(), StatusCode::from_u16(status).ok());
        assert_eq!(error.to_string(), message);
    }
}

#[test]
fn a_missing_field_is_an_error_and_the_json_is_still_whole() {
    let (client, _) = serve(vec![answer(200, "", r#"{"Name": "a", "New": 1}"#), answer(404, "", "")]);
    let response = client.node_pools().get("a").response().unwrap();
    assert!(matches!(response.decode(), Err(Error::Decode(_))));
    assert_eq!(response.json().unwrap()["New"], 1);
    assert_eq!(client.node_pools().get("b").find().unwrap(), None);
}

#[test]
fn a_blocking_query_goes_on_through_an_election() {
    let index = |index: u64| format!("X-Nomad-Index: {index}\r\n");
    let (client, server) = serve(vec![answer(200, &index(7), "[]"), answer(503, "", ""), answer(200, &index(9), "[]")]);
    let mut index = 0;
    for expected in [7, 9] {
        client.evals().next_change(&mut index, Duration::from_secs(2)).unwrap();
        assert_eq!(index, expected);
    }
    assert!(server.join().unwrap()[2].starts_with("GET /v1/evaluations?index=7&wait=2000ms "));
}

#[test]
fn a_snapshot_counts_only_with_its_checksum() {
    // The SHA-256 of `abc`.
    let headers = "Digest: sha-256=ungWv48Bz+pBQUDeXa4iI7ADYaOWF3qctBD/YfIAFa0=\r\nX-Drover-Key: k\r\n";
    let cut_short = answer(200, headers, "abc").replace("\nabc", "\nab");
    let (client, _) =
        serve(vec![answer(200, headers, "abc"), answer(200, headers, "abd"), answer(200, "", "abc"), cut_short]);
    let mut file = Vec::new();
    let saved = client.operator().save_snapshot(false, &mut file).unwrap();
    assert_eq!((&file[..], saved.bytes, &*saved.key_fingerprint), (&b"abc"[..], 3, "k"));
    let mut save = || client.operator().save_snapshot(false, &mut file);
    assert!(matches!(
        [save(), save(), save()],
        [Err(Error::Checksum), Err(Error::Checksum), Err(Error::Interrupted(_))]
    ));
}

#[test]
fn an_event_that_cannot_be_decoded_does_not_end_the_stream() {
    let frames = "{}\n{\"Events\": [{\"Index\": 4, \"Topic\": \"New\"}]}\n{\"Error\": \"too slow\"}\n";
    let (client, server) = serve(vec![answer(200, "", frames)]);
    let mut events = client.events(&EventQuery { topic: vec!["Job".into(), "Node".into()], index: None }).unwrap();
    let event = events.next().unwrap().unwrap();
    assert!(event.index() == 4 && event.decode().is_err());
    assert!(matches!(events.next(), Some(Err(Error::Closed(reason))) if reason == "too slow"));
    assert!(server.join().unwrap()[0].starts_with("GET /v1/event/stream?topic=Job&topic=Node "));
}

#[test]
fn a_raw_request_cannot_name_another_host() {
    let (client, _) = serve(Vec::new());
    assert!(matches!(client.raw(Method::GET, "@localhost/v1/jobs", Vec::new()), Err(Error::BadPath)));
}
