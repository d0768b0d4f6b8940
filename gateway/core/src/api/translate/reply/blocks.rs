//! Puts what a reply says into blocks that follow one another.
//!
//! Chat may give the arguments of several calls in turns, and the other protocols cannot. So whatever comes
//! while a call's arguments are unfinished is held until they are whole, or the reply ends.

use std::collections::VecDeque;

use super::Writer;
use crate::api::calls::{MAX_CALLS, ToolCallIdentity};
use crate::api::reply::Malformed;
use crate::api::sealed::Sealed;

const MAX_HELD_BLOCKS: usize = 16_384;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Text,
    Refusal,
    Reasoning,
    /// Reasoning that a chat upstream must get back as `reasoning`, and not as `reasoning_content`.
    NamedReasoning,
    /// State that the client must send back as it is.
    Sealed(Sealed),
    Call {
        id: String,
        name: String,
    },
}

pub(super) struct Blocks {
    id: String,
    /// The first may be open.
    held: VecDeque<Block>,
    is_open: bool,
    closed: usize,
    calls: Vec<Call>,
    size: usize,
}

struct Block {
    kind: Kind,
    unwritten: String,
    nesting: Nesting,
}

struct Call {
    index: Option<i64>,
    id: String,
    /// Among all blocks, the closed ones too.
    position: usize,
    has_arguments: bool,
}

/// Follows JSON that is itself in a JSON string, far enough to tell when its object has ended.
#[derive(Default)]
struct Nesting {
    depth: u32,
    has_ended: bool,
    is_in_string: bool,
    is_escaped: bool,
}

impl Blocks {
    pub fn new(id: &str) -> Blocks {
        Blocks {
            id: id.into(),
            held: VecDeque::new(),
            is_open: false,
            closed: 0,
            calls: Vec::new(),
            size: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn has_had_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn add_text(&mut self, kind: Kind, text: &str) -> Result<(), Malformed> {
        if text.is_empty() {
            return Ok(());
        } else if self.held.back().is_none_or(|last| last.kind != kind) {
            self.push(kind)?;
        }
        self.size += text.len();
        if let Some(last) = self.held.back_mut() {
            last.unwritten += text;
        }
        Ok(())
    }

    /// The id that the client gets for the call which a fragment with these marks belongs to.
    pub fn id_of_call(&self, index: Option<i64>, id: &str) -> String {
        let number = self.number_of_call(index, id).unwrap_or(self.calls.len());
        let known = self.calls.get(number).map_or("", |call| &call.id);
        [known, id]
            .into_iter()
            .find(|id| !id.is_empty())
            .map_or_else(|| self.invented_id(number), str::to_owned)
    }

    pub fn has_arguments(&self, index: Option<i64>, id: &str) -> bool {
        self.number_of_call(index, id).is_some_and(|number| self.calls[number].has_arguments)
    }

    fn number_of_call(&self, index: Option<i64>, id: &str) -> Option<usize> {
        let fragment = ToolCallIdentity { index, id: id.as_bytes() };
        self.calls.iter().rposition(|call| {
            fragment.continues(ToolCallIdentity { index: call.index, id: call.id.as_bytes() })
        })
    }

    /// An id for a call that the upstream gives none.
    fn invented_id(&self, number: usize) -> String {
        format!("call_{}_{}", self.id, number + 1)
    }

    pub fn add_to_call(
        &mut self,
        index: Option<i64>,
        id: &str,
        name: &str,
        arguments: &str,
    ) -> Result<(), Malformed> {
        let number = match self.number_of_call(index, id) {
            Some(number) => number,
            None if self.calls.len() >= MAX_CALLS => return Err(Malformed::TooManyParts),
            None => {
                self.calls.push(Call {
                    index,
                    id: String::new(),
                    position: self.closed + self.held.len(),
                    has_arguments: false,
                });
                self.push(Kind::Call {
                    id: self.invented_id(self.calls.len() - 1),
                    name: String::new(),
                })?;
                self.calls.len() - 1
            }
        };
        let call = &mut self.calls[number];
        call.has_arguments |= !arguments.is_empty();
        let Some(position) = call.position.checked_sub(self.closed) else {
            let is_blank = [r"\n", r"\r", r"\t", " "]
                .iter()
                .fold(arguments.to_owned(), |rest, space| rest.replace(space, ""))
                .is_empty();
            return if is_blank { Ok(()) } else { Err(Malformed::LateArguments) };
        };
        if call.id.is_empty() {
            call.id = id.into();
            self.size += id.len();
        }
        let block = &mut self.held[position];
        if let Kind::Call { id: its_id, name: its_name } = &mut block.kind {
            for (known, given) in
                [(its_id, id), (its_name, name)].into_iter().filter(|(_, given)| !given.is_empty())
            {
                self.size += given.len().saturating_sub(known.len());
                *known = given.into();
            }
        }
        block.nesting.follow(arguments);
        block.unwritten += arguments;
        self.size += arguments.len();
        Ok(())
    }

    pub fn push(&mut self, kind: Kind) -> Result<(), Malformed> {
        if self.held.len() >= MAX_HELD_BLOCKS {
            return Err(Malformed::TooManyParts);
        }
        self.size += kind.sealed_bytes();
        self.held.push_back(Block { kind, unwritten: String::new(), nesting: Nesting::default() });
        Ok(())
    }

    /// Writes all that is certain by now.
    pub fn write(&mut self, writer: &mut dyn Writer, is_over: bool, out: &mut Vec<u8>) {
        while let is_followed = self.held.len() > 1
            && let Some(block) = self.held.front_mut()
        {
            let (is_ready, is_whole) = match &block.kind {
                // Until its arguments begin, its id and its name may still come.
                Kind::Call { name, .. } => {
                    (!name.is_empty() && !block.unwritten.is_empty(), block.nesting.has_ended)
                }
                _ => (true, true),
            };
            if !self.is_open && !is_ready && !is_over {
                return;
            } else if !std::mem::replace(&mut self.is_open, true) {
                writer.open(&block.kind, out);
            }
            if !block.unwritten.is_empty() {
                self.size -= block.unwritten.len();
                writer.text(&std::mem::take(&mut block.unwritten), out);
            }
            if !(is_over || (is_whole && is_followed)) {
                return;
            }
            writer.close(out);
            self.size -= block.kind.sealed_bytes();
            self.held.pop_front();
            self.is_open = false;
            self.closed += 1;
        }
    }
}

impl Kind {
    fn sealed_bytes(&self) -> usize {
        if let Kind::Sealed(sealed) = self { sealed.json.len() } else { 0 }
    }
}

impl Nesting {
    fn follow(&mut self, escaped: &str) {
        let mut bytes = escaped.bytes();
        while let Some(byte) = bytes.next() {
            let byte = match (byte, (byte == b'\\').then(|| bytes.next()).flatten()) {
                (_, Some(b'u')) => {
                    let digits =
                        bytes.by_ref().take(4).filter_map(|digit| char::from(digit).to_digit(16));
                    u8::try_from(digits.fold(0, |code, digit| code * 16 + digit)).unwrap_or(b' ')
                }
                (_, Some(escape)) => escape,
                (plain, None) => plain,
            };
            match byte {
                _ if std::mem::take(&mut self.is_escaped) => {}
                b'\\' => self.is_escaped = self.is_in_string,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => {}
                b'{' | b'[' => {
                    self.depth = self.depth.saturating_add(1);
                    self.has_ended = false;
                }
                b'}' | b']' => {
                    self.has_ended = self.depth <= 1;
                    self.depth = self.depth.saturating_sub(1);
                }
                _ => {}
            }
        }
    }
}
