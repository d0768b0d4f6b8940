//! `tacho backup`.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

#[test]
fn a_backup_under_load_has_every_reply_that_had_ended_and_can_be_served() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    let (ended, is_done) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("a 'copy'");
    let expected = std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..5_000).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                let id = tacho.chat(request(false)).id().to_owned();
                ended.lock().unwrap().push(id);
            }
        });
        eventually(|| (tacho.receipts().len() > 20).then_some(()));
        // With the database locked, the latest receipts are certain to be in the journal alone.
        let lock = tacho.database();
        lock.execute_batch("PRAGMA busy_timeout = 5000; BEGIN IMMEDIATE").unwrap();
        let stored = ended.lock().unwrap().len();
        let expected =
            eventually(|| Some(ended.lock().unwrap().clone()).filter(|ids| ids.len() > stored + 5));
        let output = tacho.cli(&["backup"]).arg(&copy).output().unwrap();
        is_done.store(true, Ordering::SeqCst);
        assert!(output.status.success(), "{output:?}");
        expected
    });
    let again = tacho.cli(&["backup"]).arg(&copy).output().unwrap();
    assert!(String::from_utf8_lossy(&again.stderr).contains("it exists"), "{again:?}");

    let restored = tacho.another_on(&copy);
    let receipts = restored.receipts();
    let ids =
        receipts.iter().map(|receipt| receipt["id"].as_str().unwrap()).collect::<HashSet<&str>>();
    assert!(expected.iter().all(|id| ids.contains(id.as_str())));
    assert_eq!(restored.every("usage?limit=1")[0]["requests"], receipts.len());
    assert_eq!(restored.chat(request(false)).status, 200);
}

#[test]
fn a_folder_with_no_store_is_not_backed_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut backup = command();
    let output =
        backup.args(["backup", "copy", "--data-dir", "."]).current_dir(&folder).output().unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("tacho.db")
    );
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
