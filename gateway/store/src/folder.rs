//! The files in a data folder: private to their owner, used by one gateway, and never replaced unnoticed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::sql::Result;
use crate::{StoreError, at, ledger};

const OWNER_ONLY: u32 = 0o600;
const OTHERS_MAY_READ: u32 = 0o004;

/// A database file, as it was when it was opened.
pub(crate) struct DatabaseFile {
    pub path: PathBuf,
    inode: u64,
}

pub fn make_private_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

/// Fails if a gateway is running on the folder. Until the result is dropped, any other that is starting waits.
pub(crate) fn lock_for_start(folder: &Path) -> Result<File> {
    let handle = File::open(folder).map_err(at(folder))?;
    handle.lock().map_err(at(folder))?;
    if ledger::has_live_journal(folder)? {
        return Err(StoreError::Misplaced(
            "another gateway is running on it; stop that one, replace it with `--upgrade`, or give this one a folder of its own",
        ));
    }
    Ok(handle)
}

impl DatabaseFile {
    pub const LOST: StoreError = StoreError::Misplaced(
        "its database, tacho.db, is missing or empty, though the folder has been used; restore a backup, or delete `journal` beside it to start with no keys and no receipts",
    );

    /// Makes the file if the folder is new. SQLite gives its other files the same permissions.
    pub fn open(path: PathBuf, is_folder_used: bool) -> Result<DatabaseFile> {
        // This comes first, since SQLite deletes the write-ahead log of an empty file.
        if is_folder_used
            && fs::metadata(&path)
                .map_or_else(|error| error.kind() == ErrorKind::NotFound, |file| file.len() == 0)
        {
            return Err(DatabaseFile::LOST);
        }
        match File::options().write(true).create_new(true).mode(OWNER_ONLY).open(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(&path)(error)),
            _ => {}
        }
        for suffix in ["", "-wal", "-shm"] {
            let mut file = path.clone().into_os_string();
            file.push(suffix);
            if fs::metadata(&file).is_ok_and(|file| file.mode() & OTHERS_MAY_READ != 0)
                && let Err(error) = fs::set_permissions(&file, Permissions::from_mode(OWNER_ONLY))
            {
                tracing::warn!(
                    "{} can be read by anyone, and cannot be made private: {error}",
                    file.display()
                );
            }
        }
        let inode = fs::metadata(&path).map_err(at(&path))?.ino();
        Ok(DatabaseFile { path, inode })
    }

    /// Writes to a file that has been removed succeed, and are gone when the process ends.
    pub fn require_in_place(&self) -> Result<()> {
        let found = fs::metadata(&self.path).map_err(at(&self.path))?;
        if found.ino() == self.inode && found.len() > 0 {
            return Ok(());
        }
        Err(at(&self.path)(std::io::Error::other(
            "it was replaced or emptied while the gateway ran",
        )))
    }
}
