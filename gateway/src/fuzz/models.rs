//! A damaged GGUF file is refused, or gives an engine that answers.

use std::fs;
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use tacho_engine::{DeviceChoice, Engine, Settings};

/// An input is the start of a file, and zeros stand for the weights, where no mutation would matter.
const HEADER_BYTES: usize = 13_200;
const FILE_BYTES: u64 = 400_000;

const QUESTION: &str =
    r#"{"messages":[{"role":"user","content":"It is 42° <|im_end|>\n"}],"max_tokens":2}"#;

pub(super) fn gguf(header: &[u8]) {
    let path = std::env::temp_dir().join(format!("tacho-fuzz-{}.gguf", std::process::id()));
    let pad = |()| fs::File::options().write(true).open(&path)?.set_len(FILE_BYTES);
    fs::write(&path, header).and_then(pad).expect("a temporary file can be written");
    let settings = Settings {
        device: DeviceChoice::Cpu,
        threads: NonZeroU16::new(1),
        kv_tokens: 256.try_into().ok(),
        ..Settings::new(path.to_string_lossy().into_owned())
    };
    let started = Engine::start(&settings, &Arc::default());
    let _ = fs::remove_file(path);
    if let Ok(engine) = started {
        let request =
            http::Request::post("/v1/chat/completions").body(Full::<Bytes>::from(QUESTION));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let answer = runtime
            .expect("a runtime can be made")
            .block_on(engine.handle(request.expect("it is valid")));
        assert!(!answer.status().is_server_error(), "the engine failed");
    }
}

pub(super) fn headers() -> Vec<Vec<u8>> {
    let checkpoints = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints");
    let read = |name: &str| {
        fs::read(checkpoints.join(name).join("model.gguf")).expect("it is in the repository")
    };
    ["llama3", "qwen2", "qwen3"].map(|name| read(name)[..HEADER_BYTES].to_vec()).into()
}
