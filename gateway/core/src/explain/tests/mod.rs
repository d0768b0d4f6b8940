mod cache;
mod reports;
mod stalls;

use serde_json::{Value, json};

use crate::meter::id::RequestId;
use crate::meter::receipt::Receipt;
use crate::meter::time::Timestamp;

fn id(number: u32) -> RequestId {
    RequestId::new(Timestamp::from_unix_us(number.into()), 0)
}

/// A request of 1,000 input and 100 output tokens to the upstream `gpu`, with `more` in place of its members.
fn receipt(start_ms: i64, ttft_ms: f64, total_ms: f64, more: Value) -> Receipt {
    let mut receipt = json!({
        "id": id(0), "started_at": Timestamp::from_unix_us(start_ms * 1000), "tenant": "acme", "key_id": "key", "tags": {},
        "model": "chat", "served_model": "chat", "upstream": "gpu", "route": "/v1/chat/completions", "stream": true,
        "outcome": "ok", "attempts": [{"upstream": "gpu", "reason": "only", "in_flight": 0, "ms": total_ms}],
        "tokens": {"input": 1_000, "cached_input": 0, "output": 100, "source": "usage"},
        "latency": {"ttft_ms": ttft_ms, "ttft_source": "gateway", "total_ms": total_ms, "itl_ms": {"mean": (total_ms - ttft_ms) / 99.0}},
        "speed": {}, "engine": {}, "flags": [],
    });
    receipt.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    serde_json::from_value(receipt).unwrap()
}
