//! Which tokens are control tokens, and which of those end a reply or mark a gap to fill.

use std::collections::BTreeMap;

use tokenizers::AddedToken;

/// Models end a turn or a text with these, and their files often name only some of them.
const ENDS: [&str; 15] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "</s>",
    // Phi's. In gpt-oss, which has the next two as well, it ends only one message of a reply.
    "<|end|>",
    "<|return|>",
    "<|call|>",
    // Gemma's. The last follows its calls, where it waits for their results.
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    // These follow a gap that has been filled.
    "<|fim_pad|>",
    "<|file_sep|>",
];

/// The tokens before the prefix, the suffix and the middle, in each family's spelling.
const INFILL: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];

/// The tokens of a fill-in-the-middle prompt.
#[derive(Clone, Copy)]
pub(super) struct Infill {
    pub prefix: u32,
    pub suffix: u32,
    pub middle: u32,
}

type Added = BTreeMap<u32, AddedToken>;

/// Some tokenisers do not mark the tokens that open a turn as special, and only their shape tells.
pub(super) fn mark_by_shape(added: &mut Added) {
    for token in added.values_mut() {
        let inside = token.content.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
        token.special |= inside.is_some_and(|inside| {
            inside.starts_with(['|', '｜'])
                || inside.ends_with(['|', '｜'])
                || inside.ends_with("_of_turn")
        });
    }
}

/// `named_ids` and `named_text` are the end tokens that the model's files name.
pub(super) fn ends(added: &Added, named_ids: &[u32], named_text: Option<&str>) -> Vec<u32> {
    let is_end = |token: &AddedToken| {
        token.special && (ENDS.contains(&&*token.content) || Some(&*token.content) == named_text)
    };
    let mut ends =
        added.iter().filter(|(_, token)| is_end(token)).map(|(id, _)| *id).collect::<Vec<_>>();
    ends.extend(named_ids);
    if id_of(added, "<|return|>").and(id_of(added, "<|call|>")).is_some() {
        ends.retain(|id| Some(*id) != id_of(added, "<|end|>"));
    }
    ends.sort_unstable();
    ends.dedup();
    ends
}

pub(super) fn infill(added: &Added) -> Option<Infill> {
    INFILL.iter().find_map(|spellings| {
        let [prefix, suffix, middle] = spellings.map(|spelling| id_of(added, spelling));
        Some(Infill { prefix: prefix?, suffix: suffix?, middle: middle? })
    })
}

pub(super) fn id_of(added: &Added, spelling: &str) -> Option<u32> {
    added.iter().find(|(_, token)| token.content == spelling).map(|(id, _)| *id)
}
