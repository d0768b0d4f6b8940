use std::time::Duration;

use http_body_util::BodyExt;
use tokio::time::sleep;

use super::rig::{HOUR_MS, Reply, Rig};

const TIMEOUTS: &str =
    "[timeouts]\nfirst_token = '50s'\nidle = '8s'\ntotal = '100s'\nkeep_alive = '15s'";

#[tokio::test(start_paused = true)]
async fn each_time_out_fires_at_its_own_time_and_stops_the_engine() {
    for (gaps_ms, code, after_ms) in [
        (vec![50_001], "first_token_timeout", 50_000),
        (vec![49_999, 7_999, 8_001], "idle_timeout", 65_998),
        (vec![7_000; 20], "total_timeout", 100_000),
    ] {
        let rig = Rig::new(TIMEOUTS).await;
        rig.a.replies([Reply::complete(&gaps_ms)]);
        let seen = rig.ask("one", false).await;
        assert_eq!(
            (seen.status, seen.error_code().as_str(), seen.after_ms),
            (504, Some(code), after_ms)
        );
        sleep(Duration::from_millis(1)).await;
        assert_eq!(rig.a.open_connections(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_without_output_does_not_stand_for_the_first_token() {
    let rig = Rig::new(TIMEOUTS).await;
    let role = r#"{"choices":[{"index":0,"delta":{"role":"assistant"}}]}"#;
    rig.a
        .replies([Reply::tokens(&[]).event(20_000, role).event(20_000, role).event(HOUR_MS, role)]);
    let seen = rig.ask("one", false).await;
    assert_eq!((seen.error_code().as_str(), seen.after_ms), (Some("first_token_timeout"), 50_000));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_kept_alive_until_its_first_token_and_a_later_failure_is_an_event() {
    let rig = Rig::new(TIMEOUTS).await;
    rig.a.replies([Reply::complete(&[46_000, 7_000, 7_000, 7_000]), Reply::complete(&[HOUR_MS])]);
    let served = rig.ask("one", true).await;
    assert_eq!(served.body.matches(": keep-alive").count(), 3);
    assert_eq!(served.receipt["latency"]["ttft_ms"], 46_000.0);
    let failed = rig.ask("one", true).await;
    assert_eq!((failed.status, failed.after_ms), (200, 50_000));
    assert!(failed.body.contains("first_token_timeout"), "{}", failed.body);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_stops_reading_is_cut_off_and_the_upstream_is_not_blamed() {
    let rig = Rig::new("[timeouts]\nclient = '30s'\nidle = '8s'").await;
    rig.a.replies([Reply::complete(&[0; 5_000])]);
    let (head, body) = rig.send("one", true).await.into_parts();
    sleep(Duration::from_secs(29)).await;
    assert_eq!(rig.gateway.requests_in_flight(), 1);
    sleep(Duration::from_secs(2)).await;
    let receipt = rig.receipt(&head.headers).await;
    assert_eq!(
        (&receipt["outcome"], &receipt["error"]["code"]),
        (&"cancelled".into(), &"client_stalled".into())
    );
    assert!(!body.collect().await.unwrap().to_bytes().ends_with(b"[DONE]\n\n"));
}
