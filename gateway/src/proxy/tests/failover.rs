use std::sync::atomic::Ordering;

use super::rig::{HOUR_MS, Reply, Rig};

#[tokio::test(start_paused = true)]
async fn a_failure_goes_to_the_other_upstream_at_once() {
    let rig = Rig::new("").await;
    rig.a.replies([Reply::error(500)]);
    rig.b.replies([Reply::complete(&[40])]);
    let seen = rig.ask("both", true).await;
    assert_eq!((seen.status, seen.after_ms), (200, 40));
    assert_eq!(seen.attempts(), ["a least_loaded upstream_error", "b failover ok"]);
    assert_eq!(seen.receipt["upstream"], "b");
}

#[tokio::test(start_paused = true)]
async fn a_lone_upstream_is_retried_after_growing_backoffs_and_its_last_error_is_told() {
    let rig = Rig::new("[routing]\nretries = 3").await;
    rig.a.replies(vec![Reply::error(500); 4]);
    let seen = rig.ask("one", false).await;
    assert_eq!((seen.status, rig.a.call_count()), (502, 4));
    assert_eq!(seen.receipt["error"]["upstream_status"], 500);
    for (gap, base) in rig.a.gaps_ms().into_iter().zip([100, 200, 400]) {
        assert!((base / 2..=base * 3 / 2).contains(&gap), "{gap} ms for a backoff of {base}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_waited_for_only_within_retry_wait() {
    let rig = Rig::new("[routing]\nretry_wait = '10s'").await;
    rig.a.replies([
        Reply::error(429).retry_after(7),
        Reply::complete(&[0]),
        Reply::error(429).retry_after(11),
    ]);
    let waited = rig.ask("one", false).await;
    assert_eq!((waited.status, waited.after_ms), (200, 7_000));
    let passed_on = rig.ask("one", false).await;
    assert_eq!((passed_on.status, passed_on.after_ms), (429, 0));
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_upstream_is_left_without_a_retry_and_then_avoided() {
    let rig = Rig::new("[routing]\nretries = 0").await;
    rig.a.refuses_connections.store(true, Ordering::Relaxed);
    rig.b.replies(vec![Reply::complete(&[0]); 2]);
    assert_eq!(
        rig.ask("both", false).await.attempts(),
        ["a least_loaded upstream_unreachable", "b failover ok"]
    );
    assert_eq!(rig.ask("both", false).await.attempts(), ["b only_available ok"]);

    // A request that finds every upstream down checks them itself.
    assert_eq!(rig.ask("one", false).await.error_code(), "no_upstream_available");
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    rig.a.refuses_connections.store(false, Ordering::Relaxed);
    rig.a.replies([Reply::complete(&[0])]);
    assert_eq!(rig.ask("one", false).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_time_out_goes_to_the_fallback_model_and_never_to_the_same_model() {
    let rig = Rig::new("[timeouts]\nfirst_token = '30s'").await;
    rig.a.replies(vec![Reply::complete(&[HOUR_MS]); 2]);
    rig.b.replies([Reply::complete(&[500])]);
    let alone = rig.ask("both", false).await;
    assert_eq!((alone.status, alone.after_ms, rig.b.call_count()), (504, 30_000, 0));
    let backed = rig.ask("backed", false).await;
    assert_eq!((backed.status, backed.after_ms), (200, 30_500));
    assert_eq!(backed.attempts(), ["a only first_token_timeout", "b fallback_timeout ok"]);
    assert_eq!(backed.receipt["served_model"], "spare");
}

#[tokio::test(start_paused = true)]
async fn a_cut_stream_is_tried_again_only_if_the_client_has_had_no_output() {
    for (stream, attempts) in [
        (false, &["a least_loaded upstream_stream_cut", "b failover ok"][..]),
        (true, &["a least_loaded upstream_stream_cut"]),
    ] {
        let rig = Rig::new("").await;
        rig.a.replies([Reply::tokens(&[10, 10])]);
        rig.b.replies([Reply::complete(&[10])]);
        assert_eq!(rig.ask("both", stream).await.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_for_a_slot_until_the_queue_s_time_out_and_then_falls_back() {
    let rig = Rig::new("concurrency = 1\n[timeouts]\nqueue = '20s'").await;
    rig.a.replies([Reply::complete(&[15_000]), Reply::complete(&[15_000])]);
    rig.b.replies([Reply::complete(&[0])]);
    let (first, second, third) =
        tokio::join!(rig.ask("one", false), rig.ask("one", false), rig.ask("backed", false));
    let queue_ms =
        [&first, &second, &third].map(|seen| seen.receipt["latency"]["queue_ms"].as_f64().unwrap());
    assert_eq!(queue_ms, [0.0, 15_000.0, 20_000.0]);
    assert_eq!(third.attempts(), ["b fallback_queue_full ok"]);
}
