//! Following a file by its name, through truncation and rotation.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::source::{Piece, Sink, next_bytes};

const POLL: Duration = Duration::from_millis(100);
const REMEMBERED_BYTES: usize = 1024;

pub(super) fn follow(path: &Path, mut file: File, sink: &Sink) -> io::Result<()> {
    // Each read begins with bytes that were read before. If they differ, the file was rewritten. Its
    // length would not tell: between two looks, it can be emptied and grow past where it was.
    let mut start = 0;
    let mut seen = Vec::new();
    loop {
        // Looked for before the read, so that the old file's last lines are not missed.
        let successor = successor(path, &file);
        file.seek(SeekFrom::Start(start))?;
        let mut bytes = next_bytes(&mut file)?.unwrap_or_default();
        match (bytes.strip_prefix(&seen[..]), successor) {
            (Some([]), None) => std::thread::sleep(POLL),
            (Some(new @ [_, ..]), _) => {
                sink.send(Piece::Bytes(new.into()))?;
                let passed = bytes.len().saturating_sub(REMEMBERED_BYTES);
                start += passed as u64;
                seen = bytes.split_off(passed);
            }
            (_, successor) => {
                file = successor.unwrap_or(file);
                start = 0;
                seen = Vec::new();
                sink.send(Piece::Break)?;
            }
        }
    }
}

/// Another file under the same name. While that is empty, the writer may still be at the old one.
fn successor(path: &Path, file: &File) -> Option<File> {
    let old = file.metadata().ok()?;
    let new = path.metadata().ok()?;
    let is_other = (old.dev(), old.ino()) != (new.dev(), new.ino());
    (is_other && new.is_file() && new.len() > 0).then(|| File::open(path).ok())?
}
