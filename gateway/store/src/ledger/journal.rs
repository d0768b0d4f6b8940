//! A process's journal: `journal/<process>/` with a lock and two files of receipts as JSON lines.
//!
//! Receipts are appended to one file while the other's receipts are committed; then that one is emptied
//! and they swap. The lock says that the process lives: the kernel drops it however the process
//! ends, and unlike a process id it means the same thing in every container.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tacho_core::meter::receipt::Receipt;

use crate::secrets::random_name;
use crate::{StoreError, at, make_private_folder};

const FOLDER: &str = "journal";
const PROCESS_PREFIX: &str = "process-";
const LOCK: &str = "lock";
const SEGMENTS: [&str; 2] = ["a.jsonl", "b.jsonl"];

pub(super) struct Journal {
    pub process: String,
    pub spare: Segment,
    all_journals: PathBuf,
    _lock: File,
}

pub(super) struct Segment {
    file: File,
    length: usize,
}

/// What a dead process left. While this exists, no other process takes it too.
pub(super) struct Orphan {
    folder: PathBuf,
    _lock: Option<File>,
}

/// An append that failed, after so many of its bytes had been written.
#[derive(Debug)]
pub(super) struct FailedAppend {
    pub written: usize,
    pub error: io::Error,
}

/// A line break comes first, so that an entry that a full disk cut short cannot spoil the next.
pub(super) fn write_entry(receipt: &Receipt, entries: &mut Vec<u8>) {
    entries.push(b'\n');
    serde_json::to_writer(entries, receipt).expect("a receipt is plain data");
}

impl Journal {
    pub fn create(data_folder: &Path) -> Result<(Journal, Segment), StoreError> {
        let all_journals = data_folder.join(FOLDER);
        let process = random_name::<8>(&format!("{PROCESS_PREFIX}{}-", std::process::id()));
        // Under this name nobody looks at it, so nobody can find it before it is locked.
        let draft = all_journals.join(format!("new-{process}"));
        make_private_folder(&draft)?;
        let fill = || {
            let lock = File::create(draft.join(LOCK))?;
            lock.lock()?;
            let active = Segment::create(&draft.join(SEGMENTS[0]))?;
            let spare = Segment::create(&draft.join(SEGMENTS[1]))?;
            fs::rename(&draft, all_journals.join(&process))?;
            // A synced journal is of no use after a power cut unless its name is on the disk too.
            for folder in [&all_journals.join(&process), &all_journals] {
                File::open(folder)?.sync_all()?;
            }
            Ok((lock, active, spare))
        };
        let (lock, active, spare) = fill().map_err(at(&draft))?;
        Ok((Journal { process, spare, all_journals, _lock: lock }, active))
    }

    pub fn folder(&self) -> PathBuf {
        self.all_journals.join(&self.process)
    }

    /// The other processes that have a journal, alive or not.
    pub fn other_journals(&self) -> Result<Vec<String>, StoreError> {
        Ok(processes(&self.all_journals)?.filter(|name| *name != self.process).collect())
    }

    /// What `process` left, or `None` if it is alive. One with no journal here is dead.
    pub fn orphan(&self, process: &str) -> Result<Option<Orphan>, StoreError> {
        Orphan::take(
            self.all_journals.join(Path::new(process).file_name().unwrap_or(LOCK.as_ref())),
        )
    }

    /// Appends to a journal that has been removed succeed, and would be lost in a crash.
    pub fn require_in_place(&self) -> Result<(), StoreError> {
        let folder = self.folder();
        fs::metadata(folder.join(LOCK)).map(drop).map_err(at(&folder))
    }

    pub fn remove(self) -> Result<(), StoreError> {
        remove_folder(&self.folder())
    }
}

impl Segment {
    fn create(path: &Path) -> io::Result<Segment> {
        Ok(Segment { file: File::options().append(true).create_new(true).open(path)?, length: 0 })
    }

