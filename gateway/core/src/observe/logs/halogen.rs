//! The lines of halogen-flash-server.

use regex::regex;

use super::event::{Event, ParsedLine, Request, Timed};
use super::numbers::numbers_and_rest;
use super::wrapping::around;

pub(super) fn read(text: &str) -> ParsedLine {
    match around(text, "serve_api: ") {
        Some((_, rest)) if rest.contains("serve_api:") => ParsedLine::Damaged,
        Some((_, rest)) if rest.contains(" tok in") => request(rest).map(Event::Request).into(),
        _ if around(text, "Started server process [").is_some() => {
            ParsedLine::Event(Event::Started)
        }
        _ => ParsedLine::Unknown,
    }
}

/// Which fields stand between the bars depends on the release, and on how the request was decoded.
fn request(text: &str) -> Option<Request> {
    let timed = |tokens: f64, seconds: f64| Timed { tokens: tokens as u64, ms: seconds * 1000.0 };
    let ([output, decode_s], rest) = numbers_and_rest(
        regex!(r"^\s*[\w.,-]+\s+(\d+)\s*tok\s*in\s*(\d+(?:[.,]\d+)?)s\s*="),
        text,
    )?;
    let mut fields = rest.split('|');
    let rounds = fields.clone().find_map(|field| {
        numbers_and_rest(regex!(r"^\s*(\d+)\s*rounds,\s*commit\s*(\d+(?:[.,]\d+)?)/round"), field)
    });
    let ([prompt], rest) =
        fields.find_map(|field| numbers_and_rest(regex!(r"^\s*prompt\s*(\d+)"), field))?;
    let (cached, rest) = match numbers_and_rest(regex!(r"^\s*\(\s*(\d+)\s*cached"), rest) {
        Some(([cached], rest)) => (cached, rest.split_once(')')?.1),
        None => (0.0, rest),
    };
    let ([prefill_s], _) = numbers_and_rest(regex!(r"^\s*,\s*prefill\s*(\d+(?:[.,]\d+)?)s"), rest)?;
    (cached <= prompt).then(|| Request {
        prefill: timed(prompt - cached, prefill_s),
        cached: cached as u64,
        decode: timed(output, decode_s),
        per_round: rounds.filter(|([count, _], _)| *count > 0.0).map(|([_, tokens], _)| tokens),
    })
}
