//! The lines of llama.cpp's server.

use super::event::{Event, Fact, Reading, Step, Timed};
use super::pattern::{start, whole};
use super::report::{Buffer, Holds};
use super::wrapping::around;

type Parser = fn(&str) -> Option<Event>;

/// A mark that tells a line, and how to read what follows it.
const MARKED: &[(&str, Parser)] = &[
    ("load_model: loading model '", |_| Some(Event::Loading)),
    ("cancel task, id_task =", |rest| task(whole(rest, "%")?, Step::Cancelled)),
    ("send_error: task id =", |rest| task(start(rest, "%, error")?.0, Step::Failed)),
    ("initializing, n_slots =", |rest| {
        let ([count, context], _) = start(rest, "%, n_ctx_slot = %,")?;
        setup(Fact::Slots { count: count as u64, context: Some(context as u64) })
    }),
    ("initializing slots, n_slots =", |rest| {
        let ([count], _) = start(rest, "%")?;
        setup(Fact::Slots { count: count as u64, context: None })
    }),
    (": n_ctx  ", |rest| setup(Fact::Context(whole::<1>(rest, "= %")?[0] as u64))),
    ("llama_kv_cache: size =", kv_cache),
    ("llama_kv_cache_unified: size =", kv_cache),
    ("KV self size  =", kv_cache),
    ("fitting params to device memory", |_| setup(Fact::TrialBegan)),
    ("fitting params to free memory took", |_| setup(Fact::TrialEnded)),
];

const GPU_BACK_ENDS: [&str; 9] =
    ["CUDA", "ROCm", "Vulkan", "SYCL", "Metal", "MTL", "MUSA", "CANN", "OpenCL"];

pub(super) fn read(text: &str) -> Reading {
    if let Some((before, rest)) = around(text, ": id ") {
        return if before.contains(" = ") { Reading::Damaged } else { of_slot(before, rest) };
    }
    for (mark, parser) in MARKED {
        if let Some((_, rest)) = around(text, mark) {
            return parser(rest).into();
        }
    }
    if let Some((before, rest)) = around(text, " buffer size =") {
        return vram(before, rest).map_or(Reading::Unknown, Reading::Event);
    }
    for mark in ["prompt eval time", "eval time", "draft acceptance"] {
        if let Some((before, _)) = around(text, mark) {
            return step(None, &text[before.len()..]);
        }
    }
    Reading::Unknown
}

/// From the stamp before a line's level, such as `0.04.216.023 I`, which begins with minutes.
pub(super) fn uptime_ms(text: &str) -> Option<f64> {
    let words = text.split_whitespace().take(16);
    words.clone().zip(words.skip(1)).find_map(|(stamp, level)| {
        matches!(level, "D" | "I" | "W" | "E").then_some(())?;
        let [minutes, seconds, ms, _] = whole(stamp, "%.%.%.%")?;
        Some((minutes * 60.0 + seconds) * 1000.0 + ms)
    })
}

fn of_slot(before: &str, text: &str) -> Reading {
    if let Some([_, context]) = whole(text, "% | task -1 | new slot, n_ctx = %") {
        return setup(Fact::SlotContext(context as u64)).into();
    }
    let is_timing = before.ends_with("print_timing");
    match start(text, "% | task % |") {
        Some(([_, id], "")) if is_timing => task([id], Step::TimingsFollow).into(),
        Some(([_, id], rest)) => step(Some(id as u64), rest),
        None if is_timing => Reading::Damaged,
        None => Reading::Unknown,
    }
}

