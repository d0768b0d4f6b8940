use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde_json::json;
use tacho_core::meter::receipt::Outcome;
use tacho_core::meter::time::Timestamp;

use super::*;
use crate::{Currency, Settings, Store};

fn entry(receipt: &Receipt) -> Vec<u8> {
    let mut entry = Vec::new();
    journal::write_entry(receipt, &mut entry);
    entry
}

/// Every field has a value of its own, so that two columns cannot be swapped unnoticed.
pub(super) fn receipt(started_at_ms: i64) -> Receipt {
    let started_at = Timestamp::from_unix_us(started_at_ms * 1000);
    serde_json::from_value(json!({
        "id": RequestId::new(started_at, rand::random()), "started_at": started_at, "trace_id": "trace",
        "tenant": "acme", "key_id": "key_1", "end_user": "O'Neil\u{0}日本", "session": "s", "tags": {"a": "\"b\""},
        "model": "m", "served_model": "served", "upstream": "u", "route": "/v1/completions", "stream": true,
        "outcome": "failed", "status": 502, "error": {"code": "from_a_later_release", "upstream_status": 500},
        "attempts": [{"upstream": "u", "reason": "only", "in_flight": 3, "status": 500, "ms": 0.1}],
        "tokens": {"input": 5, "cached_input": 4, "cache_write": 1, "output": 3, "reasoning": 2, "source": "timings"},
        "latency": {"budget_wait_ms": 1.1, "queue_ms": 1.2, "ttft_ms": 1.3, "ttft_source": "engine", "total_ms": 1.4,
                    "itl_ms": {"mean": 1.5, "p50": 1.6, "p99": 1.7, "max": 1.8}},
        "speed": {"method": "usage_wall", "tokens": 6, "ms": 2.1, "tokens_per_second": 2.2},
        "engine": {"prefill_ms": 3.1, "decode_ms": 3.2, "itl_ms": 3.3, "draft_tokens": 8, "draft_accepted": 7},
        "price": {"input": "0.10", "cached_input": "0.01", "cache_write": "0.125", "output": "0.40"},
        "service_tier": "flex", "price_source": "catalog", "provider_cost": "0.000000002",
        "lines": [{"unit": "from_a_later_release", "quantity": 1.5, "rate": "0.25", "cost": "0.000000001", "unpriced": true, "model": "o"}],
        "cost": "0.000000001", "flags": ["count_mismatch"],
        "cache": {"cause": "from_a_later_release", "message": 2, "lost_tokens": 9, "lost_ms": 4.1, "lost_cost": "0.25",
                  "previous": RequestId::new(started_at, 1), "reason": "another"},
        "stalls": {"ms": 5.1, "caused_ms": null, "unexplained_ms": 5.2, "by": [{"request": RequestId::new(started_at, 2), "ms": 5.1}]},
    }))
    .unwrap()
}

/// As in an upgrade, so that another journal may be alive.
fn open(folder: &Path) -> Arc<Ledger> {
    let currency = Currency { code: "USD".into(), former: None };
    let settings =
        Settings { currency, ledger: LedgerSettings::default(), replica: None, is_upgrade: true };
    Store::open(folder, &settings).unwrap().ledger
}

async fn record(ledger: &Arc<Ledger>, receipt: Receipt) -> RequestId {
    let recorded =
        ledger.record(receipt, Box::new(|_| panic!("the journal failed")), Box::new(|_| {}));
    recorded.await.unwrap().receipt.id
}

async fn all(ledger: &Ledger) -> Vec<Receipt> {
    ledger.list(Filter::default(), None, 100).await.unwrap().receipts
}

#[tokio::test]
async fn a_receipt_is_readable_at_once_and_comes_back_whole_after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (ledger, written) = (open(folder.path()), receipt(1));
    record(&ledger, written.clone()).await;
    assert_eq!(ledger.get(written.id).await.unwrap().as_deref(), Some(&written));
    ledger.close().unwrap();
    assert_eq!(fs::read_dir(folder.path().join("journal")).unwrap().count(), 0);

    assert_eq!(open(folder.path()).get(written.id).await.unwrap().as_deref(), Some(&written));
}

