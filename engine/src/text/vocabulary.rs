//! The tokeniser, and the rule that only a template may write a control token.

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use crate::error::{LoadError, Result, refuse};

/// Models end a turn or a text with these, and their files often name only some of them.
const EOS_TOKEN_TEXTS: [&str; 5] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"];

/// Unicode keeps these for use inside a program. The first is followed by the second where it breaks
/// up a control token, and by the third where it stands for itself.
const ESCAPE: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const ESCAPED_ESCAPE: &str = "\u{fdd0}\u{fdd2}";

/// Tokenising takes hundreds of bytes for each byte, so a longer text is first counted in such pieces.
const COUNTED_AT_ONCE: usize = 64 << 10;

/// Counting stops at this many times the limit.
const COUNTED_UP_TO: usize = 16;

type Tokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub(crate) struct Vocabulary {
    /// This tokeniser takes a control token's spelling for plain text.
    tokenizer: Tokenizer,
    controls: AhoCorasick,
    /// The control tokens' ids, in the order of the patterns of `controls`, which is a rising one.
    control_ids: Vec<u32>,
    /// Every token's bytes, and where each token's end.
    spellings: (Vec<u8>, Vec<u32>),
    /// What goes before a prompt that no template has made.
    start: Vec<u32>,
    pub ends: Vec<u32>,
}

/// A text has at least this many tokens, which is too many.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TooLong(pub usize);

