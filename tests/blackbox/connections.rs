//! Connections to upstreams: pooling, TLS, and the choice among several.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rcgen::{CertifiedKey, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use tempfile::NamedTempFile;

use crate::support::*;

pub fn certificate_for(name: &str) -> (CertifiedKey<KeyPair>, NamedTempFile) {
    let certified = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(certified.cert.pem().as_bytes()).unwrap();
    (certified, file)
}

pub fn secure_upstream(certified: &CertifiedKey<KeyPair>) -> Upstream {
    let key = PrivateKeyDer::Pkcs8(certified.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the provider that the gateway is built with")]
    let config = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![certified.cert.der().clone()], key);
    Upstream::on(reserved_port().0, Some(config.unwrap()))
}

pub fn trusting(roots: NamedTempFile, url: &str, settings: &str) -> Tacho {
    let roots = Arc::new(roots);
    let adjust = move |command: &mut std::process::Command| {
        _ = command.env("SSL_CERT_FILE", roots.path()).env_remove("SSL_CERT_DIR")
    };
    Tacho::with_config_and(&config(url, "compatible", settings), adjust)
}

/// A gateway that does not depend on this machine having certificates.
pub fn trusting_nobody_in_particular(url: &str, settings: &str) -> Tacho {
    trusting(certificate_for("nobody.example").1, url, settings)
}

#[test]
fn https_works_with_the_system_s_roots_or_the_upstream_s_own() {
    let (certified, roots) = certificate_for("localhost");
    let upstream = secure_upstream(&certified);
    let url = format!("https://localhost:{}", upstream.address.port());
    let by_file = trusting_nobody_in_particular(&url, &format!("ca_file = {:?}", roots.path()));
    for tacho in [by_file, trusting(roots, &url, "")] {
        assert!(tacho.chat(request(true)).has_done());
        sleep_ms(50);
        assert_eq!(tacho.chat(request(false)).json()["choices"][0]["message"]["content"], "Hello");
        assert_eq!(upstream.last_post().earlier_on_connection, 1);
    }
}

#[test]
fn a_certificate_that_is_untrusted_or_for_another_name_is_refused() {
    let (certified, roots) = certificate_for("other.example");
    let upstream = secure_upstream(&certified);
    let url = format!("https://{}", upstream.address);
    for tacho in [trusting_nobody_in_particular(&url, ""), trusting(roots, &url, "")] {
        assert!(
            tacho
                .chat(request(false))
                .assert_error(502, "upstream_unreachable")
                .contains("certificate")
        );
    }
    assert!(upstream.posts().is_empty());
}

#[test]
fn a_connection_that_cannot_be_made_in_time_gives_504() {
    let (socket, address) = reserved_port();
    socket.listen(8).unwrap();
    let tacho = trusting_nobody_in_particular(
        &format!("https://{address}"),
        "timeouts = { connect = \"200ms\" }",
    );
    tacho.chat(request(true)).assert_error(504, "connect_timeout");
}

#[test]
fn connections_are_reused_until_they_have_been_idle_too_long() {
    let (upstream, tacho) = rig("compatible", "timeouts = { pool_idle = \"700ms\" }");
    for (pause, earlier) in [(0, 0), (50, 1), (50, 2), (900, 0)] {
        sleep_ms(pause);
        assert_eq!(tacho.chat(request(earlier == 1)).status, 200);
        assert_eq!(upstream.last_post().earlier_on_connection, earlier);
    }
}

#[test]
fn a_reused_connection_that_dies_unanswered_is_retried_once_and_on_the_record() {
    let (upstream, tacho) = rig("compatible", "");
    let on_reuse = |fault: fn(&mut Wire)| {
        upstream.answer(hello);
        tacho.chat(request(false));
        sleep_ms(50);
        upstream.answer_each(move |received, wire| {
            if received.earlier_on_connection == 0 { hello(wire) } else { fault(wire) }
        });
        tacho.receipt(&tacho.chat(request(true)))
    };
    let attempts =
        json!([{"reason": "only", "status": null}, {"reason": "stale_connection", "status": 200}]);
    assert_has(&on_reuse(Wire::cut), json!({"outcome": "ok", "attempts": attempts}));
    assert_has(
        &on_reuse(|wire| wire.raw("HTTP/1.1 2").cut()),
        json!({"attempts": [{"reason": "only", "error": "upstream_stream_cut"}, {"reason": "retry"}]}),
    );
}

