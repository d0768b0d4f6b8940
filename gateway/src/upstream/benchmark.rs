//! Makes one request of an upstream, and measures it as any other is.

use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::{Clock, Reading};

use super::Upstream;
use super::own_call::OwnCall;
use crate::clock;

/// Each word is one token in the usual vocabularies.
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

impl Workload {
    pub const USUAL_TOKENS: u32 = 128;
    pub const MOST_TOKENS: u32 = 4_096;
}

pub struct Measured {
    pub reading: Reading,
    pub clock: Clock,
}

impl Upstream {
    pub async fn measure(&self, model: &str, workload: Workload) -> Result<Measured, ApiError> {
        let dialect = self.dialect().await?;
        let (route, mut body) =
            self.chat_of(dialect, model, &prompt(workload.prompt_words), workload.max_tokens);
        body["stream"] = true.into();
        let mut call = OwnCall::new(self, dialect, route, &body)?;

        let _lease = self.load_model().await?;
        let connection = self.connect().await?;
        let token_tally = self.token_tally();
        let started = clock::now();
        let limit = self.config.timeouts.total.unwrap_or(self.config.timeouts.first_token);
        let outcome = match tokio::time::timeout(limit, call.run(connection, |_, _| {})).await {
            Ok(Ok(())) if !call.meter.is_finished(call.saw_done) => {
                Err(self
                    .error(Code::UpstreamStreamCut, "ended its stream before its finish reason"))
            }
            Ok(outcome) => outcome,
            Err(_) => {
                Err(self.error(Code::TotalTimeout, format_args!("did not finish within {limit:?}")))
            }
        };
        let meter = call.meter;
        let clock = Clock { started, sent: started, ended: clock::now() };
        let reading = meter
            .complete(clock)
            .filter(|reading| outcome.is_ok() && reading.speed.method.is_some());
        token_tally.settle(
            reading.as_ref().map_or_else(
                || meter.partial(clock).tokens.output,
                |reading| reading.tokens.output,
            ),
        );
        outcome?;
        let problem = "gave no valid count of generated tokens, in 'usage' or in 'timings', so there is no figure";
        Ok(Measured {
            reading: reading.ok_or_else(|| self.error(Code::InvalidTokenCount, problem))?,
            clock,
        })
    }
}

fn prompt(words: u32) -> String {
    let drawn =
        (0..words).map(|_| WORDS[rand::random::<usize>() % WORDS.len()]).collect::<Vec<_>>();
    format!("{}\n\nWrite a long story that uses some of those words.", drawn.join(" "))
}
