//! Clients that are too many or too slow, and HTTP/2.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::support::*;

fn endless(wire: &mut Wire) {
    let event = format!("data: {}\n\n", text(&"x".repeat(16_000)));
    while wire.chunk(&event).is_open() {}
}

fn is_closed(mut socket: &TcpStream) -> bool {
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.read(&mut [0]).map_or_else(
        |error| error.kind() == std::io::ErrorKind::ConnectionReset,
        |length| length == 0,
    )
}

#[test]
fn beyond_its_connections_or_its_requests_it_answers_503_and_recovers() {
    let ([_upstream], tacho) = fleet([""], "[limits]\nconnections = 3");
    let open = [(); 3].map(|()| {
        let mut call = tacho.client.send("GET", "/healthz", "");
        call.try_finish().map(|_| call).unwrap()
    });
    assert!(
        tacho.chat(request(true)).assert_error(503, "overloaded").contains("limits.connections")
    );
    assert_eq!(tacho.metric("tacho_refusals_total", &["overloaded"]), 1.0);
    drop(open);
    eventually(|| tacho.chat(request(true)).has_done().then_some(()));

    let ([upstream], tacho) = fleet([""], "[limits]\nrequests = 1");
    let gate = Gate::before_output(&upstream);
    let running = tacho.client.send("POST", CHAT, request(true));
    upstream.wait_for_posts(1);
    let refused = tacho.chat(request(true));
    assert!(refused.assert_error(503, "overloaded").contains("limits.requests"));
    assert_eq!(refused.header("retry-after"), Some("1"));
    drop(gate);
    assert!(running.finish().has_done());
}

#[test]
fn a_head_or_a_body_that_trickles_is_cut_off() {
    let (_upstreams, tacho) = fleet([""], "[timeouts]\nheaders = \"300ms\"\nbody = \"300ms\"");
    for opening in ["", "POST /v1/chat/completions HTTP/1.1\r\nx-slow: "] {
        assert!(is_closed(tacho.client.try_raw(opening.as_bytes()).unwrap().socket()));
    }
    let head = tacho.client.head("POST", CHAT) + "content-length: 9999\r\n\r\n";
    let call = tacho.client.try_raw(head.as_bytes()).unwrap();
    for _ in 0..10 {
        let _ = call.socket().write_all(b" ");
        sleep_ms(50);
    }
    assert!(call.finish().assert_error(408, "request_timeout").contains("timeouts.body"));
}

#[test]
fn a_client_that_stops_reading_gives_up_a_place_that_others_want() {
    let ([upstream], tacho) = fleet(["concurrency = 1"], "");
    upstream.answer(endless);
    let _stalled = tacho.client.send("POST", CHAT, request(true));
    upstream.wait_for_posts(1);
    upstream.answer(hello);
    assert!(tacho.chat(request(true)).has_done());
    assert_has(
        &tacho.receipts()[1],
        json!({"outcome": "cancelled", "error": {"code": "client_stalled"}}),
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_thousand_that_stop_reading_and_a_thousand_that_send_slowly_leave_others_served() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files })
        .unwrap();

    let ([upstream], tacho) = fleet([""], "[log]\nrequests = false");
    let written = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let count = written.clone();
    upstream.answer_each(move |received, wire| {
        let event = format!("data: {}\n\n", text(&"x".repeat(16_000)));
        while received.json()["stream_forever"] == true && wire.chunk(&event).is_open() {
            count.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
        hello(wire);
    });
    let endless = with(request(true), json!({"stream_forever": true}));
    let stalled = (0..1_000).map(|_| tacho.client.send("POST", CHAT, &endless)).collect::<Vec<_>>();
    let head = tacho.client.head("POST", CHAT) + "content-length: 60000000\r\n\r\n{";
    let slow = (0..1_000)
        .map(|number| {
            tacho.client.try_raw(&head.as_bytes()[..head.len() - number % 2 * 9]).unwrap()
        })
        .collect::<Vec<_>>();
    upstream.wait_for_posts(1_000);

    // Once every buffer on the way is full, the upstream can write no more.
    let written = || written.load(std::sync::atomic::Ordering::Relaxed);
    let has_stopped = (0..180).any(|_| {
        let before = written();
        for call in slow.iter() {
            _ = call.socket().write_all(b" ")
        }
        sleep_ms(500);
        written() == before
    });
    let mebibytes = tacho.resident_mebibytes();
    println!("{mebibytes} MiB");
    assert!(has_stopped && mebibytes < 700, "{mebibytes} MiB");
    assert!((0..20).all(|number| tacho.chat(request(number % 2 == 0)).status == 200));
    drop((stalled, slow));
    tacho.wait_until_upstream("a", "in_flight", 0);
}

async fn connect(tacho: &Tacho) -> http2::SendRequest<Full<Bytes>> {
    let socket = TokioIo::new(tokio::net::TcpStream::connect(tacho.client.address).await.unwrap());
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let (sender, connection) =
        builder.initial_stream_window_size(65_535).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn post(tacho: &Tacho, stream: bool) -> http::Request<Full<Bytes>> {
    let request_to = http::Request::post(format!("http://{}{CHAT}", tacho.client.address));
    request_to.header("x-api-key", &tacho.key).body(request(stream).to_string().into()).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn streams_of_http2_are_served_cancelled_and_timed_out_each_by_itself() {
    let ([upstream], tacho) = fleet([""], "[timeouts]\nclient = \"1s\"\nheaders = \"1s\"");
    let mut sender = connect(&tacho).await;
    let long = "x".repeat(1 << 20);
    upstream.answer(move |wire| wire.events([text(&long), finish(), usage(5, 2)]).done());
    let unread = sender.send_request(post(&tacho, false)).await.unwrap();
    for stream in [true, false] {
        let body =
            sender.send_request(post(&tacho, stream)).await.unwrap().collect().await.unwrap();
        assert!(body.to_bytes().len() > 1 << 20);
    }

    upstream.answer(|wire| wire.event(text("a")).stall());
    let (left, kept) = (
        sender.send_request(post(&tacho, true)).await,
        sender.send_request(post(&tacho, true)).await,
    );
    drop(left);
    upstream.wait_for_hang_ups(1);
    assert_has(&tacho.nth_receipt(4), json!({"outcome": "cancelled"}));

    tokio::time::sleep(Duration::from_millis(2_500)).await;
    assert!(unread.collect().await.is_err() && !sender.is_closed());
    assert_eq!(tacho.upstream("a")["in_flight"], 1);
    drop(kept);
    eventually(|| sender.is_closed().then_some(()));
}
