use super::*;
use crate::api::dialect::{ALL, ANTHROPIC, COMPATIBLE, LLAMA_CPP, OPENAI, SGLANG, VLLM};

const FREE: RewriteOptions = RewriteOptions {
    stream_blocking: true,
    include_usage: true,
    running_counts: true,
    forbid_storing: false,
};

fn plan(
    members: &str,
    dialect: &Dialect,
    rewrite_options: RewriteOptions,
) -> Result<Rewrite, ApiError> {
    let body = format!(r#"{{"model":"m","messages":[]{members}}}"#);
    Rewrite::new(
        &Request::inspect(Route::Chat, body.into(), 16)?,
        &RewriteTarget::new("m", dialect, rewrite_options),
    )
}

fn under_budget(dialect: &Dialect, held: u64) -> RewriteTarget<'_> {
    RewriteTarget {
        cap: CapInputs { held: Some(held), ..CapInputs::default() },
        ..RewriteTarget::new("m", dialect, FREE)
    }
}

/// What follows `messages` in the body that the engine is sent.
fn sent(members: &str, dialect: &Dialect, rewrite_options: RewriteOptions) -> String {
    let body =
        String::from_utf8(plan(members, dialect, rewrite_options).unwrap().body.concat()).unwrap();
    body[r#"{"model":"m","messages":[]"#.len()..body.len() - 1].to_owned()
}

#[test]
fn everything_that_the_gateway_does_not_own_keeps_its_bytes() {
    let rest = r#" "messages" : [ ], "tools":[], "x":{}, "y":null, "big":12345678901234567890123,
        "f":1.10, "s":"\u00e9\/", "response_format":{"why":1,"answer":{"required":[]}}, "stream":true,
        "stream_options":{"include_usage":true} }
    "#;
    let request =
        Request::inspect(Route::Chat, format!(r#"{{ "model" : "alias",{rest}"#).into(), 16);
    let rewrite =
        Rewrite::new(&request.unwrap(), &RewriteTarget::new("real \"one\"", &COMPATIBLE, FREE))
            .unwrap();
    assert_eq!(
        rewrite.body.concat(),
        format!(r#"{{ "model" : "real \"one\"",{rest}"#).into_bytes()
    );
    assert_eq!(rewrite.injected, InjectedFields::default());
}

#[test]
fn each_dialect_is_asked_for_its_running_count() {
    let usage = r#","stream":true,"stream_options":{"include_usage":true"#;
    assert_eq!(sent("", &OPENAI, FREE), format!("{usage}}}"));
    assert_eq!(sent("", &LLAMA_CPP, FREE), format!(r#"{usage}}},"timings_per_token":true"#));
    for dialect in [&VLLM, &SGLANG] {
        assert_eq!(sent("", dialect, FREE), format!(r#"{usage},"continuous_usage_stats":true}}"#));
    }
}

#[test]
fn a_client_cannot_turn_the_counts_off() {
    let off = r#","stream":false,"stream_options":{"include_usage":false,"x":1},"timings_per_token":false"#;
    let on =
        r#","stream":true,"stream_options":{"x":1,"include_usage":true},"timings_per_token":true"#;
    assert_eq!(sent(off, &LLAMA_CPP, FREE), on);
}

#[test]
fn an_upstream_can_turn_every_addition_off() {
    let none = RewriteOptions {
        stream_blocking: false,
        include_usage: false,
        running_counts: false,
        forbid_storing: false,
    };
    for dialect in ALL {
        assert_eq!(sent("", dialect, none), "");
        assert_eq!(sent(r#","stream":true"#, dialect, none), r#","stream":true"#);
    }
}

#[test]
fn unsafe_options_stay_blocking_and_lose_their_stream_options() {
    let tools = r#","tools":[{"type":"function"}]"#;
    let cases: [(&str, &Dialect); 12] = [
        (r#","best_of":2"#, &OPENAI),
        (r#","use_beam_search":true"#, &VLLM),
        (r#","prompt_logprobs":-1"#, &VLLM),
        (r#","echo":true"#, &VLLM),
        (r#","audio":{"format":"wav"}"#, &OPENAI),
        (r#","web_search_options":{}"#, &OPENAI),
        (r#","tools":[{"type":"custom"}]"#, &OPENAI),
        (r#","logprobs":true"#, &LLAMA_CPP),
        (&format!(r#","logprobs":true{tools}"#), &COMPATIBLE),
        (tools, &VLLM),
        (r#","return_token_ids":true"#, &SGLANG),
        (r#","return_meta_info":true"#, &COMPATIBLE),
    ];
    for (members, dialect) in cases {
        assert_eq!(sent(&format!(r#"{members},"stream_options":{{}}"#), dialect, FREE), members);
    }
}

#[test]
fn options_that_are_off_or_safe_do_not_stop_streaming() {
    let cases: [(&str, &Dialect); 4] = [
        (r#","echo":false,"best_of":null,"logprobs":false"#, &LLAMA_CPP),
        (r#","tools":[]"#, &VLLM),
        (r#","tools":[{"type":"function"}],"n":2"#, &LLAMA_CPP),
        (r#","logprobs":true,"n":2"#, &COMPATIBLE),
    ];
    for (members, dialect) in cases {
        assert!(sent(members, dialect, FREE).contains(r#""stream":true"#), "{members}");
    }
}

#[test]
fn choices_that_the_engine_would_undercount_are_refused() {
    for members in [r#","n":2,"logprobs":true"#, r#","n":2,"n_cmpl":2,"logprobs":true"#] {
        let error = plan(members, &LLAMA_CPP, FREE).err().unwrap();
        assert_eq!((error.code, error.param.as_deref()), (Code::UnsupportedParameter, Some("n")));
    }
    assert!(plan(r#","n":2,"logprobs":true,"stream":true"#, &LLAMA_CPP, FREE).is_ok());
}

#[test]
fn a_budget_never_gives_openai_both_caps() {
    for (given, sent) in
        [("", r#","max_completion_tokens":5"#), (r#","max_tokens":9"#, r#","max_tokens":5"#)]
    {
        let start = r#"{"model":"m","messages":[],"echo":true"#;
        let request =
            Request::inspect(Route::Chat, format!("{start}{given}}}").into(), 16).unwrap();
        let rewrite = Rewrite::new(&request, &under_budget(&OPENAI, 5)).unwrap();
        assert_eq!(rewrite.body.concat(), format!("{start}{sent}}}").into_bytes());
    }
}

#[test]
fn an_upstream_is_not_sent_reasoning_that_it_would_refuse() {
    let uuid = "0123456789abcdef0123456789abcdef";
    let cases = [
        (Route::Messages, &SGLANG, "chat:reasoning", false),
        (Route::Messages, &SGLANG, uuid, true),
        (Route::Messages, &ANTHROPIC, uuid, false),
        (Route::Messages, &ANTHROPIC, "c2ln", true),
        (Route::Responses, &VLLM, "chat:reasoning", false),
        (Route::Responses, &SGLANG, "sglang-reasoning-v1.SG0", true),
        (Route::Responses, &OPENAI, "sglang-reasoning-v1.SG0", false),
        (Route::Responses, &OPENAI, "gAAAA", true),
    ];
    for (route, dialect, signature, is_kept) in cases {
        let block =
            serde_json::json!({"type": "thinking", "thinking": "Hm", "signature": signature});
        let item = serde_json::json!({"type": "reasoning", "encrypted_content": signature});
        let body = match route {
            Route::Messages => format!(
                r#"{{"model":"m","max_tokens":9,"messages":[{{"role":"assistant","content":[{block}]}}]}}"#
            ),
            _ => format!(r#"{{"model":"m","input":[{{"role":"user","content":"Hi"}},{item}]}}"#),
        };
        let request = Request::inspect(route, body.into(), 16).unwrap();
        let sent = Rewrite::new(&request, &under_budget(dialect, 99)).unwrap().body.concat();
        assert_eq!(
            String::from_utf8_lossy(&sent).contains(signature),
            is_kept,
            "{} {signature}",
            dialect.name
        );
    }
}
