//! Other products' requests and replies, and multipart forms, are refused or converted to valid JSON.

use bytes::Bytes;
use tacho_core::api::adapt::{self, ReplyAdapter};
use tacho_core::api::dialect;
use tacho_core::api::endpoint::Route;
use tacho_core::api::error::Code;
use tacho_core::api::form;
use tacho_core::api::native::{self, NativeRoute, NativeTarget, Transcoder};
use tacho_core::meter::time::Timestamp;

use super::requests::{check_plan, is_json};
use super::{Choices, assert_json, with_settings};

const DEPTH: u32 = 32;

const ROUTES: [Route; 7] = [
    Route::OllamaChat,
    Route::OllamaGenerate,
    Route::OllamaEmbed,
    Route::OllamaEmbeddings,
    Route::Infill,
    Route::Fim,
    Route::RerankV2,
];

const FORM: &str = "multipart/form-data; boundary=B";

pub(super) fn requests() -> Vec<Vec<u8>> {
    let chat = r#"{"model":"m","think":"low","format":{"type":"object"},"options":{"top_k":1,"num_predict":9},"messages":[
        {"role":"user","content":"a\n","images":["iVBOR"]},{"role":"tool","tool_name":"f","content":"1"},
        {"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":{"x":"\u00e9"}}}]}]}"#;
    let others = r#"{"model":"m","prompt":"a","input_prefix":"b","input_suffix":"c","n_predict":-1,"top_k":2,
        "response_fields":["content"],"input":["a"],"query":"q","documents":["d"],"top_n":1}"#;
    with_settings(
        [chat, others, r#"{"model":"m","prompt":"a","suffix":"b","random_seed":1}"#].map(Vec::from),
    )
}

pub(super) fn uploads() -> Vec<Vec<u8>> {
    let part = |name: &str| format!("--B\r\nContent-Disposition: form-data; name={name}\r\n\r\n");
    let wav = b"RIFF\x2c\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x80\x3e\0\0\x02\0\x10\0data\x08\0\0\0abcdefgh";
    let fields =
        [part("model"), "m\r\n".into(), part("prompt"), "a\r\n".into(), part("n"), "2\r\n".into()]
            .concat();
    let with_file =
        |name| [fields.as_bytes(), part(name).as_bytes(), wav, b"\r\n--B--\r\n"].concat();
    with_settings(["\"file\"; filename=\"a.wav\"", "image"].map(with_file))
}

pub(super) fn other_apis(input: &[u8]) {
    let (mut choices, body) = Choices::take(input);
    let request =
        match adapt::request(choices.one_of(&ROUTES), &Bytes::copy_from_slice(body), DEPTH) {
            Ok(request) => request,
            Err(error) => {
                let is_object = body.trim_ascii_start().starts_with(b"{");
                return assert!(
                    error.code != Code::InvalidJson || !is_object || !is_json(body),
                    "{}",
                    error.message
                );
            }
        };
    let dialect = choices.one_of(&dialect::ALL);
    match native::request(
        &request,
        NativeTarget {
            dialect,
            model: "qwen-coder",
            fim_template: None,
            presets: &Default::default(),
        },
    ) {
        Ok(native) => {
            check_plan(&native.request, false, dialect, choices);
            if let Some(route) = native.native_route.filter(|route| route.is_ollama()) {
                assert_json(
                    &native::to_ollama(
                        &native.request.body,
                        route,
                        request.origin().think.as_ref(),
                    )
                    .expect("it is JSON"),
                );
            }
        }
        Err(error) => assert_ne!(error.code, Code::InvalidJson, "{}", error.message),
    }
}

pub(super) fn replies(input: &[u8]) {
    let (mut choices, reply) = Choices::take(input);
    let body = br#"{"model":"m","messages":[],"prompt":"a","input":"a","input_prefix":"","input_suffix":"","query":"","documents":[]}"#;
    let request = adapt::request(choices.one_of(&ROUTES), &Bytes::from_static(body), DEPTH)
        .expect("it suits every route");
    let mut transcoder = Transcoder::new(
        choices.one_of(&[NativeRoute::Infill, NativeRoute::Mistral, NativeRoute::OllamaChat]),
        true,
        "id",
        "m",
        0,
        1 << 20,
    );
    let pieces = reply.chunks(97).map(|piece| Some(piece.to_vec())).chain([None]);
    let Ok(events) = pieces.map(|piece| transcoder.push(piece)).collect::<Result<Vec<_>, _>>()
    else {
        return;
    };

    let mut adapter =
        ReplyAdapter::of(&request, "id", Timestamp::default()).expect("the route is adapted");
    for source in [events.concat(), reply.to_vec()] {
        let converted = adapter.events(source, Timestamp::default());
        for line in converted.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            assert_json(line.strip_prefix(b"data: ").unwrap_or(line));
        }
    }
    adapter.read_whole(reply);
}

pub(super) fn forms(input: &[u8]) {
    let (mut choices, body) = Choices::take(input);
    let route = choices.one_of(&[Route::Transcriptions, Route::ImageEdits]);
    let Ok(request) = form::read(route, FORM, &Bytes::copy_from_slice(body), DEPTH) else { return };
    let (content_type, pieces) =
        form::write(&request.body, &request.origin().files, "unique").expect("it is JSON");
    let sent = form::read(route, &content_type, &pieces.concat().into(), DEPTH)
        .expect("what is sent would be taken");
    assert_eq!(
        (&sent.model, sent.stream, sent.measured()),
        (&request.model, request.stream, request.measured())
    );
}
