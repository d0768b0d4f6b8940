//! Engines that load models on demand. The interop suite has Ollama and llama.cpp; llama-swap is only scripted.

use std::sync::{Arc, Mutex};

use crate::support::*;

#[test]
fn a_request_that_makes_llama_swap_load_its_model_is_flagged_and_is_no_sample() {
    let upstream = Upstream::start();
    let running = Arc::new(Mutex::new(json!([])));
    let asked = Arc::new(Mutex::new(Vec::new()));
    let (seen, targets) = (running.clone(), asked.clone());
    upstream.answer_gets(move |received, wire| {
        targets.lock().unwrap().push(received.target.clone());
        let models = ["one", "two"].map(|id| json!({"id": id, "owned_by": "llama-swap"}));
        wire.json(200, json!({"data": models, "running": *seen.lock().unwrap()}))
    });
    upstream.answer_each(move |received, wire| {
        *running.lock().unwrap() = json!([{"model": received.json()["model"], "state": "ready"}]);
        hello(wire)
    });
    let tacho = Tacho::with_flags(&["--upstream", &upstream.url()]);
    let is_cold = |model| {
        let receipt = tacho.receipt(&tacho.chat(with(request(true), json!({"model": model}))));
        receipt["flags"].as_array().unwrap().contains(&json!("cold_load"))
    };
    assert_eq!(["one", "one", "two", "one", "one"].map(is_cold), [true, false, true, true, false]);
    assert_eq!(tacho.metric("tacho_ttft_seconds_count", &["model=\"one\""]), 2.0);
    let own_routes = ["/v1/models", "/running", "/health", "/metrics"];
    assert!(asked.lock().unwrap().iter().all(|target| own_routes.contains(&target.as_str())));
}
