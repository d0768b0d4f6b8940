//! Which upstreams are reached through an outbound proxy. Real proxies are in the interop suite.

use serde_json::json;

use crate::management::failure;
use crate::support::*;

const CREDENTIALS: &str = "Basic dXNlcjpwQHNzLW1hcmtlcg==";

/// A scripted upstream stands in for a proxy that forwards plain HTTP: it answers in the engine's place.
fn url_of(proxy: &Upstream) -> String {
    format!("http://user:p%40ss-marker@{}", proxy.address)
}

/// The engine's URL with a name that resolves to loopback without looking like it. Loopback itself is never proxied.
fn named_url(engine: &Upstream) -> String {
    format!("http://127.1:{}", engine.address.port())
}

fn with_variables(config: &str, variables: Vec<(&'static str, String)>) -> Tacho {
    Tacho::with_config_and(config, move |command| _ = command.envs(variables.clone()))
}

#[test]
fn an_external_upstream_follows_the_environment_and_one_s_own_does_not() {
    let (engine, proxy) = (Upstream::start(), Upstream::start());
    let named = format!("proxy = '{}'", url_of(&proxy));
    let url = named_url(&engine);
    for (url, settings, exceptions, is_proxied) in [
        (&url, "external = false", "", false),
        (&url, "external = true", "", true),
        (&url, "external = true", "127.1", false),
        (&engine.url(), "external = true", "", false),
        (&url, "external = true\nproxy = 'none'", "", false),
        (&url, &named, "127.1", true),
    ] {
        let variables = vec![("HTTP_PROXY", url_of(&proxy)), ("NO_PROXY", exceptions.into())];
        let tacho = with_variables(&config(url, "vllm", settings), variables);
        let before = (engine.posts().len(), proxy.posts().len());
        assert_eq!(tacho.chat(request(true)).status, 200);
        let calls = (engine.posts().len() - before.0, proxy.posts().len() - before.1);
        assert_eq!(calls, if is_proxied { (0, 1) } else { (1, 0) }, "{settings}");
    }
    for call in proxy.posts() {
        assert_eq!(call.target, format!("{url}{CHAT}"));
        assert_eq!(call.header("host"), url.strip_prefix("http://"));
        assert_eq!(call.header("proxy-authorization"), Some(CREDENTIALS));
    }
    assert!(engine.posts().iter().all(|call| call.header("proxy-authorization").is_none()));
}

#[test]
fn a_proxy_that_fails_is_named_and_its_password_is_not() {
    let (engine, proxy) = (Upstream::start(), Upstream::start());
    proxy.answer(|wire| wire.whole(407, "", ""));
    let (_closed, nobody) = reserved_port();
    for (url, expected) in [
        (url_of(&proxy), format!("the proxy {} wants other credentials", proxy.address)),
        (format!("http://user:marker@{nobody}"), format!("the proxy {nobody} failed")),
        (format!("http://user:p@marker@{nobody}"), format!("the proxy {nobody} failed")),
        ("ftp://user:marker@127.0.0.1:9".into(), "HTTP_PROXY: expected a proxy's URL".into()),
    ] {
        let config = config(&named_url(&engine), "vllm", "external = true");
        let mut tacho = with_variables(&config, vec![("HTTP_PROXY", url)]);
        let reply = tacho.chat(request(false));
        let told = reply.json().to_string();
        assert!(reply.status >= 502 && told.contains(&expected), "{told}");
        assert_has(&tacho.receipt(&reply), json!({"outcome": "failed"}));
        tacho.terminate();
        assert!(!told.contains("marker") && !tacho.log().contains("marker"));
    }
    assert!(engine.posts().is_empty());
}

#[test]
fn a_wrong_proxy_in_the_file_is_an_error_that_does_not_repeat_it() {
    for wrong in ["nonne", "ftp://user:marker@127.0.0.1", "http://user:mar/ker@127.0.0.1"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config("http://127.0.0.1:9", "vllm", &format!("proxy = '{wrong}'")))
            .unwrap();
        let told = failure(command().args(["check", "--config"]).arg(file.path()));
        assert!(
            told.contains("`proxy`: expected a proxy's URL") && !told.contains("user:"),
            "{told}"
        );
    }
}
