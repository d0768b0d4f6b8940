//! What a client has been told of a streamed response, which is enough to end it as failed.

use serde_json::json;

use crate::api::error::ApiError;
use crate::wire::json::Value;
use crate::wire::sse;

const MAX_LABEL_BYTES: usize = 1_024;

#[derive(Clone, Debug, Default)]
pub struct ResponseProgress {
    pub id: String,
    pub model: String,
    pub created_at: i64,
    pub events: u64,
}

impl ResponseProgress {
    /// Notes an upstream's event that is relayed as it is. The first one names the response.
    pub fn note(&mut self, json: &[u8]) {
        if self.events == 0 {
            let response =
                Value::object_in(json).map_or(Value::NULL, |event| event.get("response"));
            let [id, model, created_at] = response.pick(["id", "model", "created_at"]);
            let label = |value: Value<'_>| {
                let text = value.as_str().filter(|text| text.len() <= MAX_LABEL_BYTES);
                text.unwrap_or_default().into_owned()
            };
            self.id = label(id);
            self.model = label(model);
            self.created_at = created_at.as_f64().unwrap_or_default() as i64;
        }
        self.events += 1;
    }

    /// An `error` event, which the SDKs raise, and then `response.failed`, which is all that Codex reads.
    ///
    /// The request is not kept for so long, so the settings in the response are the protocol's defaults.
    pub fn failure_events(&self, error: &ApiError) -> Vec<u8> {
        let response = json!({
            "id": self.id, "object": "response", "model": self.model, "created_at": self.created_at,
            "status": "failed", "error": {"code": error.code.as_str(), "message": error.message},
            "output": [], "usage": null, "completed_at": null, "incomplete_details": null,
            "previous_response_id": null, "instructions": null, "tools": [], "tool_choice": "auto",
            "truncation": "disabled", "parallel_tool_calls": true, "text": {"format": {"type": "text"}},
            "temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0,
            "reasoning": null, "max_output_tokens": null, "max_tool_calls": null, "store": false,
            "background": false, "service_tier": "default", "metadata": {}, "safety_identifier": null,
            "prompt_cache_key": null,
        });
        let failed = json!({"type": "response.failed", "sequence_number": self.events + 1, "response": response});
        let mut events = Vec::new();
        sse::write_event(Some("error"), &error.to_response_event(self.events), &mut events);
        sse::write_event(Some("response.failed"), failed.to_string().as_bytes(), &mut events);
        events
    }
}