#[tokio::test]
async fn a_dead_journal_is_replayed_once_and_past_a_torn_entry() {
    let folder = tempfile::tempdir().unwrap();
    let (stored, lost, torn) = (receipt(1), receipt(2), receipt(3));
    let ledger = open(folder.path());
    record(&ledger, stored.clone()).await;
    ledger.close().unwrap();

    let (journal, mut segment) = Journal::create(folder.path()).unwrap();
    for entry in [&entry(&stored)[..], &entry(&torn)[..200], &entry(&lost), &[0; 64]] {
        segment.append(entry).unwrap();
    }
    drop(journal);
    assert_eq!(all(&open(folder.path())).await, [lost, stored]);
}

#[tokio::test]
async fn of_a_batch_that_is_cut_short_only_the_receipts_that_can_be_recovered_succeed() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = open(folder.path());
    // With no writer to swap it, the segment can be a socket, which takes a part of a write and then fails as a full disk does.
    ledger.close().unwrap();
    let (disk, mut contents) = UnixStream::pair().unwrap();
    disk.set_nonblocking(true).unwrap();
    *ledger.segment.lock() = fs::File::from(OwnedFd::from(disk)).into();

    let fail = || Box::new(|receipt: &mut Receipt| receipt.outcome = Outcome::Cancelled);
    let batch = (0..1_000).map(|time| ledger.record(receipt(time), fail(), Box::new(|_| {})));
    let mut journaled = Vec::new();
    for recorded in batch.collect::<Vec<_>>() {
        let recorded = recorded.await.unwrap();
        assert_eq!(recorded.journaled, recorded.receipt.outcome != Outcome::Cancelled);
        journaled.extend(recorded.journaled.then(|| (*recorded.receipt).clone()));
    }
    assert!((1..1_000).contains(&journaled.len()), "{}", journaled.len());

    let mut written = Vec::new();
    contents.set_nonblocking(true).unwrap();
    contents.read_to_end(&mut written).unwrap_err();
    Journal::create(folder.path()).unwrap().1.append(&written).unwrap();
    let recovered = open(folder.path()).list(Filter::default(), None, 1_000).await.unwrap();
    journaled.reverse();
    assert_eq!(recovered.receipts, journaled);
}

#[tokio::test]
async fn recovery_closes_only_a_dead_process_s_requests_and_prefers_their_real_receipts() {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::open(folder.path(), crate::migrations::SINGLE).unwrap();
    let interrupted =
        |receipt: &Receipt| Receipt { outcome: Outcome::Interrupted, ..receipt.clone() };
    let (running, cut_off, finished) = (receipt(1), receipt(2), receipt(3));

    let (alive, _) = Journal::create(folder.path()).unwrap();
    let (dead, mut segment) = Journal::create(folder.path()).unwrap();
    let connection = database.connect().unwrap();
    rows::note_open(&connection, &alive.process, &[interrupted(&running)]).unwrap();
    rows::note_open(&connection, &dead.process, &[interrupted(&cut_off), interrupted(&finished)])
        .unwrap();
    segment.append(&entry(&finished)).unwrap();
    drop(dead);

    assert_eq!(all(&open(folder.path())).await, [finished, interrupted(&cut_off)]);
    assert!(alive.folder().exists());
}

#[tokio::test]
async fn pages_cover_every_receipt_once_even_with_equal_times() {
    let folder = tempfile::tempdir().unwrap();
    let ledger = open(folder.path());
    let mut ids = Vec::new();
    for n in 0..10 {
        ids.push(record(&ledger, receipt(n / 4)).await);
    }
    ids.reverse();

    let (mut listed, mut after) = (Vec::new(), None);
    for _ in 0..5 {
        let page = ledger.list(Filter::default(), after, 2).await.unwrap();
        listed.extend(page.receipts.iter().map(|receipt| receipt.id));
        after = page.next;
        record(&ledger, receipt(100)).await;
    }
    assert_eq!((listed, after), (ids, None));
}
