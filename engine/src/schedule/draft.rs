//! Drafts the next tokens by finding the last few earlier in the sequence, and repeating what followed.

/// How many tokens must match. Shorter runs recur by chance too often.
const NGRAM_TOKENS: usize = 3;

/// How far back it looks. It bounds the cost of a step.
const LOOKBACK_TOKENS: usize = 16_384;

pub(super) fn propose(tokens: &[u32], most: usize) -> Vec<u32> {
    let tokens = &tokens[tokens.len().saturating_sub(LOOKBACK_TOKENS)..];
    let Some(ending) = tokens.last_chunk::<NGRAM_TOKENS>().filter(|_| most > 0) else {
        return Vec::new();
    };
    let earlier = tokens[..tokens.len() - 1].array_windows().rposition(|window| window == ending);
    // What followed may run into the ending itself, and then it is a loop that goes on.
    earlier.map_or(Vec::new(), |at| {
        tokens[at + NGRAM_TOKENS..].iter().cycle().take(most).copied().collect()
    })
}

#[cfg(test)]
mod tests {
    use super::propose;

    #[test]
    fn the_latest_match_is_continued() {
        assert_eq!(propose(&[1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 1, 2, 3], 2), [5, 6]);
        assert_eq!(propose(&[9, 8, 9, 8, 9], 3), [8, 9, 8]);
        assert_eq!([propose(&[1, 2, 3, 2, 3], 2), propose(&[1], 2)], [[0; 0]; 2]);
    }
}