impl Vocabulary {
    /// `size` is the number of logits that the model gives.
    pub fn new(json: &[u8], size: usize, end_ids: &[u32], end: Option<&str>) -> Result<Vocabulary> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            LoadError(format!("the tokeniser cannot be read as BPE: {cause}"))
        };
        // The library's builder takes a merge apart without checking that it can be.
        let read = std::panic::catch_unwind(|| serde_json::from_slice::<Tokenizer>(json));
        let mut tokenizer =
            read.map_err(|_| unreadable(&"it is corrupt"))?.map_err(|cause| unreadable(&cause))?;
        if !matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_))) {
            refuse!("only a byte-level BPE tokeniser is supported");
        }
        tokenizer.with_padding(None).with_truncation(None).map_err(|cause| unreadable(&cause))?;
        // Some tokenisers do not mark the tokens that open a turn as special, and only their shape tells.
        let is_shaped_so = |token: &AddedToken| {
            ["|", "｜"].iter().any(|bar| {
                token.content.starts_with(&format!("<{bar}"))
                    && token.content.ends_with(&format!("{bar}>"))
            })
        };
        let unmarked = tokenizer
            .get_added_tokens_decoder()
            .into_values()
            .filter(|token| !token.special && is_shaped_so(token));
        tokenizer
            .add_special_tokens(unmarked.map(|token| token.special(true)))
            .map_err(|cause| unreadable(&cause))?;
        tokenizer.set_encode_special_tokens(true);

        let added = tokenizer.get_added_tokens_decoder();
        let model = tokenizer.get_model();
        let has_room = |id: &u32| (*id as usize) < size;
        let within = (0..size as u32).filter(|id| model.id_to_token(*id).is_some()).count();
        if within < model.get_vocab_size() || !added.keys().all(has_room) {
            refuse!("the tokeniser has tokens beyond the {size} that the model has");
        }
        let mut spellings = (Vec::new(), Vec::new());
        for id in 0..size as u32 {
            match added.get(&id) {
                Some(token) => spellings.0.extend(token.content.bytes()),
                None => spellings
                    .0
                    .extend(tokenizer.id_to_token(id).unwrap_or_default().chars().map(byte_of)),
            }
            spellings.1.push(spellings.0.len() as u32);
        }
        let mut control_ids = added
            .iter()
            .filter(|(_, token)| token.special && !token.content.is_empty())
            .map(|(id, _)| *id)
            .collect::<Vec<_>>();
        control_ids.sort_unstable();
        let patterns = control_ids.iter().map(|id| &added[id].content);
        let controls =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);

        let is_ending = |id: &&u32| {
            EOS_TOKEN_TEXTS.contains(&&*added[*id].content) || Some(&*added[*id].content) == end
        };
        let mut ends =
            control_ids.iter().filter(is_ending).chain(end_ids).copied().collect::<Vec<_>>();
        ends.retain(has_room);
        let with_start = tokenizer.encode_fast("a", true).map_err(|cause| unreadable(&cause))?;
        let start = with_start
            .get_ids()
            .iter()
            .take_while(|id| control_ids.contains(id))
            .copied()
            .collect();
        let controls = controls.map_err(|cause| unreadable(&cause))?;
        Ok(Vocabulary { tokenizer, controls, control_ids, spellings, start, ends })
    }

    pub fn starting_with(self, start: Option<u32>) -> Vocabulary {
        Vocabulary {
            start: Vec::from_iter(start.filter(|id| (*id as usize) < self.size())),
            ..self
        }
    }

    pub fn size(&self) -> usize {
        self.spellings.1.len()
    }

    pub fn spelling(&self, id: u32) -> &[u8] {
        let (bytes, ends) = &self.spellings;
        &bytes[id.checked_sub(1).map_or(0, |before| ends[before as usize] as usize)
            ..ends[id as usize] as usize]
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.control_ids.binary_search(&id).is_ok()
    }

    /// Makes a text safe to give to a template: whatever it spells, it is tokenised as plain text.
    pub fn escaped(&self, text: &str) -> String {
        let text = text.replace(ESCAPE, ESCAPED_ESCAPE);
        let mut safe = String::new();
        let mut rest = &*text;
        // After each break it looks again from the next character, since spellings may overlap.
        while let Some(found) = self.controls.find(rest) {
            let (before, after) = rest.split_at(rest.ceil_char_boundary(found.start() + 1));
            safe.extend([before, BREAK]);
            rest = after;
        }
        safe + rest
    }

    /// Tokenises what a template has made of escaped texts.
    pub fn encode_rendered(
        &self,
        rendered: &str,
        most: usize,
    ) -> std::result::Result<Vec<u32>, TooLong> {
        self.encode(rendered, most, |text| text.replace(BREAK, "").replace(ESCAPED_ESCAPE, ESCAPE))
    }

    /// Tokenises a prompt whose writer is its own template, and so may spell control tokens.
    pub fn encode_raw(&self, prompt: &str, most: usize) -> std::result::Result<Vec<u32>, TooLong> {
        let ids = self.encode(prompt, most, str::to_owned)?;
        Ok(if ids.starts_with(&self.start) { ids } else { [&self.start[..], &ids].concat() })
    }

    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        // A byte-level vocabulary has a token for every text.
        self.tokenizer
            .encode_fast(text, false)
            .map(|encoding| encoding.get_ids().into())
            .unwrap_or_default()
    }

    fn encode(
        &self,
        text: &str,
        most: usize,
        restore: impl Fn(&str) -> String,
    ) -> std::result::Result<Vec<u32>, TooLong> {
        let whole = |text: &str| {
            let mut ids = Vec::new();
            let mut done = 0;
            for control in self.controls.find_iter(text) {
                ids.extend(self.encode_plain(&restore(&text[done..control.start()])));
                ids.push(self.control_ids[control.pattern().as_usize()]);
                done = control.end();
            }
            ids.extend(self.encode_plain(&restore(&text[done..])));
            ids
        };
        let mut rest = if text.len() > 2 * COUNTED_AT_ONCE { text } else { "" };
        let mut counted = 0;
        while !rest.is_empty() && counted <= most.saturating_mul(COUNTED_UP_TO) {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(COUNTED_AT_ONCE));
            // A cut may make many tokens of one, such as a control token.
            rest = after;
            counted += whole(piece).len().saturating_sub(32);
        }
        if counted > most { Err(TooLong(counted)) } else { Ok(whole(text)) }
    }
}

/// Byte-level BPE writes a byte that does not print as a letter from U+0100 on, in order.
fn byte_of(letter: char) -> u8 {
    match u32::from(letter) {
        shown @ ..0x100 => shown as u8,
        moved @ 0x100..=0x120 => (moved - 0x100) as u8,
        moved @ 0x121..=0x142 => (moved - 0x121 + 0x7f) as u8,
        _ => 0xad,
    }
}
