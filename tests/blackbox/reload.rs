//! Reloading the configuration, and TLS on the listeners.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rcgen::{CertifiedKey, KeyPair};
use rustix::process::Signal;

use crate::connections::certificate_for;
use crate::support::*;

#[test]
fn a_reload_applies_to_new_requests_and_leaves_running_ones_as_they_began() {
    let ([a], tacho) = fleet([""], "price = { input = 1 }");
    let (gate, b) = (Gate::within_output(&a), Upstream::start());
    let mut running = tacho.client.send("POST", CHAT, request(true));
    running.read_until("Hel");

    let more = "price = { input = 2 }\n[limits]\nrequest_body = 500\n[cors]\norigins = [\"*\"]";
    let reply = tacho.reload(&fleet_config([b.url()], ["concurrency = 7"], more));
    assert_eq!(reply.json(), json!({"upstreams": 1, "models": 1}));
    assert_has(&tacho.upstream("a"), json!({"in_flight": 1, "concurrency": 7}));
    let reply = tacho.client.header("origin", "https://app.example").post(CHAT, request(false));
    assert_eq!((&tacho.receipt(&reply)["cost"], b.posts().len()), (&json!("0.00001"), 1));
    assert_eq!(reply.header("access-control-allow-origin"), Some("*"));
    tacho.chat(" ".repeat(501)).assert_error(413, "request_too_large");
    drop(gate);
    assert_has(&tacho.receipt(&running.finish()), json!({"outcome": "ok", "cost": "0.000005"}));

    let renamed = fleet_config([b.url()], [""], "").replace("\"chat\"", "\"renamed\"");
    tacho.write_config(&renamed);
    tacho.signal(Signal::HUP);
    eventually(|| (tacho.every("audit?target=config").len() == 2).then_some(()));
    assert_eq!(tacho.client.get("/v1/models").json()["data"][0]["id"], "renamed");
    assert!(tacho.cli(&["reload"]).output().unwrap().stdout.starts_with(b"Reloaded."));
}

#[test]
fn a_bad_reload_is_refused_with_the_reason_and_changes_nothing() {
    let ([a], tacho) = fleet(["concurrency = 3"], "");
    let with = |more| fleet_config([a.url()], ["concurrency = 9"], more);
    let faults = [
        (with("fallbacks = [\"chta\"]"), "line 8: no [[models]] entry is named `chta`"),
        (with("fallbacks = [\"chat\"]"), "would be tried twice"),
        (with("fallback_on = [\"eror\"]"), "did you mean `error`"),
        (with("[routing]\nretry_budget = 2"), "from 0 to 1"),
        (
            format!("currency = \"EUR\"\n{}", with("")),
            "`currency` has changed, which takes a restart",
        ),
        (with("[tls]\ncert_file = \"none.pem\"\nkey_file = \"none.pem\""), "[tls]: cannot read"),
        (
            with("[[upstreams]]\nname = \"own\"\nkind = \"builtin\"\nmodel = \"./none\""),
            "upstream 'own'",
        ),
    ];
    for (config, cause) in &faults {
        let told = tacho.reload(config).assert_error(409, "invalid_configuration");
        assert!(told.contains(cause), "{told}");
    }
    std::fs::remove_file(tacho.config_file()).unwrap();
    tacho.signal(Signal::HUP);
    eventually(|| tacho.log().contains("stay: cannot read").then_some(()));
    assert!(tacho.chat(request(true)).has_done());
    assert_eq!(tacho.upstream("a")["concurrency"], 3);
    assert_eq!(tacho.metric("tacho_reloads_total", &["refused"]), faults.len() as f64 + 1.0);
}

#[test]
fn an_engine_in_the_process_keeps_its_cache_through_a_reload() {
    let tacho = Tacho::with_config(&format!(
        "[[upstreams]]\nname = \"own\"\nkind = \"builtin\"\nmodel = {:?}\nengine = {{ threads = 1, max_sequences = 3 }}",
        tiny("qwen2")
    ));
    let asked = json!({"model": "qwen2", "prompt": (0..20).collect::<Vec<_>>(), "max_tokens": 1});
    let cached =
        || tacho.client.post("/v1/completions", &asked).json()["timings"]["cache_n"].take();
    assert_eq!(cached(), 0);
    assert_eq!(tacho.admin.post("/admin/v1/reload", "").status, 200);
    assert_eq!((cached(), tacho.upstream("own")["concurrency"].take()), (json!(16), json!(3)));
}

