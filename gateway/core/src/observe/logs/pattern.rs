//! Numbers read from a line by a pattern.
//!
//! In a pattern, `%` is a count, `#` a decimal, and `*` a figure of no interest, which may be `inf`.
//! Spaces are padding, and any number of them match.

/// The numbers, and what follows the pattern.
pub(super) fn start<'a, const N: usize>(
    mut text: &'a str,
    pattern: &str,
) -> Option<([f64; N], &'a str)> {
    let mut numbers = [0.0; N];
    let mut places = numbers.iter_mut();
    for wanted in pattern.chars().filter(|&it| it != ' ') {
        text = text.trim_start();
        text = match wanted {
            '%' | '#' => {
                let (number, rest) = number(text, wanted == '#')?;
                *places.next()? = number;
                rest
            }
            '*' => text.trim_start_matches(|it: char| it.is_alphanumeric() || "-.,".contains(it)),
            _ => text.strip_prefix(wanted)?,
        };
    }
    Some((numbers, text.trim_start()))
}

/// Nothing may follow the pattern.
pub(super) fn whole<const N: usize>(text: &str, pattern: &str) -> Option<[f64; N]> {
    start(text, pattern).filter(|(_, rest)| rest.is_empty()).map(|(numbers, _)| numbers)
}

fn number(text: &str, may_have_fraction: bool) -> Option<(f64, &str)> {
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let mut length = digits(text);
    // Some back ends set the locale, after which `printf` writes a comma.
    let fraction = text[length..].strip_prefix(['.', ',']).map_or(0, digits);
    if may_have_fraction && fraction > 0 {
        length += 1 + fraction;
    }
    let number: f64 = text[..length].replace(',', ".").parse().ok()?;
    (number <= f64::from(u32::MAX)).then_some((number, &text[length..]))
}
