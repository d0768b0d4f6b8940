//! Reads Prometheus's text format, and OpenMetrics. A line that is neither is skipped.

const MAX_SERIES: usize = 100_000;

pub(super) struct Exposition<'a>(Vec<Series<'a>>);

#[derive(Clone, Copy)]
pub(super) struct Series<'a> {
    name: &'a str,
    labels: &'a str,
    pub value: f64,
}

impl<'a> Exposition<'a> {
    pub fn read(text: &'a str, is_wanted: impl Fn(&Series<'a>) -> bool) -> Exposition<'a> {
        let lines = text.trim_start_matches('\u{feff}').lines();
        Exposition(lines.filter_map(Series::read).filter(is_wanted).take(MAX_SERIES).collect())
    }

    /// The series of the first of `names` that has any. `*:` stands for any engine's own prefix.
    pub fn first_of(&self, names: &[&str]) -> Vec<Series<'a>> {
        let all = |name: &&str| Vec::from_iter(self.0.iter().filter(|it| it.is(name)).copied());
        names.iter().map(all).find(|found| !found.is_empty()).unwrap_or_default()
    }

    pub fn sum(&self, names: &[&str]) -> Option<f64> {
        let values = self.first_of(names).into_iter().map(|it| it.value);
        values.reduce(|a, b| a + b).filter(|it| it.is_finite())
    }

    pub fn mean(&self, names: &[&str]) -> Option<f64> {
        Some(self.sum(names)? / self.first_of(names).len() as f64)
    }

    /// Sums for each value of a label that is a number, in its order.
    pub fn by(&self, label: &str, names: &[&str]) -> Vec<(f64, f64)> {
        let keyed = |it: Series<'_>| Some((it.label(label)?.parse::<f64>().ok()?, it.value));
        let mut all = Vec::from_iter(self.first_of(names).into_iter().filter_map(keyed));
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total = |same: &[(f64, f64)]| (same[0].0, same.iter().map(|it| it.1).sum());
        all.chunk_by(|a, b| a.0 == b.0).map(total).collect()
    }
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

    fn is(&self, name: &str) -> bool {
        name.strip_prefix('*').map_or(self.name == name, |ending| self.name.ends_with(ending))
    }

    /// Its value, with any escapes left in.
    pub fn label(&self, name: &str) -> Option<&'a str> {
        let mut rest = self.labels;
        while !rest.is_empty() {
            let pair;
            (pair, rest) = split_outside_quotes(rest, ',').unwrap_or((rest, ""));
            let (found, value) = pair.split_once('=')?;
            if found.trim() == name {
                return value.trim().strip_prefix('"')?.strip_suffix('"');
            }
        }
        None
    }
}

fn split_outside_quotes(text: &str, separator: char) -> Option<(&str, &str)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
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
