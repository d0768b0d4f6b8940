use http::StatusCode;
use serde_json::json;

use super::*;
use crate::protocol::dialect::COMPATIBLE;

fn refusal(message: &str) -> Fault {
    let body = json!({"error": {"message": message}}).to_string();
    Fault::read(body.as_bytes(), StatusCode::BAD_REQUEST, &COMPATIBLE)
}

fn edits(list: &[Edit]) -> Edits {
    let mut edits = Edits::default();
    list.iter().for_each(|&edit| edits.add(edit));
    edits
}

fn capped(tokens: u64, is_streamed: bool) -> Sent {
    let cap = Some(SentCap { tokens, is_added: true, is_required: false });
    Sent { cap, is_streamed, ..Sent::default() }
}

#[test]
fn the_edit_that_a_refusal_names_is_left_out() {
    let all = [
        Edit::Stream,
        Edit::Usage,
        Edit::RunningCount,
        Edit::UsualCapName,
        Edit::CacheSalt,
        Edit::Chat,
    ];
    let sent = Sent { edits: edits(&all), ..Sent::default() };
    let served = Workarounds::default().after_success(&sent);
    let cases = [
        ("Your organization must be verified to stream this model.", Edit::Stream),
        ("json_schema does not support streaming", Edit::Stream),
        ("stream_options: Extra inputs are not permitted", Edit::Stream),
        (
            "stream_options.continuous_usage_stats: Extra inputs are not permitted",
            Edit::RunningCount,
        ),
        (
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            Edit::UsualCapName,
        ),
        ("Parameter 'cache_salt' is not supported with engine V0.", Edit::CacheSalt),
        ("Tools with reasoning_effort are not supported here. Use /v1/responses.", Edit::Chat),
    ];
    for (message, edit) in cases {
        let next = served.after_refusal(&sent, &refusal(message));
        assert_eq!(next.map(|next| next.refused), Some(edits(&[edit])), "{message}");
    }
    for message in ["The upstream provider refused the temperature.", "prompt is too long"] {
        assert_eq!(served.after_refusal(&sent, &refusal(message)), None, "{message}");
    }
}

#[test]
fn a_refusal_that_names_nothing_clears_one_suspect_after_another() {
    let (vague, streamed) =
        (refusal("Bad request"), Sent { edits: edits(&[Edit::Stream]), ..capped(9_000, true) });
    let blocking = Workarounds::default().after_refusal(&streamed, &vague).unwrap();
    assert_eq!((blocking.refused, blocking.least_refused_cap), (edits(&[Edit::Stream]), None));
    let uncapped = blocking.after_refusal(&capped(9_000, false), &vague).unwrap();
    assert_eq!((uncapped.refused, uncapped.least_refused_cap), (Edits::default(), Some(9_000)));
    assert_eq!(uncapped.after_refusal(&Sent { cap: None, ..streamed }, &vague), None);
}

#[test]
fn a_cap_is_given_up_only_where_something_else_keeps_the_reply_within_it() {
    let after =
        |sent: Sent, message| Workarounds::default().after_refusal(&sent, &refusal(message));
    let stated =
        "max_tokens is too large: 32768. This model supports at most 16384 completion tokens";
    assert_eq!(after(capped(32_768, false), stated).unwrap().output_limit, Some(16_384));
    let exclusive = "maxOutputTokens is 32768 but the supported range is from 1 (inclusive) to 8193 (exclusive)";
    assert_eq!(after(capped(32_768, false), exclusive).unwrap().output_limit, Some(8_192));

    assert!(after(capped(32_768, true), "max_tokens is too large").is_some());
    assert_eq!(after(capped(32_768, false), "max_tokens is too large"), None);
    let forced = "min_tokens must be less than or equal to max_tokens=500, got 90000.";
    assert_eq!(after(capped(500, true), forced), None);
}

#[test]
fn a_request_is_sent_again_only_a_few_times() {
    let cap = Some(SentCap { tokens: 1 << 40, is_added: false, is_required: true });
    let (sent, fault) = (Sent { cap, ..Sent::default() }, refusal("max_tokens is too large"));
    let tries = std::iter::successors(Some(Workarounds::default()), |last| {
        last.after_refusal(&sent, &fault)
    });
    assert_eq!(tries.count(), 1 + usize::from(MAX_RESENDS));
}
