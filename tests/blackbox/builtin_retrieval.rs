//! The built-in engine's embeddings and rankings, through the gateway.

use crate::support::*;

const DOCUMENTS: [&str; 3] = ["a b", "c", "d e f"];

/// The models have names of the operator's, which the engines do not know.
fn retrieval() -> Tacho {
    let models = "[[models]]\nname = 'embed'\nupstreams = ['a']\nprice = { input = 2, output = 0 }\n\
                  [[models]]\nname = 'rerank'\nupstreams = ['b']\nprice = { input = 3, output = 0 }";
    let upstreams = builtin_upstream("a", &tiny("families/bert"), "")
        + &builtin_upstream("b", &tiny("families/bert-reranker"), "");
    Tacho::with_config(&(upstreams + models))
}

/// Asserts that the receipt has these input tokens, at `rate` for a million.
#[track_caller]
fn assert_charged(tacho: &Tacho, reply: &Reply, tokens: &Value, rate: f64) {
    let receipt = tacho.receipt(reply);
    assert_has(&receipt, json!({"outcome": "ok", "tokens": {"input": tokens, "source": "usage"}}));
    let cost: f64 = receipt["cost"].as_str().unwrap().parse().unwrap();
    assert!(
        cost > 0.0 && (cost - tokens.as_f64().unwrap() * rate / 1e6).abs() < 1e-12,
        "{receipt}"
    );
}

#[test]
fn embeddings_are_counted_and_priced_in_either_api() {
    let tacho = retrieval();
    let body = json!({"model": "embed", "input": DOCUMENTS});
    let ollama = tacho.client.post("/api/embed", &body);
    let openai = tacho.client.post("/v1/embeddings", &body);

    let tokens = &openai.json()["usage"]["prompt_tokens"];
    assert_charged(&tacho, &openai, tokens, 2.0);
    assert_charged(&tacho, &ollama, tokens, 2.0);
    assert_eq!(ollama.json()["embeddings"][2], openai.json()["data"][2]["embedding"]);
    assert_eq!(ollama.json()["embeddings"][2].as_array().unwrap().len(), 32);
    let load_ms = tacho.receipt(&ollama)["attempts"][0]["load_ms"].as_f64().unwrap();
    assert_between(&ollama.json()["load_duration"], load_ms * 1e6 - 1.0, load_ms * 1e6 + 1.0);
    assert_eq!(tacho.receipt(&openai)["flags"], json!([]));
}

#[test]
fn rankings_are_counted_and_priced_in_either_api() {
    let tacho = retrieval();
    let body = json!({"model": "rerank", "query": "a", "documents": DOCUMENTS, "top_n": 2});
    let [jina, cohere] = ["/v1/rerank", "/v2/rerank"].map(|path| tacho.client.post(path, &body));

    let tokens = &jina.json()["usage"]["prompt_tokens"];
    assert_charged(&tacho, &jina, tokens, 3.0);
    assert_charged(&tacho, &cohere, tokens, 3.0);
    assert_eq!(cohere.json()["results"], jina.json()["results"]);
    assert_eq!(cohere.json()["results"].as_array().unwrap().len(), 2);
}

#[test]
fn each_model_is_listed_with_what_it_can_do() {
    let tacho = retrieval();
    assert_has(
        &tacho.client.get("/v1/models").json(),
        json!({"data": [
            {"id": "embed", "capabilities": ["embeddings"], "context_window": 128},
            {"id": "rerank", "capabilities": ["rerank"], "context_window": 128},
        ]}),
    );
    assert_has(
        &tacho.client.get("/api/tags").json(),
        json!({"models": [{"name": "embed", "capabilities": ["embedding"]}]}),
    );

    let alone = EngineAlone::start(&["--model", &tiny("families/bert")]);
    let tacho = Tacho::with_flags(&["--upstream", &format!("http://{}", alone.client.address)]);
    assert_eq!(tacho.client.get("/v1/models/bert").json()["capabilities"], json!(["embeddings"]));
    assert!(tacho.banner.contains("/v1/embeddings \\"), "{}", tacho.banner);
}

#[test]
fn a_long_input_or_a_route_that_the_model_lacks_is_the_client_s_error() {
    let tacho = retrieval();
    let long = "a ".repeat(200);
    let ranking = json!({"model": "rerank", "query": "a", "documents": ["b", long]});
    for (path, body) in [
        ("/v1/embeddings", json!({"model": "embed", "input": ["b", long]})),
        ("/api/embed", json!({"model": "embed", "input": long})),
        ("/v1/rerank", ranking.clone()),
        ("/v2/rerank", ranking),
    ] {
        let reply = tacho.client.post(path, body);
        assert!(reply.status == 400 && reply.text().contains("128 tokens"), "{}", reply.text());
    }
    let chat = tacho.chat(with(request(false), json!({"model": "embed"})));
    assert!(chat.assert_error(400, "unsupported_parameter").contains("/v1/embeddings"));
    for upstream in ["a", "b"] {
        assert_has(&tacho.upstream(upstream), json!({"state": "up", "last_error": null}));
    }
}
