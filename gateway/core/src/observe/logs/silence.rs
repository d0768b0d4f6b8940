//! Why a log has no timings.

use super::llama;
use super::report::LineCounts;
use super::run::Run;

const EMPTY: &str = "The log is empty. llama.cpp writes to standard error, so a pipe needs 2>&1, \
    and --log-disable silences it. For a unit, check its name, --user, and that you may read the journal.";
const COMPRESSED: &str = "The log is compressed. Pipe it in through zcat or zstdcat.";
const DAMAGED: &str =
    "Lines are cut, interleaved or missing. Give the whole log, as one process wrote it.";
const UNFINISHED: &str = "Requests began, but none finished generating: they are still running, \
    were cancelled, failed, or asked for embeddings.";
const IDLE: &str = "The engine started, but has served no request yet.";
const QUIET: &str = "The log is llama.cpp's, but says nothing of requests. Either it served none in \
    this part of the log, or its verbosity is too low: use -lv 3 or more.";
const FOREIGN: &str = "No line is known as llama.cpp's or halogen-flash-server's. llama.cpp writes \
    to standard error, so check that this was captured, and that it is the engine's own log.";
const OTHER_ENGINE: &str = "The log seems to be of Ollama, vLLM or SGLang, whose lines are not \
    read. Put the gateway in front of the engine to measure it.";
const DMON: &str = "This is the output of nvidia-smi dmon. Give it with --dmon.";

const SIGNS: [(&str, &str); 5] = [
    ("[GIN] ", OTHER_ENGINE),
    ("Avg generation throughput", OTHER_ENGINE),
    ("vLLM API server", OTHER_ENGINE),
    ("Decode batch", OTHER_ENGINE),
    (" rxpci ", DMON),
];

#[derive(Default)]
pub(super) struct SilenceClues {
    has_bytes: bool,
    has_llama_stamp: bool,
    wrong_input: Option<&'static str>,
}

impl SilenceClues {
    pub fn note_bytes(&mut self, bytes: &[u8]) {
        let is_first = !std::mem::replace(&mut self.has_bytes, true);
        if is_first && matches!(bytes, [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..]) {
            self.wrong_input = Some(COMPRESSED);
        }
    }

    pub fn note_line(&mut self, text: &str) {
        self.has_llama_stamp = self.has_llama_stamp || llama::uptime_ms(text).is_some();
        if !self.has_llama_stamp && self.wrong_input.is_none() {
            self.wrong_input =
                SIGNS.iter().find(|(sign, _)| text.contains(sign)).map(|&(_, advice)| advice);
        }
    }

    pub fn likely_cause(&self, counts: &LineCounts, runs: &[Run]) -> &'static str {
        match self.wrong_input {
            Some(cause) => cause,
            None if counts.damaged > 0 => DAMAGED,
            None if runs.iter().any(|run| run.has_tasks) => UNFINISHED,
            None if !runs.is_empty() => IDLE,
            None if self.has_llama_stamp => QUIET,
            None if counts.unknown > 0 => FOREIGN,
            None => EMPTY,
        }
    }
}