fn step(id: Option<u64>, text: &str) -> Reading {
    let step = if let Some(rest) = text.strip_prefix("prompt eval") {
        timed(rest).map(Step::Prefilled)
    } else if let Some(rest) = text.strip_prefix("eval") {
        timed(rest).map(Step::Decoded)
    } else if let Some(rest) = text.strip_prefix("draft acceptance") {
        drafted(rest)
    } else if let Some(rest) = text.strip_prefix("processing task") {
        let is_child = whole(rest, ", is_child = %").or(rest.is_empty().then_some([0.0]));
        is_child.map(|[it]| Step::Launched { is_child: it > 0.0 })
    } else if let Some(rest) = text.strip_prefix("stop processing") {
        whole(rest, ": n_tokens = %, truncated = %")
            .or_else(|| whole(rest, ": n_past = %, truncated = %"))
            .map(|[held, cut]| Step::Released { held: (cut == 0.0).then_some(held as u64) })
    } else if let Some(rest) = text.strip_prefix("new prompt,") {
        whole(rest, "n_ctx_slot = %, n_keep = * task.n_tokens = %")
            .or_else(|| whole(rest, "n_ctx_slot = %, n_keep = * n_prompt_tokens = %"))
            .map(|[_, length]| Step::PromptLength(length as u64))
    } else if let Some(rest) = text.strip_prefix("need to evaluate at least 1 token for each") {
        whole(rest, "active slot (n_past = %, task.n_tokens() = %)")
            .map(|[_, length]| Step::PromptLength(length as u64))
    } else if text.contains("tg_3s") {
        start(text, "n_gen = %, tg = # t/s, tg_3s = # t/s")
            .or_else(|| start(text, "n_decoded = %, tg = # t/s, tg_3s = # t/s"))
            .map(|([_, _, rate], _)| Step::RecentRate(rate))
    } else {
        return Reading::Unknown;
    };
    step.map(|step| Event::Task(id, step)).into()
}

/// The rate that the line gives is not used: some builds divide by n, and some by n − 1.
fn timed(text: &str) -> Option<Timed> {
    let [ms, tokens] = whole(text, "time = # ms / % tokens (* ms per token, * tokens per second)")?;
    Some(Timed { tokens: tokens as u64, ms })
}

fn drafted(text: &str) -> Option<Step> {
    let text = text.strip_prefix(" rate").unwrap_or(text);
    let ([accepted, drafted], rest) = start(text, "= * (% accepted / % generated)")?;
    let per_round = start(rest, ", mean len = #").map(|([length], _)| length);
    let (accepted, drafted) = (accepted as u64, drafted as u64);
    (accepted <= drafted).then_some(Step::Drafted { accepted, drafted, per_round })
}

fn kv_cache(text: &str) -> Option<Event> {
    setup(Fact::KvCacheMib(start::<1>(text, "# MiB")?.0[0]))
}

fn vram(before: &str, text: &str) -> Option<Event> {
    let mut words = before.split_whitespace().rev();
    let (holds, name) = match words.next()? {
        "model" => (Holds::Model, words.next()?),
        "KV" => (Holds::KvCache, words.next()?),
        "RS" => (Holds::RecurrentState, words.next()?),
        "compute" if before.contains("_compute_meta:") => (Holds::EncoderCompute, words.next()?),
        "compute" => (Holds::Compute, words.next()?),
        "output" => (Holds::Output, words.next()?),
        name => (Holds::Model, name),
    };
    // `CUDA_Host` is in RAM. The name is built anew, so that it cannot carry other text.
    let (name, _) = name.split_once('_').filter(|it| it.1 != "Host").unwrap_or((name, ""));
    let back_end = GPU_BACK_ENDS.into_iter().find(|it| name.starts_with(it))?;
    let device = match &name[back_end.len()..] {
        "" => back_end.into(),
        index => format!("{back_end}{}", index.parse::<u8>().ok()?),
    };
    let [mib] = whole(text, "# MiB")?;
    setup(Fact::Vram(Buffer { device, holds, mib }))
}

fn task([id]: [f64; 1], step: Step) -> Option<Event> {
    Some(Event::Task(Some(id as u64), step))
}

fn setup(fact: Fact) -> Option<Event> {
    Some(Event::Setup(fact))
}
