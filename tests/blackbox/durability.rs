//! That a reply which a client saw complete is in the ledger, once, whatever happens to the process.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use crate::support::*;

/// Sends requests over one connection until the gateway dies, and returns the ids of those that ended.
fn completed_until_death(client: &Client, stream: bool) -> Vec<String> {
    let bytes = client.bytes("POST", CHAT, &request(stream).to_string());
    let mut completed = Vec::new();
    let Ok(mut call) = client.try_raw(b"") else { return completed };
    while completed.len() < 100_000 {
        match call.socket().write_all(&bytes).and_then(|()| call.try_finish()) {
            Ok(reply) if reply.status == 200 => completed.push(reply.id().into()),
            Ok(reply) => panic!("{}", reply.text()),
            Err(_) => {
                // A client that has seen `[DONE]` does not wait for the end of the body.
                completed.extend(call.so_far().has_done().then(|| call.so_far().id().into()));
                break;
            }
        }
    }
    completed
}

#[test]
fn kill_9_under_load_loses_no_completed_reply_and_doubles_none() {
    let (_upstream, mut tacho) = rig("compatible", "[log]\nrequests = false");
    let mut random = fastrand::Rng::with_seed(6);
    let mut completed = Vec::new();
    for _ in 0..25 {
        let client = tacho.client.clone();
        std::thread::scope(|scope| {
            let client = &client;
            let clients: Vec<_> = (0..6)
                .map(|n| scope.spawn(move || completed_until_death(client, n % 2 == 0)))
                .collect();
            sleep_ms(random.u64(30..600));
            tacho.kill();
            completed.extend(clients.into_iter().flat_map(|thread| thread.join().unwrap()));
        });
        tacho = tacho.another();
    }
    let receipts = tacho.receipts();
    let by_id: HashMap<_, _> =
        receipts.iter().map(|receipt| (receipt["id"].as_str().unwrap(), receipt)).collect();
    assert!(completed.len() > 100, "there was no load to speak of");
    assert_eq!(
        (by_id.len(), HashSet::<&String>::from_iter(&completed).len()),
        (receipts.len(), completed.len())
    );
    for id in &completed {
        let receipt = by_id.get(id.as_str()).unwrap_or_else(|| panic!("{id} is lost"));
        assert_has(receipt, json!({"outcome": "ok", "tokens": {"input": 5, "output": 2}}));
    }
    assert_eq!(
        tacho.database().query_row("PRAGMA integrity_check", [], |row| row.get(0)),
        Ok("ok".to_owned())
    );
}

fn open_requests(tacho: &Tacho) -> u32 {
    tacho.database().query_row("SELECT count(*) FROM open_requests", [], |row| row.get(0)).unwrap()
}

#[cfg(target_os = "linux")]
#[test]
fn a_request_is_interrupted_only_when_its_own_process_dies() {
    let (upstream, mut first) = rig("compatible", "");
    upstream.answer(|wire| wire.event(text("a")).stall());
    let mut call = first.client.header("x-tacho-user", "ann").send("POST", CHAT, request(true));
    let id = call.head().id().to_owned();
    eventually(|| (open_requests(&first) == 1).then_some(()));

    let mut second = first.upgraded();
    sleep_ms(1_500);
    assert!(second.receipts().is_empty(), "a live process's request was closed");

    first.kill();
    let expected = json!({
        "id": id, "outcome": "interrupted", "status": null, "end_user": "ann", "cost": "0.0000019",
        "tokens": {"input": 15, "output": 1, "source": "estimated"}, "latency": {"total_ms": null},
    });
    assert_has(&second.nth_receipt(1), expected);
    assert_eq!(open_requests(&second), 0);
    second.restart();
    assert_eq!(second.receipts().len(), 1);
}

