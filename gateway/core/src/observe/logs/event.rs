//! What a line can say.

use super::report::Buffer;

pub(super) enum ParsedLine {
    Event(Event),
    Unknown,
    /// The line begins as a line that is known, and does not go on as one.
    Damaged,
}

pub(super) enum Event {
    /// A web server has started, which tells nothing of the engine behind it.
    Started,
    Loading,
    Setup(Fact),
    /// Older builds of llama.cpp name the task once, in a line above its timings.
    Task(Option<u64>, Step),
    /// All of a request in one line, as halogen-flash-server has it.
    Request(Request),
}

pub(super) enum Fact {
    Slots { count: u64, context: Option<u64> },
    SlotContext(u64),
    Context(u64),
    KvCacheMib(f64),
    Vram(Buffer),
    TrialBegan,
    TrialEnded,
}

pub(super) enum Step {
    Launched {
        is_child: bool,
    },
    PromptLength(u64),
    TimingsFollow,
    Prefilled(Timed),
    Decoded(Timed),
    Drafted {
        accepted: u64,
        drafted: u64,
        per_round: Option<f64>,
    },
    RecentRate(f64),
    /// `held` is the number of tokens in the slot, unless some were dropped to make room.
    Released {
        held: Option<u64>,
    },
    Cancelled,
    Failed,
}

pub(super) struct Request {
    pub prefill: Timed,
    pub cached: u64,
    pub decode: Timed,
    pub per_round: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Timed {
    pub tokens: u64,
    pub ms: f64,
}

impl From<Option<Event>> for ParsedLine {
    fn from(event: Option<Event>) -> ParsedLine {
        event.map_or(ParsedLine::Damaged, ParsedLine::Event)
    }
}
