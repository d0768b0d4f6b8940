use super::*;

fn inspect(route: Route, body: impl Into<Bytes>) -> Result<Request, ApiError> {
    Request::inspect(route, body.into(), 8)
}

fn chat_with(members: &str) -> Result<Request, ApiError> {
    inspect(Route::Chat, format!(r#"{{"model":"m","messages":[],{members}}}"#))
}

#[test]
fn bad_fields_are_named() {
    let cases = [
        (r#""stream":"true""#, Code::InvalidType, "stream"),
        (r#""stream":1"#, Code::InvalidType, "stream"),
        (r#""n":2.0"#, Code::InvalidType, "n"),
        (r#""n":0"#, Code::InvalidValue, "n"),
        (r#""n":5000"#, Code::InvalidValue, "n"),
        (r#""n":2,"n_cmpl":1"#, Code::InvalidValue, "n_cmpl"),
        (r#""n_cmpl":2"#, Code::InvalidValue, "n_cmpl"),
        (r#""max_tokens":"9""#, Code::InvalidType, "max_tokens"),
        (r#""user":7"#, Code::InvalidType, "user"),
        (r#""user":"\ud800""#, Code::InvalidValue, "user"),
        (r#""tools":{}"#, Code::InvalidType, "tools"),
        (r#""stream_options":true"#, Code::InvalidType, "stream_options"),
        (r#""stream_options":{"include_usage":"no"}"#, Code::InvalidType, "include_usage"),
        (r#""model":"other""#, Code::DuplicateField, "model"),
        (r#""\u006dodel":"other""#, Code::DuplicateField, "model"),
        (r#""MODEL":"other""#, Code::DuplicateField, "model"),
        (r#""max_to\u212aen\u017f":9"#, Code::DuplicateField, "max_tokens"),
        (r#""stream":null,"stream":true"#, Code::DuplicateField, "stream"),
        (
            r#""stream_options":{"include_usage":true,"include_usage":false}"#,
            Code::DuplicateField,
            "include_usage",
        ),
        (r#""stream_options":{"Include_Usage":false}"#, Code::DuplicateField, "include_usage"),
    ];
    for (members, code, param) in cases {
        let error = chat_with(members).err().unwrap_or_else(|| panic!("{members} was accepted"));
        assert_eq!((error.code, error.param.as_deref()), (code, Some(param)), "{members}");
        assert!(error.message.contains(param), "{}", error.message);
    }
}

#[test]
fn bad_bodies_are_refused() {
    let cases: [(&[u8], Code); 9] = [
        (b"", Code::InvalidJson),
        (b"[]", Code::InvalidJson),
        (br#"{"model":oops}"#, Code::InvalidJson),
        (br#"{"model":"m","messages":[]} {}"#, Code::InvalidJson),
        (b"{\"model\":\"m\",\"messages\":[\"\xff\"]}", Code::InvalidJson),
        (br#"{"model":"m","messages":[[[[[[[[]]]]]]]]}"#, Code::JsonTooDeep),
        (br#"{"messages":[]}"#, Code::MissingField),
        (br#"{"model":"m","messages":null}"#, Code::MissingField),
        (br#"{"model":"m","messages":"hi"}"#, Code::InvalidType),
    ];
    for (body, code) in cases {
        assert_eq!(inspect(Route::Chat, body).err().map(|error| error.code), Some(code));
    }
}

#[test]
fn fields_that_the_gateway_does_not_read_are_free() {
    let request = chat_with(r#""seed":1,"seed":2,"Extra":{"model":1,"model":2},"n":null"#).unwrap();
    assert_eq!((request.model.as_str(), request.choices()), ("m", 1));
}

#[test]
fn prompts_are_counted_as_engines_count_them() {
    for (prompt, choices) in
        [(r#""a""#, 2), ("[1,2,3]", 2), (r#"["a","b","c"]"#, 6), ("[[1],[2]]", 4)]
    {
        let body = format!(r#"{{"model":"m","n":2,"prompt":{prompt}}}"#);
        assert_eq!(inspect(Route::Completions, body).unwrap().choices(), choices, "{prompt}");
    }
}

#[test]
fn a_token_id_is_estimated_as_one_token() {
    let request =
        inspect(Route::Embeddings, r#"{"model":"m","input":[[50256,11],[318]]}"#).unwrap();
    assert_eq!(request.estimated_input_tokens, 3);
}

#[test]
fn an_image_is_estimated_by_an_allowance_and_not_by_its_bytes() {
    let body = format!(
        r#"{{"model":"m","messages":[{{"content":[{{"type":"image_url","image_url":{{"url":"{}"}}}}]}}]}}"#,
        "A".repeat(1_000_000)
    );
    let estimate = inspect(Route::Chat, body).unwrap().estimated_input_tokens;
    assert!((2_000..2_050).contains(&estimate), "{estimate}");
}

#[test]
fn text_in_any_field_counts_towards_the_estimate() {
    let text = "word ".repeat(1_000);
    for member in [format!(r#""tools":[{{"x":"{text}"}}]"#), format!(r#""documents":["{text}"]"#)] {
        assert!(chat_with(&member).unwrap().estimated_input_tokens > 1_000);
    }
}

#[test]
fn escapes_in_an_image_take_nothing_off_the_text() {
    let (text, image) = ("word ".repeat(10_000), r"A\u002B".repeat(100_000));
    let body = format!(
        r#"{{"model":"m","messages":[{{"content":[{{"text":"{text}"}},{{"image_url":"{image}"}}]}}]}}"#
    );
    let estimate = inspect(Route::Chat, body).unwrap().estimated_input_tokens;
    assert!((13_250..13_300).contains(&estimate), "{estimate}");
}

#[test]
fn only_images_have_a_bound_on_their_tokens() {
    let by_url = |url: &str| serde_json::json!({"type": "image_url", "image_url": {"url": url}});
    let by_source = |kind: &str| serde_json::json!({"source": {"type": "url", "url": "https://a.example/b"}, "type": kind});
    for (part, is_image) in [
        (by_url("data:image/png;base64,QUJD"), true),
        (by_url("https://a.example/cat.JPG?name=b.pdf"), true),
        (by_url("https://a.example/photo-17"), true),
        (by_source("image"), true),
        (by_url("data:application/pdf;base64,QUJD"), false),
        (by_url("https://a.example/report.pdf#page=2"), false),
        (by_source("document"), false),
    ] {
        let body =
            serde_json::json!({"model": "m", "messages": [{"role": "user", "content": [part]}]});
        let size =
            Request::inspect(Route::Chat, body.to_string().into(), 64).unwrap().prompt_size();
        assert_eq!((size.images, size.is_open_ended), (is_image.into(), !is_image), "{part}");
    }
}
