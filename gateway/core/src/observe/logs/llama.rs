//! The lines of llama.cpp's server.

use regex::regex;

use super::event::{Event, Fact, ParsedLine, Step, Timed};
use super::numbers::{numbers, numbers_and_rest};
use super::report::{Buffer, BufferKind};
use super::wrapping::around;

type Parser = fn(&str) -> Option<Event>;

/// A mark that tells a line, and how to read what follows it.
const MARKED: &[(&str, Parser)] = &[
    ("load_model: loading model '", |_| Some(Event::Loading)),
    ("cancel task, id_task =", |rest| {
        task(numbers(regex!(r"^\s*(\d+)\s*$"), rest)?, Step::Cancelled)
    }),
    ("send_error: task id =", |rest| {
        task(numbers_and_rest(regex!(r"^\s*(\d+),\s*error"), rest)?.0, Step::Failed)
    }),
    ("initializing, n_slots =", |rest| {
        let ([count, context], _) =
            numbers_and_rest(regex!(r"^\s*(\d+),\s*n_ctx_slot\s*=\s*(\d+),"), rest)?;
        setup(Fact::Slots { count: count as u64, context: Some(context as u64) })
    }),
    ("initializing slots, n_slots =", |rest| {
        let ([count], _) = numbers_and_rest(regex!(r"^\s*(\d+)"), rest)?;
        setup(Fact::Slots { count: count as u64, context: None })
    }),
    (": n_ctx  ", |rest| {
        setup(Fact::Context(numbers::<1>(regex!(r"^\s*=\s*(\d+)\s*$"), rest)?[0] as u64))
    }),
    ("llama_kv_cache: size =", kv_cache),
    ("llama_kv_cache_unified: size =", kv_cache),
    ("KV self size  =", kv_cache),
    ("fitting params to device memory", |_| setup(Fact::TrialBegan)),
    ("fitting params to free memory took", |_| setup(Fact::TrialEnded)),
];

const GPU_BACK_ENDS: [&str; 9] =
    ["CUDA", "ROCm", "Vulkan", "SYCL", "Metal", "MTL", "MUSA", "CANN", "OpenCL"];

pub(super) fn read(text: &str) -> ParsedLine {
    if let Some((before, rest)) = around(text, ": id ") {
        return if before.contains(" = ") { ParsedLine::Damaged } else { of_slot(before, rest) };
    }
    for (mark, parser) in MARKED {
        if let Some((_, rest)) = around(text, mark) {
            return parser(rest).into();
        }
    }
    if let Some((before, rest)) = around(text, " buffer size =") {
        return vram(before, rest).map_or(ParsedLine::Unknown, ParsedLine::Event);
    }
    for mark in ["prompt eval time", "eval time", "draft acceptance"] {
        if let Some((before, _)) = around(text, mark) {
            return step(None, &text[before.len()..]);
        }
    }
    ParsedLine::Unknown
}

/// The uptime, from the stamp before a line's level, such as `0.04.216.023 I`, which begins with minutes.
pub(super) fn uptime_ms(text: &str) -> Option<f64> {
    let words = text.split_whitespace().take(16);
    words.clone().zip(words.skip(1)).find_map(|(stamp, level)| {
        matches!(level, "D" | "I" | "W" | "E").then_some(())?;
        let [minutes, seconds, ms] = numbers(regex!(r"^(\d+)\.(\d+)\.(\d+)\.\d+$"), stamp)?;
        Some((minutes * 60.0 + seconds) * 1000.0 + ms)
    })
}

fn of_slot(before: &str, text: &str) -> ParsedLine {
    if let Some([_, context]) = numbers(
        regex!(r"^\s*(\d+)\s*\|\s*task\s*-1\s*\|\s*new\s*slot,\s*n_ctx\s*=\s*(\d+)\s*$"),
        text,
    ) {
        return setup(Fact::SlotContext(context as u64)).into();
    }
    let is_timing = before.ends_with("print_timing");
    match numbers_and_rest(regex!(r"^\s*(\d+)\s*\|\s*task\s*(\d+)\s*\|"), text) {
        Some(([_, id], "")) if is_timing => task([id], Step::TimingsFollow).into(),
        Some(([_, id], rest)) => step(Some(id as u64), rest),
        None if is_timing => ParsedLine::Damaged,
        None => ParsedLine::Unknown,
    }
}

