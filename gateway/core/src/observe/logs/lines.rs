//! Bytes cut into lines of a bounded length.

const MAX_LINE_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Lines {
    line: Vec<u8>,
    is_too_long: bool,
}

impl Lines {
    /// `take` gets `None` for a line that is too long, and nothing for a blank one.
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(Option<&str>)) {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end(&mut take),
                // All that is read is ASCII, so without these UTF-16 reads as UTF-8 does. Zeros also
                // fill a file that was truncated under its writer.
                0 | 0xfe | 0xff => {}
                _ if self.line.len() == MAX_LINE_BYTES => self.is_too_long = true,
                _ => self.line.push(byte),
            }
        }
    }

    pub fn end(&mut self, mut take: impl FnMut(Option<&str>)) {
        let text = String::from_utf8_lossy(&self.line);
        let text = text.trim_start_matches('\u{feff}').trim();
        if std::mem::take(&mut self.is_too_long) {
            take(None);
        } else if !text.is_empty() {
            take(Some(text));
        }
        self.line.clear();
    }
}