#[test]
fn an_engine_that_a_reload_replaces_leaves_the_metrics_to_its_successor() {
    let config = |model: &str, sequences: u8| {
        format!(
            "[[upstreams]]\nname = 'own'\nkind = 'builtin'\nmodel = {:?}\nengine = {{ threads = 1, max_sequences = {sequences} }}",
            tiny(model)
        )
    };
    let tacho = Tacho::with_config(&config("qwen2", 2));
    for (model, sequences, max_tokens) in [("qwen3", 2, 3), ("qwen3", 3, 5)] {
        assert_eq!(tacho.reload(&config(model, sequences)).status, 200);
        let asked =
            json!({"model": model, "prompt": "a", "max_tokens": max_tokens, "ignore_eos": true});
        assert_eq!(tacho.client.post("/v1/completions", asked).status, 200);
        eventually(|| {
            let metrics = tacho.admin.get("/metrics").text();
            let series =
                metrics.lines().filter(|line| line.starts_with("vllm:generation_tokens_total{"));
            matches!(series.collect::<Vec<_>>()[..], [only] if only.contains(model) && only.ends_with(&format!(" {max_tokens}"))).then_some(())
        });
    }
}

/// The answer to `GET /healthz`, if the listener has that certificate.
fn health_over_tls(
    address: SocketAddr,
    trusted: &CertifiedKey<KeyPair>,
) -> std::io::Result<String> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(trusted.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "ring is the provider that the gateway is built with")]
    let config =
        rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let session = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap());
    let mut socket = rustls::StreamOwned::new(session.unwrap(), TcpStream::connect(address)?);
    socket.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).map(|_| answer)
}

#[test]
fn certificates_reload_and_a_bad_one_leaves_the_old_in_place() {
    let [(old, _), (new, _)] = ["localhost"; 2].map(certificate_for);
    let ([a], tacho) = fleet([""], "");
    let config =
        fleet_config([a.url()], [""], "[tls]\ncert_file = \"cert.pem\"\nkey_file = \"key.pem\"");
    let install = |certificate: &str, key: &str| {
        std::fs::write(tacho.config_file().with_file_name("cert.pem"), certificate).unwrap();
        std::fs::write(tacho.config_file().with_file_name("key.pem"), key).unwrap();
        tacho.reload(&config)
    };
    let is_served = |certificate| {
        health_over_tls(tacho.client.address, certificate)
            .is_ok_and(|reply| reply.contains("200 OK"))
    };
    let (new_pem, new_key) = (new.cert.pem(), new.signing_key.serialize_pem());
    assert_eq!(install(&old.cert.pem(), &old.signing_key.serialize_pem()).status, 200);
    let faults = [
        (&*new_pem, &*old.signing_key.serialize_pem(), "is not the key of the first certificate"),
        (&new_pem[..200], &new_key, "holds no whole PEM certificate"),
        (&new_pem, &new_key[..100], "holds no PEM private key"),
    ];
    for (certificate, key, cause) in faults {
        let told = install(certificate, key).assert_error(409, "invalid_configuration");
        assert!(told.contains(cause) && is_served(&old), "{told}");
    }
    assert_eq!(
        install(&format!("\u{feff}{}", new_pem.replace('\n', "\r\n")), &new_key).status,
        200
    );
    assert_eq!((is_served(&new), is_served(&old)), (true, false));

    let admin = "[admin]\ntls = { cert_file = \"cert.pem\", key_file = \"key.pem\" }";
    assert_eq!(tacho.reload(&fleet_config([a.url()], [""], admin)).status, 200);
    assert!(
        health_over_tls(tacho.admin.address, &new).is_ok() && tacho.chat(request(true)).has_done()
    );
}

#[test]
fn a_file_that_has_been_emptied_is_refused() {
    let (_upstream, tacho) = rig("compatible", "");
    assert!(tacho.reload("").assert_error(409, "invalid_configuration").contains("no upstreams"));
    assert_eq!(tacho.chat(request(false)).status, 200);
}

#[test]
fn an_upstream_with_a_new_address_or_key_starts_with_a_clean_record() {
    let (failing, other) = (Upstream::start(), Upstream::start());
    failing.answer(|wire| refuse(wire, 500, "down"));
    let file = |url: String, key: &str| {
        config(&url, "compatible", &format!("{key}\n[routing]\neject_after = 1\neject_for = '1h'"))
    };
    let tacho = Tacho::with_config(&file(failing.url(), ""));
    for (next, state) in [
        (file(failing.url(), ""), "ejected"),
        (file(failing.url(), "api_key_env = 'ENGINE_KEY'"), "up"),
        (file(other.url(), "api_key_env = 'ENGINE_KEY'"), "up"),
    ] {
        assert_eq!(tacho.chat(request(false)).status, 502);
        assert_eq!(tacho.upstream("engine")["state"], "ejected");
        assert_eq!(tacho.reload(&next).status, 200);
        assert_eq!(tacho.upstream("engine")["state"], state);
    }
}