fn step(id: Option<u64>, text: &str) -> ParsedLine {
    let step = if let Some(rest) = text.strip_prefix("prompt eval") {
        timed(rest).map(Step::Prefilled)
    } else if let Some(rest) = text.strip_prefix("eval") {
        timed(rest).map(Step::Decoded)
    } else if let Some(rest) = text.strip_prefix("draft acceptance") {
        drafted(rest)
    } else if let Some(rest) = text.strip_prefix("processing task") {
        let is_child = numbers(regex!(r"^\s*,\s*is_child\s*=\s*(\d+)\s*$"), rest)
            .or(rest.is_empty().then_some([0.0]));
        is_child.map(|[flag]| Step::Launched { is_child: flag > 0.0 })
    } else if let Some(rest) = text.strip_prefix("stop processing") {
        numbers(regex!(r"^:\s*(?:n_tokens|n_past)\s*=\s*(\d+),\s*truncated\s*=\s*(\d+)$"), rest)
            .map(|[held, cut]| Step::Released { held: (cut == 0.0).then_some(held as u64) })
    } else if let Some(rest) = text.strip_prefix("new prompt,") {
        numbers(regex!(r"^\s*n_ctx_slot\s*=\s*\d+,\s*n_keep\s*=\s*-?\d+,\s*(?:task\.n_tokens|n_prompt_tokens)\s*=\s*(\d+)$"), rest)
            .map(|[length]| Step::PromptLength(length as u64))
    } else if let Some(rest) = text.strip_prefix("need to evaluate at least 1 token for each") {
        numbers(
            regex!(
                r"^\s*active\s*slot\s*\(n_past\s*=\s*(\d+),\s*task\.n_tokens\(\)\s*=\s*(\d+)\)\s*$"
            ),
            rest,
        )
        .map(|[_, length]| Step::PromptLength(length as u64))
    } else if text.contains("tg_3s") {
        numbers_and_rest(regex!(r"^\s*n_gen\s*=\s*(\d+),\s*tg\s*=\s*(\d+(?:[.,]\d+)?)\s*t/s,\s*tg_3s\s*=\s*(\d+(?:[.,]\d+)?)\s*t/s"), text)
            .or_else(|| numbers_and_rest(regex!(r"^\s*n_decoded\s*=\s*(\d+),\s*tg\s*=\s*(\d+(?:[.,]\d+)?)\s*t/s,\s*tg_3s\s*=\s*(\d+(?:[.,]\d+)?)\s*t/s"), text))
            .map(|([_, _, rate], _)| Step::RecentRate(rate))
    } else {
        return ParsedLine::Unknown;
    };
    step.map(|step| Event::Task(id, step)).into()
}

/// The rate that the line gives is not used: some builds divide by n, and some by n − 1.
fn timed(text: &str) -> Option<Timed> {
    let [ms, tokens] = numbers(
        regex!(
            r"^\s*time\s*=\s*(\d+(?:[.,]\d+)?)\s*ms\s*/\s*(\d+)\s*tokens\s*\(\s*[\w.,-]*\s*ms\s*per\s*token,\s*[\w.,-]*\s*tokens\s*per\s*second\)\s*$"
        ),
        text,
    )?;
    Some(Timed { tokens: tokens as u64, ms })
}

fn drafted(text: &str) -> Option<Step> {
    let text = text.strip_prefix(" rate").unwrap_or(text);
    let ([accepted, drafted], rest) = numbers_and_rest(
        regex!(r"^\s*=\s*[\w.,-]*\s*\(\s*(\d+)\s*accepted\s*/\s*(\d+)\s*generated\)"),
        text,
    )?;
    let per_round = numbers_and_rest(regex!(r"^\s*,\s*mean\s*len\s*=\s*(\d+(?:[.,]\d+)?)"), rest)
        .map(|([length], _)| length);
    let accepted = accepted as u64;
    let drafted = drafted as u64;
    (accepted <= drafted).then_some(Step::Drafted { accepted, drafted, per_round })
}

fn kv_cache(text: &str) -> Option<Event> {
    setup(Fact::KvCacheMib(
        numbers_and_rest::<1>(regex!(r"^\s*(\d+(?:[.,]\d+)?)\s*MiB"), text)?.0[0],
    ))
}

fn vram(before: &str, text: &str) -> Option<Event> {
    let mut words = before.split_whitespace().rev();
    let (holds, name) = match words.next()? {
        "model" => (BufferKind::Model, words.next()?),
        "KV" => (BufferKind::KvCache, words.next()?),
        "RS" => (BufferKind::RecurrentState, words.next()?),
        "compute" if before.contains("_compute_meta:") => {
            (BufferKind::EncoderCompute, words.next()?)
        }
        "compute" => (BufferKind::Compute, words.next()?),
        "output" => (BufferKind::Output, words.next()?),
        name => (BufferKind::Model, name),
    };
    // `CUDA_Host` is in RAM. The name is built anew, so that it cannot carry other text.
    let (name, _) =
        name.split_once('_').filter(|&(_, suffix)| suffix != "Host").unwrap_or((name, ""));
    let back_end = GPU_BACK_ENDS.into_iter().find(|back_end| name.starts_with(back_end))?;
    let device = match &name[back_end.len()..] {
        "" => back_end.into(),
        index => format!("{back_end}{}", index.parse::<u8>().ok()?),
    };
    let [mib] = numbers(regex!(r"^\s*(\d+(?:[.,]\d+)?)\s*MiB\s*$"), text)?;
    setup(Fact::Vram(Buffer { device, holds, mib }))
}

fn task([id]: [f64; 1], step: Step) -> Option<Event> {
    Some(Event::Task(Some(id as u64), step))
}

fn setup(fact: Fact) -> Option<Event> {
    Some(Event::Setup(fact))
}
