//! The tokeniser, and the rule that only a template may write a control token.

use aho_corasick::{AhoCorasick, Match, MatchKind};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use crate::error::{Error, Result, refuse};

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

pub struct Vocabulary {
    /// This tokeniser takes a control token's spelling for plain text.
    tokenizer: Tokenizer,
    controls: AhoCorasick,
    /// The control tokens' ids, in the order of the patterns of `controls`, which is a rising one.
    control_ids: Vec<u32>,
    /// The control tokens that set reasoning or a call apart. Unlike the others, they are part of a reply's text.
    markers: Vec<u32>,
    /// The control tokens that take in the white space before them, and those that take in what follows.
    stripping_left: Vec<u32>,
    stripping_right: Vec<u32>,
    /// Every token's bytes, and where each token's end.
    spellings: (Vec<u8>, Vec<u32>),
    /// What goes before a prompt that no template has made.
    start: Vec<u32>,
    pub ends: Vec<u32>,
}

/// A text has at least this many tokens, which is too many.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong(pub usize);

impl Vocabulary {
    /// `size` is the number of logits that the model gives.
    pub fn new(json: &[u8], size: usize, end_ids: &[u32], end: Option<&str>) -> Result<Vocabulary> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error(format!("the tokeniser cannot be read as BPE: {cause}"))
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
        let stripping_left = control_ids.iter().copied().filter(|id| added[id].lstrip).collect();
        let stripping_right = control_ids.iter().copied().filter(|id| added[id].rstrip).collect();
        Ok(Vocabulary {
            tokenizer,
            controls,
            control_ids,
            markers: Vec::new(),
            stripping_left,
            stripping_right,
            spellings,
            start,
            ends,
        })
    }

    pub fn starting_with(self, start: Option<u32>) -> Vocabulary {
        Vocabulary {
            start: Vec::from_iter(start.filter(|id| (*id as usize) < self.size())),
            ..self
        }
    }

    /// Makes markers of the control tokens that are spelt so.
    pub fn add_markers(&mut self, spellings: &[&str]) {
        let ids = spellings.iter().filter_map(|spelling| self.tokenizer.token_to_id(spelling));
        let ids = ids.filter(|id| self.is_hidden(*id) && !self.ends.contains(id));
        self.markers.extend(ids.collect::<Vec<_>>());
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

    /// Whether the token adds nothing to a reply's text.
    pub fn is_hidden(&self, id: u32) -> bool {
        self.is_control(id) && !self.markers.contains(&id)
    }

    pub fn is_one_token(&self, text: &str) -> bool {
        self.tokenizer.token_to_id(text).is_some()
    }

    /// Makes a text safe to give to a template: whatever it spells, it is tokenised as plain text.
    pub fn escaped(&self, text: &str) -> String {
        self.escaped_except(text, &[])
    }

    /// As [`Self::escaped`], for a text that the model wrote. Its markers stay, since templates look for them.
    pub fn escaped_reply(&self, text: &str) -> String {
        self.escaped_except(text, &self.markers)
    }

    fn escaped_except(&self, text: &str, kept: &[u32]) -> String {
        let text = text.replace(ESCAPE, ESCAPED_ESCAPE);
        let mut safe = String::new();
        let mut rest = &*text;
        // After each match it looks again from the next character, since spellings may overlap.
        while let Some(found) = self.controls.find(rest) {
            let (before, after) = rest.split_at(rest.ceil_char_boundary(found.start() + 1));
            let is_kept = kept.contains(&self.control_id(&found));
            safe.extend([before, if is_kept { "" } else { BREAK }]);
            rest = after;
        }
        safe + rest
    }

    /// The text of a reply in which the model generates what a template has rendered.
    pub fn as_generated(&self, rendered: &str) -> String {
        let ids = self.encode_with_controls(rendered, str::to_owned);
        let shown = ids.into_iter().take_while(|id| !self.ends.contains(id));
        let bytes = shown.filter(|id| !self.is_hidden(*id)).flat_map(|id| self.spelling(id));
        String::from_utf8_lossy(&bytes.copied().collect::<Vec<_>>()).into_owned()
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

    /// The tokens with which the model would write a text: plain ones, and markers.
    pub fn encode_reply(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut done = 0;
        for found in self.controls.find_iter(text) {
            if self.markers.contains(&self.control_id(&found)) {
                ids.extend(self.encode_plain(&text[done..found.start()]));
                ids.push(self.control_id(&found));
                done = found.end();
            }
        }
        ids.extend(self.encode_plain(&text[done..]));
        ids
    }

    fn control_id(&self, found: &Match) -> u32 {
        self.control_ids[found.pattern().as_usize()]
    }

    /// `restore` undoes the escaping of the text between control tokens.
    fn encode_with_controls(&self, text: &str, restore: impl Fn(&str) -> String) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut rest = text;
        while let Some(found) = self.controls.find(rest) {
            let id = self.control_id(&found);
            let (before, after) = (&rest[..found.start()], &rest[found.end()..]);
            let before = if self.stripping_left.contains(&id) { before.trim_end() } else { before };
            ids.extend(self.encode_plain(&restore(before)));
            ids.push(id);
            rest = if self.stripping_right.contains(&id) { after.trim_start() } else { after };
        }
        ids.extend(self.encode_plain(&restore(rest)));
        ids
    }

    fn encode(
        &self,
        text: &str,
        most: usize,
        restore: impl Fn(&str) -> String,
    ) -> std::result::Result<Vec<u32>, TooLong> {
        let whole = |text: &str| self.encode_with_controls(text, &restore);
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

/// Whether the letter is one of those that [`Vocabulary::escaped`] adds.
pub(super) fn is_escape_mark(letter: char) -> bool {
    BREAK.contains(letter) || ESCAPED_ESCAPE.contains(letter)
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
