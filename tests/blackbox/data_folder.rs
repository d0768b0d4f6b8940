//! A data folder that is shared, removed, emptied or open to others.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::*;

#[test]
fn a_second_gateway_is_refused_a_folder_that_is_in_use() {
    let (_upstream, mut tacho) = rig("compatible", "");
    assert!(tacho.failure_of_another().contains("another gateway is running on it"));
    assert_eq!(tacho.chat(request(false)).status, 200);
    tacho.restart();
    assert_eq!(tacho.receipts().len(), 1);
}

#[test]
fn a_store_that_is_taken_away_fails_readiness_and_requests_and_the_log_says_why() {
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 4] = [
        (|store| fs::remove_dir_all(store).unwrap(), "tacho.db: No such file"),
        (|store| fs::remove_dir_all(store.join("journal")).unwrap(), "journal/process-"),
        (|store| fs::write(store.join("tacho.db"), "").unwrap(), "replaced or emptied"),
        (
            |store| {
                fs::copy(store.join("tacho.db"), store.join("copy")).unwrap();
                fs::rename(store.join("copy"), store.join("tacho.db")).unwrap();
            },
            "replaced or emptied",
        ),
    ];
    for (damage, cause) in damages {
        let (_upstream, tacho) = rig("compatible", "");
        damage(&tacho.store_dir());
        eventually(|| (tacho.client.get("/readyz").status == 503).then_some(()));
        tacho.chat(request(false)).assert_error(503, "ledger_unavailable");
        eventually(|| tacho.log().contains(cause).then_some(()));
    }
}

#[test]
fn a_used_folder_whose_database_is_missing_or_empty_is_refused_and_left_as_it_is() {
    let (_upstream, mut tacho) = rig("compatible", "");
    tacho.kill();
    let (database, log) =
        (tacho.store_dir().join("tacho.db"), tacho.store_dir().join("tacho.db-wal"));
    let before = fs::read(&log).unwrap();
    fs::write(&database, "").unwrap();
    assert!(tacho.failure_of_another().contains("is missing or empty"));
    fs::remove_file(&database).unwrap();
    assert!(tacho.failure_of_another().contains("is missing or empty"));
    assert!(fs::read(&log).unwrap() == before && !database.exists());
}

#[test]
fn the_database_is_private_whoever_made_its_folder() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let files =
        ["tacho.db", "tacho.db-wal", "tacho.db-shm"].map(|name| tacho.store_dir().join(name));
    let modes =
        || files.each_ref().map(|file| file.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes(), [0o600; 3]);
    tacho.kill();
    for file in &files {
        fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap();
    }
    tacho.restart();
    assert_eq!(modes(), [0o600; 3]);
}
