//! SIGTERM: stop admitting, drain, settle, flush, exit.

use rustix::process::Signal;

use crate::support::*;

#[test]
fn running_requests_finish_and_every_receipt_is_in_the_database() {
    let (upstream, mut tacho) = rig("compatible", "");
    (0..50).for_each(|_| assert_eq!(tacho.chat(request(false)).status, 200));
    let mut idle = tacho.client.send("GET", "/healthz", "");
    idle.try_finish().unwrap();
    upstream
        .answer(|wire| wire.event(text("a")).pause(1_500).events([finish(), usage(5, 1)]).done());
    let mut running = tacho.client.send("POST", CHAT, request(true));
    running.head();

    tacho.signal(Signal::TERM);
    eventually(|| tacho.client.try_raw(b"").err());
    tacho.admin.get("/readyz").assert_error(503, "shutting_down");
    assert!(running.finish().has_done());
    assert!(tacho.wait().success());
    assert_eq!(tacho.log().matches("\"message\":\"request\"").count(), 51);

    // The database file alone must hold it all, since that is what people copy.
    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(tacho.data_dir().join("tacho.db"), copy.path()).unwrap();
    let copy = rusqlite::Connection::open(copy.path()).unwrap();
    assert_eq!(
        copy.query_row("SELECT count(*) FROM receipts WHERE outcome = 'ok'", [], |row| row.get(0)),
        Ok(51)
    );
}

#[test]
fn requests_that_outlast_the_drain_or_a_second_signal_are_cancelled_and_told_so() {
    for (drain, second_signal) in [("300ms", None), ("1h", Some(Signal::INT))] {
        let (upstream, mut tacho) = rig("compatible", &format!("[timeouts]\ndrain = \"{drain}\""));
        upstream.answer(|wire| wire.event(text("a")).stall());
        let [mut streaming, blocking] =
            [true, false].map(|stream| tacho.client.send("POST", CHAT, request(stream)));
        streaming.head();
        upstream.wait_for_posts(2);

        tacho.signal(Signal::TERM);
        eventually(|| tacho.client.try_raw(b"").err());
        second_signal.inspect(|&signal| tacho.signal(signal));
        assert_eq!(streaming.finish().assert_error_event()["code"], "shutting_down");
        blocking.finish().assert_error(503, "shutting_down");
        assert!(tacho.wait().success());

        let cancelled = json!({"outcome": "cancelled", "error": {"code": "shutting_down"}});
        assert_has(&tacho.another().receipts().into(), json!([cancelled, cancelled]));
    }
}
