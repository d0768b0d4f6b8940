//! An engine's performance, from the bytes of its log. No text of the log is kept: it may hold prompts.

mod event;
mod halogen;
mod lines;
mod llama;
mod numbers;
pub mod pcie;
pub mod report;
mod run;
mod setup;
mod silence;
mod wrapping;

use self::event::{Event, ParsedLine};
use self::lines::Lines;
use self::report::{LineCounts, LogReport};
use self::run::Run;
use self::silence::SilenceClues;
use self::wrapping::Writer;

const MAX_RUNS: usize = 32;

#[derive(Default)]
pub struct Log {
    lines: Lines,
    history: History,
}

#[derive(Default)]
struct History {
    counts: LineCounts,
    clues: SilenceClues,
    runs: Vec<Run>,
    runs_begun: u64,
    runs_side_by_side: u64,
}

impl Log {
    /// The bytes may be cut anywhere.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.history.clues.note_bytes(bytes);
        self.lines.feed(bytes, |line| self.history.read(line));
    }

    /// At the end of a file, so that its last line is not joined to the first of the next.
    pub fn end_line(&mut self) {
        self.lines.end(|line| self.history.read(line));
    }

    pub fn lines_used(&self) -> u64 {
        self.history.counts.used
    }

    pub fn report(&self) -> LogReport {
        let History { counts, clues, runs, runs_begun, runs_side_by_side } = &self.history;
        let is_timed = runs.iter().any(Run::is_timed);
        LogReport {
            lines: *counts,
            no_timings: (!is_timed).then(|| clues.likely_cause(counts, runs)),
            restarts: runs_begun.checked_sub(1 + runs_side_by_side),
            runs_left_out: runs_begun - runs.len() as u64,
            runs: runs.iter().map(Run::report).collect(),
        }
    }
}

impl History {
    fn read(&mut self, line: Option<&str>) {
        let Some(entry) = line.and_then(wrapping::unwrap) else {
            self.counts.damaged += 1;
            return;
        };
        for text in entry.text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let reading = match halogen::read(text) {
                ParsedLine::Unknown => llama::read(text),
                reading => reading,
            };
            let count = match reading {
                ParsedLine::Event(event) => {
                    let is_used = self.apply(event, text, entry.process);
                    if is_used { &mut self.counts.used } else { &mut self.counts.damaged }
                }
                ParsedLine::Unknown => {
                    self.clues.note_line(text);
                    &mut self.counts.unknown
                }
                ParsedLine::Damaged => &mut self.counts.damaged,
            };
            *count += 1;
        }
    }

    /// False if the event belongs to a line that is missing.
    fn apply(&mut self, event: Event, text: &str, process: Option<u32>) -> bool {
        let writer = wrapping::writer(text, process);
        let uptime_ms = llama::uptime_ms(text);
        let known = self.runs.iter().rposition(|run| run.writer == writer);
        let index = match known.filter(|&index| !self.runs[index].ended_before(&event, uptime_ms)) {
            Some(index) => index,
            None if matches!(event, Event::Task(None, _)) => return false,
            None => self.begin_run(writer),
        };
        // A run that still writes was not replaced by those that began after it.
        for later in &mut self.runs[index + 1..] {
            self.runs_side_by_side += u64::from(!std::mem::replace(&mut later.is_beside, true));
        }
        self.runs[index].apply(event, uptime_ms)
    }

    fn begin_run(&mut self, writer: Writer) -> usize {
        if self.runs.len() == MAX_RUNS {
            // A loop of crashes must not push out the runs that served.
            self.runs.remove(self.runs.iter().position(|run| !run.is_timed()).unwrap_or(0));
        }
        self.runs_begun += 1;
        let mut run = Run::new(self.runs_begun, writer);
        run.is_beside = !self.runs.is_empty()
            && self.runs.iter().all(|earlier| writer.is_beside(earlier.writer));
        self.runs_side_by_side += u64::from(run.is_beside);
        self.runs.push(run);
        self.runs.len() - 1
    }
}
