//! The HTTP client of one fetch. It bounds each request in time, and keeps what the fetch's error will need.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use serde_json::Value;

use super::redact::Redactor;
use crate::Transport;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client {
    transport: Arc<dyn Transport>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    redactor: Redactor,
    last_failure: Option<String>,
}

impl Client {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self { transport, state: Arc::default() }
    }

    pub async fn send(
        &self,
        request: Request<Bytes>,
        timeout: Duration,
    ) -> Result<Response<Bytes>, String> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let no_answer = format!("{host} did not answer");
        {
            let mut state = self.state.lock();
            state.redactor.add_secrets(&request);
            // This stands if the future is dropped by an outer timeout.
            state.last_failure = Some(no_answer.clone());
        }
        let result = match tokio::time::timeout(timeout, self.transport.send(request)).await {
            Ok(result) => result.map_err(|error| format!("{host} could not be reached: {error}")),
            Err(_) => Err(no_answer),
        };
        self.state.lock().last_failure = match &result {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(describe_refusal(&host, response)),
            Err(error) => Some(error.clone()),
        };
        result
    }

    /// Why the latest request failed, if it did. The SDKs' errors often leave out the host and the service's reason.
    pub fn last_failure(&self) -> Option<String> {
        self.state.lock().last_failure.clone()
    }

    /// Makes the text one line, without any secret that was sent.
    pub fn redact(&self, text: &str) -> String {
        self.state.lock().redactor.redact(text)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Client").finish_non_exhaustive()
    }
}

fn describe_refusal(host: &str, response: &Response<Bytes>) -> String {
    let status = response.status().as_u16();
    let json: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let places = ["/error_description", "/error/message", "/message", "/Message", "/error"];
    let reason = places.iter().find_map(|place| json.pointer(place)?.as_str());
    // AWS's STS answers in XML.
    let xml_reason = || {
        Some(str::from_utf8(response.body()).ok()?.split_once("<Message>")?.1.split_once('<')?.0)
    };
    match reason.or_else(xml_reason) {
        Some(reason) => format!("{host} answered {status}: {reason}"),
        None => format!("{host} answered {status}"),
    }
}