    pub fn append(&mut self, entries: &[u8]) -> Result<(), FailedAppend> {
        let before = self.length;
        let result = self.write_all(entries);
        result.map_err(|error| FailedAppend { written: self.length - before, error })
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn clear(&mut self) -> io::Result<()> {
        if !self.is_empty() {
            self.file.set_len(0)?;
            self.length = 0;
        }
        Ok(())
    }

    /// A handle that can wait for the disk while others go on appending.
    pub fn handle(&self) -> io::Result<File> {
        self.file.try_clone()
    }
}

#[cfg(test)]
impl From<File> for Segment {
    fn from(file: File) -> Segment {
        Segment { file, length: 0 }
    }
}

impl Write for Segment {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|written| self.length += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Orphan {
    /// `None` if the process whose journal is in `folder` is alive.
    fn take(folder: PathBuf) -> Result<Option<Orphan>, StoreError> {
        let lock = absent_as_none(File::options().write(true).open(folder.join(LOCK)))
            .map_err(at(&folder))?;
        match lock.as_ref().map_or(Ok(()), File::try_lock) {
            Ok(()) => Ok(Some(Orphan { folder, _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(at(&folder)(error)),
        }
    }

    /// The receipts in the journal. A torn entry is skipped: its reply never reached its end.
    pub fn receipts(&self) -> Result<Vec<Receipt>, StoreError> {
        let mut receipts = Vec::new();
        for path in SEGMENTS.map(|name| self.folder.join(name)) {
            let bytes = absent_as_none(fs::read(&path)).map_err(at(&path))?.unwrap_or_default();
            for line in
                bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
            {
                match serde_json::Deserializer::from_slice(line).into_iter().next() {
                    Some(Ok(receipt)) => receipts.push(receipt),
                    _ => tracing::warn!(
                        "{} has an incomplete entry, which is skipped",
                        path.display()
                    ),
                }
            }
        }
        Ok(receipts)
    }

    pub fn remove(self) -> Result<(), StoreError> {
        remove_folder(&self.folder)
    }
}

/// Copies every process's journal to another data folder, where it will be taken for a dead one's.
pub(crate) fn copy_journals(from: &Path, to: &Path) -> Result<(), StoreError> {
    let from = from.join(FOLDER);
    let to = to.join(FOLDER);
    if !from.exists() {
        return Ok(());
    }
    for process in processes(&from)? {
        make_private_folder(&to.join(&process))?;
        for path in SEGMENTS.map(|name| Path::new(&process).join(name)) {
            let source = from.join(&path);
            let copy = to.join(&path);
            let bytes = absent_as_none(fs::read(&source)).map_err(at(&source))?.unwrap_or_default();
            let write = |mut file: File| file.write_all(&bytes).and_then(|()| file.sync_all());
            File::create(&copy).and_then(write).map_err(at(&copy))?;
        }
    }
    Ok(())
}

pub(crate) fn has_journals(data_folder: &Path) -> Result<bool, StoreError> {
    let all_journals = data_folder.join(FOLDER);
    Ok(all_journals.exists() && processes(&all_journals)?.next().is_some())
}

/// The folder stays when its journals are gone, and so shows that a gateway has run here.
pub(crate) fn has_journal_folder(data_folder: &Path) -> bool {
    data_folder.join(FOLDER).exists()
}

pub(crate) fn has_live_journal(data_folder: &Path) -> Result<bool, StoreError> {
    if !has_journal_folder(data_folder) {
        return Ok(false);
    }
    let all_journals = data_folder.join(FOLDER);
    for process in processes(&all_journals)? {
        if Orphan::take(all_journals.join(process))?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn processes(all_journals: &Path) -> Result<impl Iterator<Item = String>, StoreError> {
    let entries = fs::read_dir(all_journals).map_err(at(all_journals))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    Ok(names.filter(|name| name.starts_with(PROCESS_PREFIX)))
}

fn remove_folder(folder: &Path) -> Result<(), StoreError> {
    absent_as_none(fs::remove_dir_all(folder)).map(drop).map_err(at(folder))
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
