//! The numbers that a regular expression captures from a line.

use regex::Regex;

/// The number in each of the expression's `N` groups. One that no engine could mean is not taken.
pub(super) fn numbers<const N: usize>(expression: &Regex, text: &str) -> Option<[f64; N]> {
    numbers_and_rest(expression, text).map(|(numbers, _)| numbers)
}

/// Also returns the text after the match.
pub(super) fn numbers_and_rest<'a, const N: usize>(
    expression: &Regex,
    text: &'a str,
) -> Option<([f64; N], &'a str)> {
    let captures = expression.captures(text)?;
    let mut numbers = [0.0; N];
    for (index, number) in numbers.iter_mut().enumerate() {
        // Some back ends set the locale, after which `printf` writes a decimal comma.
        let parsed = captures.get(index + 1)?.as_str().replace(',', ".").parse().ok();
        *number = parsed.filter(|&parsed| parsed <= f64::from(u32::MAX))?;
    }
    Some((numbers, text[captures.get_match().end()..].trim_start()))
}