#[test]
fn an_interrupted_request_is_charged_what_its_client_was_last_known_to_have() {
    let (upstream, mut tacho) = rig("vllm", "");
    let counted = |output| with(text("a"), json!({"usage": usage(5_000, output)["usage"]}));
    upstream.answer(move |wire| wire.event(counted(1)).pause(1_200).event(counted(60)).stall());
    let client = tacho.client_of(
        json!({"name": "team", "limits": {"budgets": [{"tokens": 99_000, "per": "total"}]}}),
        json!({}),
    );
    let _calls = [true, false].map(|stream| client.send("POST", CHAT, request(stream)));
    let sql = "SELECT count(*) FROM open_requests WHERE receipt ->> '$.tokens.output' = 60";
    eventually(|| (tacho.database().query_row(sql, [], |row| row.get(0)) == Ok(1)).then_some(()));
    tacho.restart();

    tacho.nth_receipt(2);
    for receipt in tacho.receipts() {
        let tokens = if receipt["stream"] == true {
            json!({"input": 5_000, "output": 60, "source": "estimated"})
        } else {
            json!({"input": null, "output": null})
        };
        assert_has(&receipt, json!({"outcome": "interrupted", "tokens": tokens}));
    }
    let spent =
        || tacho.admin.get("/admin/v1/tenants/team/quota").json()["budgets"][0]["spent"].take();
    eventually(|| (spent() == 5_060).then_some(()));
}

#[test]
fn a_long_request_that_ends_is_no_longer_open() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(|wire| wire.event(text("a")).stall());
    let call = tacho.client.send("POST", CHAT, request(true));
    eventually(|| (open_requests(&tacho) == 1).then_some(()));
    drop(call);
    tacho.nth_receipt(1);
    assert_eq!(open_requests(&tacho), 0);
    tacho.kill();
    assert_eq!(tacho.another().nth_receipt(1)["outcome"], "cancelled");
}

#[test]
fn a_locked_database_delays_nothing_and_loses_nothing() {
    let (_upstream, mut tacho) = rig("compatible", "");
    let holder = tacho.database();
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    for _ in 0..10 {
        sleep_ms(100);
        assert_eq!(tacho.receipt(&tacho.chat(request(false)))["outcome"], "ok");
    }
    tacho.kill();
    drop(holder);
    assert_eq!(tacho.another().receipts().len(), 10);
}

#[test]
fn with_full_durability_a_reply_ends_only_once_its_receipt_is_on_the_disk() {
    let (_upstream, tacho) = rig("compatible", "[ledger]\ndurability = \"full\"");
    for count in 1..=10 {
        assert_eq!(tacho.chat(request(count % 2 == 0)).status, 200);
        assert_eq!(
            tacho.database().query_row("SELECT count(*) FROM receipts", [], |row| row.get(0)),
            Ok(count)
        );
    }
    // With the database held by someone else, the synced journal serves as well.
    let holder = tacho.database();
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(tacho.chat(request(false)).status, 200);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_fails_replies_in_place_of_losing_them_and_is_recovered_from() {
    use rustix::process::{Resource, Rlimit, prlimit};

    let (upstream, tacho) = rig("compatible", "");
    let limit_files_to = |bytes| {
        prlimit(Some(tacho.pid()), Resource::Fsize, Rlimit { current: bytes, maximum: None })
            .unwrap()
    };
    upstream.answer(|wire| wire.event(text("a")).pause(300).events([finish(), usage(5, 1)]).done());
    let mut running = tacho.client.send("POST", CHAT, request(true));
    running.head();
    limit_files_to(Some(100));

    let cut_short = running.finish();
    assert_eq!(cut_short.assert_error_event()["code"], "ledger_unavailable");
    tacho.chat(request(false)).assert_error(503, "ledger_unavailable");
    assert_eq!(
        [tacho.client.get("/readyz").status, tacho.client.get("/healthz").status],
        [503, 200]
    );
    sleep_ms(600);
    assert_eq!(tacho.client.get("/readyz").status, 503);

    limit_files_to(None);
    eventually(|| (tacho.client.get("/readyz").status == 200).then_some(()));
    assert_has(
        &tacho.nth_receipt(1),
        json!({"id": cut_short.id(), "outcome": "failed", "error": {"code": "ledger_unavailable"}}),
    );
    assert!(tacho.chat(request(true)).has_done());
}
