//! Makes one request of an upstream, and measures it as any other is.

use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::json;

use super::probe::failure;
use super::{Answer, Upstream};
use crate::meter::{Clock, Meter, Reading};
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::plan::Plan;
use crate::protocol::reader::Reader;
use crate::protocol::request::Request;
use crate::protocol::route::Route;
use crate::protocol::sse::Framer;

const MAX_EVENT_BYTES: usize = 4 << 20;
const MAX_REPLY_BYTES: usize = 64 << 20;

/// Each is one token in the usual vocabularies.
const WORDS: [&str; 16] = [
    "river", "stone", "winter", "horse", "garden", "letter", "market", "window", "bridge",
    "island", "doctor", "silver", "forest", "summer", "village", "music",
];

#[derive(Clone, Copy)]
pub struct Workload {
    /// Words are drawn by chance, so that no cache has the prompt.
    pub prompt_words: u32,
    pub max_tokens: u32,
}

pub struct Measured {
    pub reading: Reading,
    pub clock: Clock,
}

impl Upstream {
    pub async fn measure(&self, model: &str, workload: Workload) -> Result<Measured, ApiError> {
        let dialect = match self.known_dialect() {
            Some(dialect) => dialect,
            None => self.detect_dialect().await?,
        };
        let route = self.wire_for(Route::Chat);
        let cap: &str =
            if route == Route::Chat { dialect.chat_caps[0].into() } else { "max_tokens" };
        let messages = json!([{"role": "user", "content": prompt(workload.prompt_words)}]);
        let body =
            json!({"model": model, "messages": messages, "stream": true, cap: workload.max_tokens});
        let request = Request::inspect(route, Bytes::from(body.to_string()), 8)?;
        let plan = Plan::new(&request, model, dialect, self.config.liberties, None)?;
        let mut meter = Meter::new((&request).into(), dialect.on(route));

        let (connection, stake) = (self.connect().await?, self.stake());
        let started = Instant::now();
        let call = async {
            let sent = connection.send(self.request(route, HeaderMap::new(), plan.body)).await;
            let answer =
                sent.map_err(|error| self.cut(format_args!("did not answer: {}", error.cause)))?;
            self.follow(answer, Reader::new(route.protocol()), &mut meter).await
        };
        let limit = self.config.timeouts.total.unwrap_or(self.config.timeouts.first_token);
        let outcome = tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
            Err(self.error(Code::TotalTimeout, format_args!("did not finish within {limit:?}")))
        });
        let clock = Clock { started, sent: started, ended: Instant::now() };
        let reading =
            meter.complete(clock).filter(|it| outcome.is_ok() && it.speed.method.is_some());
        stake.settle(
            reading
                .as_ref()
                .map_or_else(|| meter.partial(clock).tokens.output, |it| it.tokens.output),
        );
        outcome?;
        let problem = "gave no valid count of generated tokens, in 'usage' or in 'timings', so there is no figure";
        Ok(Measured {
            reading: reading.ok_or_else(|| self.error(Code::InvalidTokenCount, problem))?,
            clock,
        })
    }

    async fn follow(
        &self,
        mut answer: Answer,
        mut reader: Reader,
        meter: &mut Meter,
    ) -> Result<(), ApiError> {
        if !answer.status.is_success() {
            let report = answer.body.collect(MAX_EVENT_BYTES).await.unwrap_or_default();
            return Err(failure(self, answer.status.as_str(), &report));
        }
        let too_large = || self.error(Code::UpstreamReplyTooLarge, "sent too much");
        let (mut framer, mut room) = (Framer::new(MAX_EVENT_BYTES), MAX_REPLY_BYTES);
        loop {
            let bytes = answer.body.next().await.map_err(|error| self.cut(error))?;
            let arrived = Instant::now();
            // The last event may lack its blank line.
            let piece = bytes.as_deref().unwrap_or(b"\n\n");
            room = room.checked_sub(piece.len()).ok_or_else(too_large)?;
            framer.push(piece);
            while let Some(frame) = framer.next_frame().map_err(|_| too_large())? {
                let Some(data) = frame.data() else { continue };
                if data.trim_ascii() == b"[DONE]" {
                    return self.require_finish(meter, true);
                }
                let invalid =
                    |_| self.error(Code::UpstreamInvalidResponse, "sent an event that is not JSON");
                let event = reader.event(&data).map_err(invalid)?;
                if event.error.is_some() {
                    return Err(failure(self, "an error", &data));
                }
                meter.observe_chunk(&event, arrived);
            }
            if bytes.is_none() {
                return self.require_finish(meter, false);
            }
        }
    }

    fn require_finish(&self, meter: &Meter, saw_done: bool) -> Result<(), ApiError> {
        let cut = || self.cut("ended its stream before its finish reason");
        meter.is_finished(saw_done).then_some(()).ok_or_else(cut)
    }

    fn cut(&self, how: impl std::fmt::Display) -> ApiError {
        self.error(Code::UpstreamStreamCut, how)
    }
}

fn prompt(words: u32) -> String {
    let drawn = Vec::from_iter((0..words).map(|_| WORDS[rand::random::<usize>() % WORDS.len()]));
    format!("{}\n\nWrite a long story that uses some of those words.", drawn.join(" "))
}
