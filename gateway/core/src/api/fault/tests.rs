use serde_json::json;

use super::*;
use crate::api::dialect::{COMPATIBLE, LLAMA_CPP, OLLAMA, OPENAI};

fn read(status: u16, body: &str, dialect: &Dialect) -> Fault {
    Fault::read(body.as_bytes(), StatusCode::from_u16(status).unwrap(), dialect)
}

#[track_caller]
fn assert_cause(cause: Cause, dialect: &Dialect, messages: &[(u16, &str)]) {
    for (status, message) in messages {
        let body = json!({"error": {"message": message}}).to_string();
        assert_eq!(read(*status, &body, dialect).cause, cause, "{status} {message}");
    }
}

#[test]
fn the_message_and_status_are_found_in_every_shape() {
    let cases = [
        (r#"{"error":{"message":"busy","code":503}}"#, Some("busy"), Some(503)),
        (r#"{"error":{"message":"busy","http_status_code":422}}"#, Some("busy"), Some(422)),
        (r#"{"error":{"message":"busy","code":"overloaded"}}"#, Some("busy"), None),
        (r#"{"object":"error","message":"busy","code":400}"#, Some("busy"), Some(400)),
        (r#"[{"error":{"message":"busy","code":503}}]"#, Some("busy"), Some(503)),
        (r#"{"error":"busy"}"#, Some("busy"), None),
        (r#"{"detail":"busy"}"#, Some("busy"), None),
        (r#"{"detail":[{"loc":["n"],"msg":"no","input":"x"}]}"#, Some(r#"["n"]: "no""#), None),
        (r#"{"x_groq":{"error":"busy"}}"#, Some("busy"), None),
        ("busy\n", Some("busy"), None),
        ("<html>busy</html>", None, None),
    ];
    for (body, message, status) in cases {
        let fault = read(200, body, &COMPATIBLE);
        assert_eq!(
            (fault.message.as_deref(), fault.status.map(u16::from)),
            (message, status),
            "{body}"
        );
    }
}

#[test]
fn a_long_prompt_is_known_in_every_providers_wording() {
    assert_cause(
        Cause::Overflow,
        &COMPATIBLE,
        &[
            (
                400,
                "request (931 tokens) exceeds the available context size (512 tokens), try increasing it",
            ),
            (500, "input (900 tokens) is too large to process. increase the physical batch size"),
            (
                400,
                "This model's maximum context length is 2048 tokens. However, your prompt contains at least 2049 input tokens, which exceeds this limit even without any output tokens.",
            ),
            (
                400,
                "This model's maximum context length is 4096 tokens. However, you requested 5100 tokens (5000 in the messages, 100 in the completion).",
            ),
            (200, "Input length (3010 tokens) exceeds the maximum allowed length (2042 tokens)."),
            (400, "the input length exceeds the context length"),
            (400, "prompt is too long: 210000 tokens > 200000 maximum"),
            (400, "Your input exceeds the context window of this model."),
            (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
            (400, "This model's maximum prompt length is 8 but the request contains 9 tokens."),
            (400, "Input is too long for requested model."),
            (400, "Current length is 9000 while limit is 8192"),
            (422, "Input validation error: `inputs` must have less than 8 tokens. Given: 9"),
        ],
    );
    let routed = r#"{"error":{"message":"Provider returned error","metadata":{"raw":"prompt is too long"}}}"#;
    assert_eq!(read(400, routed, &COMPATIBLE).cause, Cause::Overflow);
}

#[test]
fn a_large_cap_is_not_a_long_prompt() {
    assert_cause(
        Cause::NoRoomForCap,
        &COMPATIBLE,
        &[
            (
                400,
                "This model's maximum context length is 32800 tokens on this server. You requested a total of 32884 tokens: 116 tokens from the input messages and 32768 tokens for the completion.",
            ),
            (
                400,
                "This model's maximum context length is 4096 tokens. However, you requested 5100 tokens (100 in the messages, 5000 in the completion).",
            ),
            (
                400,
                "'max_tokens' is too large: 32000. The maximum context length is 16384 tokens, and the input has 9.",
            ),
            (400, "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000"),
            (
                422,
                "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 9 `inputs` tokens and 5000 `max_new_tokens`",
            ),
        ],
    );
    assert_cause(
        Cause::CapTooLarge,
        &COMPATIBLE,
        &[
            (
                400,
                "max_tokens is too large: 32768. This model supports at most 16384 completion tokens",
            ),
            (400, "max_tokens: 32768 > 4096, which is the maximum allowed number of output tokens"),
            (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"),
            (400, "The maximum tokens you requested exceeds the model limit of 4096."),
        ],
    );
    assert_cause(
        Cause::Client,
        &COMPATIBLE,
        &[
            (400, "min_tokens must be less than or equal to max_tokens=500, got 9000."),
            (400, "`max_tokens` must be greater than `thinking.budget_tokens`."),
            (
                400,
                "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16",
            ),
        ],
    );
}

#[test]
fn the_operators_account_is_not_the_clients_fault() {
    assert_cause(
        Cause::Account,
        &OPENAI,
        &[
            (401, "no"),
            (402, "no"),
            (403, "no"),
            (404, "no"),
            (400, "Your credit balance is too low to access the Anthropic API."),
            (400, "API key not valid. Please pass a valid API key."),
            (429, "Insufficient balance or no resource package."),
        ],
    );
    let no_credit =
        r#"{"error":{"message":"You exceeded your current quota","code":"insufficient_quota"}}"#;
    assert_eq!(read(429, no_credit, &OPENAI).cause, Cause::Account);
    assert_cause(
        Cause::RateLimit,
        &OPENAI,
        &[(429, "You exceeded your current quota. Too many tokens")],
    );
    assert_cause(
        Cause::Client,
        &OPENAI,
        &[
            (400, "Unknown parameter: 'Your credit balance is too low'."),
            (404, "Previous response with id 'resp_1' not found."),
            (403, "The model requires moderation. Your input was flagged."),
        ],
    );
}

#[test]
fn a_500_is_the_clients_fault_only_in_the_words_that_its_engine_has_for_that() {
    let no_images =
        (500, "image input is not supported - hint: you may need to provide the mmproj");
    assert_cause(
        Cause::Client,
        &LLAMA_CPP,
        &[
            no_images,
            (500, "Failed to parse messages: Missing 'role' in message"),
            (501, "This server does not support embeddings. Start it with `--embeddings`"),
        ],
    );
    assert_cause(Cause::Client, &OLLAMA, &[(500, "invalid JSON schema in format")]);
    assert_cause(Cause::Engine, &OPENAI, &[no_images]);
    assert_cause(
        Cause::Engine,
        &LLAMA_CPP,
        &[(500, "Context size has been exceeded."), (500, "Compute error.")],
    );
}
