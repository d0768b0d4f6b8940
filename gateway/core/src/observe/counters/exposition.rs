//! Reads Prometheus's text format, and OpenMetrics. A line that is neither is skipped.

use std::collections::HashMap;

const MAX_SERIES: usize = 100_000;

/// SGLang's ranks of one replica work on the same batch, and each may report it. Its `dp_rank` is a replica.
const RANK_LABELS: [&str; 5] = ["tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "pid"];

pub(super) struct Exposition<'a>(Vec<Series<'a>>);

#[derive(Clone, Copy)]
pub(super) struct Series<'a> {
    name: &'a str,
    labels: &'a str,
    pub value: f64,
}

impl<'a> Exposition<'a> {
    /// With no `engine`, it has every series.
    pub fn of_engine(text: &'a str, engine: Option<&str>) -> Exposition<'a> {
        let is_wanted = |series: &Series<'a>| engine.is_none() || series.label("engine") == engine;
        let lines = text.lines().map(crate::wire::text::trim);
        Exposition(lines.filter_map(Series::read).filter(is_wanted).take(MAX_SERIES).collect())
    }

    /// The series of the first of `names` that has any. `*:` stands for any engine's own prefix.
    pub fn first_of(&self, names: &[&str]) -> Vec<Series<'a>> {
        let all = |name: &&str| {
            self.0.iter().filter(|series| series.is(name)).copied().collect::<Vec<_>>()
        };
        without_repeats(names.iter().map(all).find(|found| !found.is_empty()).unwrap_or_default())
    }

    /// The sum of a gauge. With priorities, SGLang has one series for each, and their total under an empty one.
    pub fn level(&self, names: &[&str]) -> Option<f64> {
        let all = self.first_of(names);
        let is_total = |series: &Series<'_>| series.label("priority") == Some("");
        let has_total = all.iter().any(is_total);
        total(all.into_iter().filter(|series| !has_total || is_total(series)))
    }

    pub fn sum(&self, names: &[&str]) -> Option<f64> {
        total(self.first_of(names).into_iter())
    }

    pub fn mean(&self, names: &[&str]) -> Option<f64> {
        Some(self.sum(names)? / self.first_of(names).len() as f64)
    }

    /// Sums for each value of a label that is a number, in its order.
    pub fn by(&self, label: &str, names: &[&str]) -> Vec<(f64, f64)> {
        let keyed =
            |series: Series<'_>| Some((series.label(label)?.parse::<f64>().ok()?, series.value));
        let mut all = self.first_of(names).into_iter().filter_map(keyed).collect::<Vec<_>>();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total = |same: &[(f64, f64)]| (same[0].0, same.iter().map(|&(_, value)| value).sum());
        all.chunk_by(|a, b| a.0 == b.0).map(total).collect()
    }
}

fn total<'a>(series: impl Iterator<Item = Series<'a>>) -> Option<f64> {
    series.map(|series| series.value).reduce(|sum, more| sum + more).filter(|sum| sum.is_finite())
}

/// Keeps the largest of series that differ only in their rank.
fn without_repeats(all: Vec<Series<'_>>) -> Vec<Series<'_>> {
    let (ranked, mut kept): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|series| series.label("tp_rank").is_some());
    let mut positions = HashMap::new();
    for series in ranked {
        let identity =
            series.labels().filter(|(name, _)| !RANK_LABELS.contains(name)).collect::<Vec<_>>();
        let position = *positions.entry(identity).or_insert_with(|| {
            kept.push(series);
            kept.len() - 1
        });
        kept[position].value = kept[position].value.max(series.value);
    }
    kept
}

impl<'a> Series<'a> {
    fn read(line: &'a str) -> Option<Series<'a>> {
        let line = Some(line.trim_start()).filter(|line| !line.starts_with('#'))?;
        let (name, rest) = line.split_at(line.find(['{', ' ', '\t'])?);
        let (labels, rest) = match rest.strip_prefix('{') {
            Some(inside) => split_outside_quotes(inside, '}')?,
            None => ("", rest),
        };
        let value: f64 = rest.split_whitespace().next()?.parse().ok()?;
        (value.is_finite() && value >= 0.0).then_some(Series { name, labels, value })
    }

    /// SGLang's gateway, Ray and OpenTelemetry's collector write an engine's colon as an underscore.
    fn is(&self, name: &str) -> bool {
        let Some((engine, metric)) = name.split_once(':') else { return self.name == name };
        let Some(prefix) = self.name.strip_suffix(metric) else { return false };
        let is_exporters =
            |engine: &str| prefix.trim_start_matches("ray_").strip_prefix(engine) == Some("_");
        match engine {
            "*" => {
                prefix.ends_with(':')
                    || ["vllm", "sglang", "llamacpp"].into_iter().any(is_exporters)
            }
            _ => prefix.strip_prefix(engine) == Some(":") || is_exporters(engine),
        }
    }

    /// The label's value, with any escapes left in.
    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels().find(|(found, _)| *found == name).map(|(_, value)| value)
    }

    fn labels(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let mut rest = self.labels;
        std::iter::from_fn(move || {
            let pair;
            (pair, rest) = split_outside_quotes(rest, ',').unwrap_or((rest, ""));
            let (name, value) = pair.split_once('=')?;
            Some((name.trim(), value.trim().strip_prefix('"')?.strip_suffix('"')?))
        })
    }
}

fn split_outside_quotes(text: &str, separator: char) -> Option<(&str, &str)> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    for (at, letter) in text.char_indices() {
        match letter {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            _ if letter == separator && !is_quoted => return Some((&text[..at], &text[at + 1..])),
            _ => {}
        }
    }
    None
}
