use http::StatusCode;
use serde_json::json;

use super::*;
use crate::api::dialect::COMPATIBLE;

fn refusal(message: &str) -> Fault {
    let body = json!({"error": {"message": message}}).to_string();
    Fault::read(body.as_bytes(), StatusCode::BAD_REQUEST, &COMPATIBLE)
}

fn edits(list: &[Edit]) -> Edits {
    let mut edits = Edits::default();
    for &edit in list.iter() {
        edits.add(edit);
    }
    edits
}

fn capped(tokens: u64, is_streamed: bool) -> AppliedEdits {
    let cap = Some(SentCap { tokens, is_required: false });
    AppliedEdits { cap, is_streamed, ..AppliedEdits::default() }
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
    let sent = AppliedEdits { edits: edits(&all), ..AppliedEdits::default() };
    let served = Workarounds::default()
        .after_success(&AppliedEdits { edits: edits(&[Edit::Stream]), ..sent });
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
    let (vague, streamed) = (
        refusal("Bad request"),
        AppliedEdits { edits: edits(&[Edit::Stream]), ..capped(9_000, true) },
    );
    let blocking = Workarounds::default().after_refusal(&streamed, &vague).unwrap();
    assert_eq!((blocking.refused, blocking.for_this_request.cap), (edits(&[Edit::Stream]), None));
    let lowered = blocking.after_refusal(&capped(9_000, false), &vague).unwrap();
    let change = Some(CapChange::LowerTo(8_192));
    assert_eq!((lowered.refused, lowered.for_this_request.cap), (Edits::default(), change));
    assert_eq!(lowered.after_refusal(&capped(4_096, true), &vague), None);
}

#[test]
fn a_guessed_cap_is_kept_only_once_it_has_been_needed_twice() {
    let served_lower = |known: Workarounds| {
        let next = known.after_refusal(&capped(32_768, true), &refusal("Provider returned error"));
        next.unwrap().after_success(&capped(16_384, true))
    };
    let once = served_lower(Workarounds::default());
    assert_eq!((once.caps.fitting, served_lower(once).caps.fitting), (None, Some(16_384)));
}

#[test]
fn one_request_s_refusal_takes_no_guard_from_the_others() {
    let sent = AppliedEdits {
        edits: edits(&[Edit::Stream, Edit::SecondCap, Edit::CacheSalt]),
        ..AppliedEdits::default()
    };
    let served = Workarounds::default().after_success(&sent);
    for message in [
        "min_tokens must be less than or equal to max_tokens=50",
        "max_tokens must be at least 16",
        "Could not load https://a.example/streams/cache_salt is not supported",
    ] {
        let cold = Workarounds::default().after_refusal(&sent, &refusal(message));
        assert!(cold.is_none_or(|next| next.allows(Edit::CacheSalt)), "{message}");
        assert_eq!(cold.is_none_or(|next| next.allows(Edit::SecondCap)), !message.contains("://"));
        assert_eq!(served.after_refusal(&sent, &refusal(message)), None, "{message}");
    }
    assert_eq!(served.after_refusal(&sent, &refusal("cache_salt is not supported")), None);
    let blocking = served.after_refusal(&sent, &refusal("The stream timed out")).unwrap();
    assert!(
        !blocking.allows(Edit::Stream)
            && blocking.after_success(&AppliedEdits::default()).allows(Edit::Stream)
    );
}

#[test]
fn an_overrun_brings_the_second_cap_back_for_good() {
    let sent = AppliedEdits { edits: edits(&[Edit::SecondCap]), ..AppliedEdits::default() };
    let pair = refusal("Give max_tokens or max_completion_tokens, not both");
    let without = Workarounds::default()
        .after_refusal(&sent, &pair)
        .unwrap()
        .after_success(&AppliedEdits::default());
    assert!(!without.allows(Edit::SecondCap) && without.after_overrun().allows(Edit::SecondCap));
    assert_eq!(without.after_overrun().after_refusal(&sent, &pair), None);
    assert!(without.after_overrun().when_expired().caps.needs_explicit_cap);
}

#[test]
fn a_cap_is_fitted_to_an_account_s_tokens_a_minute() {
    let message = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 42768.";
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::PAYLOAD_TOO_LARGE] {
        let fault = Fault::read(
            json!({"error": {"message": message}}).to_string().as_bytes(),
            status,
            &COMPATIBLE,
        );
        let next = Workarounds::default().after_refusal(&capped(32_768, true), &fault).unwrap();
        assert_eq!(
            (next.for_this_request.cap, next.caps.fitting),
            (Some(CapChange::LowerTo(10_000)), Some(15_000))
        );
        assert_eq!(Workarounds::default().after_refusal(&capped(9_000, true), &fault), None);
    }
}

#[test]
fn a_cap_is_given_up_only_where_something_else_keeps_the_reply_within_it() {
    let after = |sent: AppliedEdits, message| {
        Workarounds::default().after_refusal(&sent, &refusal(message))
    };
    let stated =
        "max_tokens is too large: 32768. This model supports at most 16384 completion tokens";
    assert_eq!(after(capped(32_768, false), stated).unwrap().caps.output_limit, Some(16_384));
    let exclusive = "maxOutputTokens is 32768 but the supported range is from 1 (inclusive) to 8193 (exclusive)";
    assert_eq!(after(capped(32_768, false), exclusive).unwrap().caps.output_limit, Some(8_192));

    let grouped = "max_tokens is too large: at most 16,384 output tokens";
    assert_eq!(after(capped(32_768, false), grouped).unwrap().caps.output_limit, Some(16_384));

    let unstated = after(capped(32_768, true), "max_tokens is too large for m-2024-08-06").unwrap();
    assert_eq!((unstated.caps.output_limit, unstated.caps.fitting), (None, Some(16_384)));
    let forced = "min_tokens must be less than or equal to max_tokens=500, got 90000.";
    assert_eq!(after(capped(500, true), forced), None);
}

#[test]
fn a_request_is_sent_again_only_a_few_times() {
    let cap = Some(SentCap { tokens: 1 << 40, is_required: true });
    let (sent, fault) =
        (AppliedEdits { cap, ..AppliedEdits::default() }, refusal("max_tokens is too large"));
    let tries = std::iter::successors(Some(Workarounds::default()), |last| {
        last.after_refusal(&sent, &fault)
    });
    assert_eq!(tries.count(), 1 + usize::from(MAX_RESENDS));
}
