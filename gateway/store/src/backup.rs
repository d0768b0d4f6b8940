//! Copies a store, whether or not a gateway is using it, into a folder that can be served as it is.

use std::fs::{self, File};
use std::path::Path;

use rusqlite::OpenFlags;

use super::secrets::random_name;
use super::sql::{Connection, Value, sqlite};
use super::{StoreError, at, cluster, database, ledger, make_private_folder, migrations};

/// Nothing is migrated, so the copy opens in the release that wrote the store. Gives its size in bytes.
pub fn back_up(folder: &Path, destination: &Path) -> Result<u64, StoreError> {
    if cluster::is_replica_folder(folder) {
        return Err(StoreError::Misplaced(
            "it is a replica's, and the cluster's data is in PostgreSQL; back that up with pg_dump",
        ));
    }
    let source = folder.join(database::FILE_NAME);
    fs::metadata(&source).map_err(at(&source))?;
    if fs::read_dir(destination)
        .map_or(destination.exists(), |mut entries| entries.next().is_some())
    {
        return Err(at(destination)(std::io::Error::other(
            "it exists; name a new or empty folder",
        )));
    }
    // Under this name nobody can take half a copy for a whole one.
    let mut draft = destination.components().as_path().as_os_str().to_owned();
    draft.push(random_name::<4>(".unfinished-"));
    let draft = Path::new(&draft);
    make_private_folder(draft)?;
    let finished = fill(folder, draft).and_then(|size| {
        fs::rename(draft, destination).map_err(at(destination))?;
        sync(&destination.join(".."))?;
        Ok(size)
    });
    finished.inspect_err(|_| drop(fs::remove_dir_all(draft)))
}

fn fill(folder: &Path, draft: &Path) -> Result<u64, StoreError> {
    // A receipt leaves its journal only once it is in the database, so this order misses none.
    ledger::copy_journals(folder, draft)?;

    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let source = rusqlite::Connection::open_with_flags(folder.join(database::FILE_NAME), flags)?;
    let source = Connection::Sqlite(source);
    sqlite::wait_at_most(&source, sqlite::BUSY_TIMEOUT)?;
    migrations::SINGLE.format_of(&source)?;
    let copy = std::path::absolute(draft.join(database::FILE_NAME)).map_err(at(draft))?;
    let path = Value::Blob(copy.as_os_str().as_encoded_bytes().into());
    source.execute("VACUUM INTO CAST(? AS TEXT)", &[path])?;
    sync(&copy)?;
    sync(draft)?;
    Ok(fs::metadata(&copy).map_err(at(&copy))?.len())
}

fn sync(path: &Path) -> Result<(), StoreError> {
    File::open(path).and_then(|file| file.sync_all()).map_err(at(path))
}