#[test]
fn an_upstream_may_close_after_every_stream_without_saying_so() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| {
        hello(wire);
        wire.cut();
    });
    assert!((0..50).all(|_| tacho.chat(request(true)).has_done()));
}

/// Nagle's algorithm meeting a delayed ACK holds every exchange for 40 ms, so even the best is slow.
#[test]
fn short_streams_have_no_floor_of_forty_milliseconds() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| {
        wire.event(text("a"))
            .pause(1)
            .event(text("b"))
            .pause(1)
            .events([finish(), usage(5, 2)])
            .done()
    });
    let bytes = tacho.client.bytes("POST", CHAT, &request(true).to_string());
    let mut call = tacho.client.try_raw(b"").unwrap();
    let mut time_one = |_| {
        let started = Instant::now();
        call.socket().write_all(&bytes).unwrap();
        assert!(call.try_finish().unwrap().has_done());
        started.elapsed()
    };
    // A new connection is acknowledged at once for a while, which would hide the floor.
    let times: Vec<_> = (0..60).map(&mut time_one).collect();
    assert!(times[30..].iter().min() < Some(&Duration::from_millis(40)), "{times:?}");
}

fn pool_of(urls: [String; 2], targets: &str) -> Tacho {
    let upstream = |(name, url)| {
        format!("[[upstreams]]\nname = \"{name}\"\nurl = \"{url}\"\nkind = \"compatible\"\n")
    };
    let upstreams: String = ["a", "b"].into_iter().zip(urls).map(upstream).collect();
    Tacho::with_config(&format!("{upstreams}[[models]]\nname = \"chat\"\nupstreams = {targets}\n"))
}

#[test]
fn a_model_s_upstreams_share_its_requests_by_weight_and_by_load() {
    let (a, b) = (Upstream::start(), Upstream::start());
    let tacho = pool_of([a.url(), b.url()], r#"[{ name = "a", weight = 3 }, "b"]"#);
    (0..8).for_each(|_| assert_eq!(tacho.chat(request(false)).status, 200));
    assert_eq!((a.posts().len(), b.posts().len()), (6, 2));

    a.answer(Wire::stall);
    let _busy = tacho.client.send("POST", CHAT, request(false));
    a.wait_for_posts(7);
    (0..4).for_each(|_| assert_eq!(tacho.receipt(&tacho.chat(request(false)))["upstream"], "b"));
}

#[test]
fn an_upstream_that_cannot_be_reached_passes_its_request_to_the_next() {
    let ((_reserved, down), up) = (reserved_port(), Upstream::start());
    let targets =
        r#"["a", { name = "b", upstream_model = "other", price = { input = 1, output = 1 } }]"#;
    let tacho = pool_of([format!("http://{down}"), up.url()], targets);
    let attempts = json!([{"upstream": "a", "status": null}, {"upstream": "b", "reason": "failover", "status": 200}]);
    assert_has(
        &tacho.receipt(&tacho.chat(request(true))),
        json!({"upstream": "b", "attempts": attempts, "cost": "0.000007"}),
    );
    assert_eq!(up.last_post().json()["model"], "other");
}

#[test]
fn requests_sent_back_to_back_on_one_connection_are_all_answered() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(|wire| hello(wire.pause(50)));
    let bytes = tacho.client.bytes("POST", CHAT, &request(false).to_string());
    let mut call = tacho.client.try_raw(&bytes.repeat(2)).unwrap();
    upstream.wait_for_posts(1);
    call.socket().write_all(&bytes).unwrap();
    assert_eq!([(); 3].map(|()| call.try_finish().unwrap().status), [200; 3]);
}
