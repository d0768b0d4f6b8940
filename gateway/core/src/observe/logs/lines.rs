//! Bytes cut into lines of a bounded length.

use crate::wire::text::{self, Decoder};

const MAX_LINE_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Lines {
    decoder: Decoder,
    line: String,
    is_too_long: bool,
}

impl Lines {
    /// `take` gets `None` for a line that is too long, and nothing for a blank one.
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(Option<&str>)) {
        for piece in self.decoder.decode(bytes).split_inclusive(['\n', '\r']) {
            // A file that was truncated under its writer can begin with more zeros than a line may hold.
            self.append(if self.line.is_empty() { piece.trim_start_matches('\0') } else { piece });
            if piece.ends_with(['\n', '\r']) {
                self.end_line(&mut take);
            }
        }
    }

    /// Ends the input. What is fed next may have another encoding.
    pub fn end(&mut self, take: impl FnMut(Option<&str>)) {
        self.end_line(take);
        self.decoder = Decoder::default();
    }

    fn append(&mut self, piece: &str) {
        let piece = piece.trim_end_matches(['\n', '\r']);
        self.is_too_long |= self.line.len() + piece.len() > MAX_LINE_BYTES;
        if !self.is_too_long {
            self.line.push_str(piece);
        }
    }

    fn end_line(&mut self, mut take: impl FnMut(Option<&str>)) {
        let line = text::trim(&self.line);
        if std::mem::take(&mut self.is_too_long) {
            take(None);
        } else if !line.is_empty() {
            take(Some(line));
        }
        self.line.clear();
    }
}
