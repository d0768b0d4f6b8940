//! Models from a hub, which is scripted here so that it can fail.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::support::*;

const DEFAULT_MODEL: &str = "ibm-granite/granite-4.0-350m";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves a tiny checkpoint under any id, with its weights on another host as the real hub has them.
struct Hub {
    server: Upstream,
    _storage: Upstream,
    /// The storage stops at this byte.
    breaks_at: Arc<AtomicUsize>,
    /// The first byte of each request to the storage.
    starts: Arc<Mutex<Vec<usize>>>,
}

impl Hub {
    fn start(spoil: fn(&mut Vec<u8>)) -> Hub {
        Hub::with_storage(Upstream::start(), "http", spoil)
    }

    fn with_storage(storage: Upstream, scheme: &str, spoil: fn(&mut Vec<u8>)) -> Hub {
        Hub::serving(&repository("tests/checkpoints/qwen3"), storage, scheme, spoil)
    }

    fn serving(folder: &Path, storage: Upstream, scheme: &str, spoil: fn(&mut Vec<u8>)) -> Hub {
        let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        let names = names.map(|name| json!({"rfilename": name.to_str()})).collect::<Vec<_>>();
        let folder = folder.to_owned();
        let file =
            move |target: &str| std::fs::read(folder.join(target.rsplit('/').next().unwrap()));
        let stored = file.clone();
        let server = Upstream::start();
        let (breaks_at, starts) =
            (Arc::new(AtomicUsize::new(usize::MAX)), Arc::<Mutex<Vec<_>>>::default());
        let storage_url = format!("{scheme}://localhost:{}", storage.address.port());
        server.answer_gets(move |asked, wire| {
            if asked.target.starts_with("/api/models/") {
                return wire.whole(200, "", json!({"siblings": names}).to_string());
            }
            let Ok(bytes) = file(&asked.target) else { return wire.whole(404, "", "") };
            let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
            let digest =
                digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
            let (commit, size) = (format!("x-repo-commit: {COMMIT}\r\n"), bytes.len());
            if asked.header("authorization") != Some("Bearer hub-token") {
                wire.whole(401, "", "");
            } else if size > 100_000 {
                let linked = format!("x-linked-etag: \"{digest}\"\r\nx-linked-size: {size}\r\n");
                wire.whole(
                    302,
                    &format!("{commit}{linked}location: {storage_url}{}\r\n", asked.target),
                    "",
                );
            } else {
                wire.raw(format!(
                    "HTTP/1.1 200 OK\r\n{commit}etag: \"{}\"\r\ncontent-length: {size}\r\n\r\n",
                    &digest[..40]
                ));
                wire.raw(if asked.method == "HEAD" { &[][..] } else { &bytes }).cut();
            }
        });
        let (limit, seen) = (breaks_at.clone(), starts.clone());
        storage.answer_gets(move |asked, wire| {
            let mut bytes = stored(&asked.target).unwrap();
            spoil(&mut bytes);
            let start =
                asked.header("range").map_or(0, |range| range[6..range.len() - 1].parse().unwrap());
            seen.lock().push(start);
            let status = if asked.header("authorization").is_some() {
                400
            } else if start > 0 {
                206
            } else {
                200
            };
            wire.raw(format!(
                "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n",
                bytes.len() - start
            ));
            wire.raw(&bytes[start..bytes.len().min(limit.load(Ordering::SeqCst))]).cut();
        });
        Hub { server, _storage: storage, breaks_at, starts }
    }
}

fn environment(endpoint: &str, cache: &Path) -> [(&'static str, String); 4] {
    let cache = cache.to_str().unwrap();
    [
        ("HF_ENDPOINT", endpoint),
        ("HF_HUB_CACHE", cache),
        ("HF_TOKEN", "hub-token"),
        ("HF_HUB_OFFLINE", "0"),
    ]
    .map(|(name, value)| (name, value.into()))
}

/// What it says, if it fails.
fn load(model: &str, variables: &[(&str, String)]) -> Result<(), String> {
    let output = command()
        .args(["check", "--probe", "--model", model])
        .envs(variables.iter().cloned())
        .output()
        .unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
fn with_no_arguments_it_downloads_the_default_model_and_prints_a_request_that_works() {
    let (hub, cache) = (Hub::start(|_| {}), tempfile::tempdir().unwrap());
    let variables = environment(&hub.server.url(), cache.path());
    let tacho = Tacho::with_command(move |command| _ = command.envs(variables.clone()));
    let printed = tacho.banner.rsplit_once("-d '").unwrap().1.trim_end().trim_end_matches('\'');
    assert_has(
        &tacho.receipt(&tacho.chat(printed)),
        json!({"model": DEFAULT_MODEL, "outcome": "ok"}),
    );

    let folder = cache.path().join("models--ibm-granite--granite-4.0-350m");
    assert_eq!(std::fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
    assert!(
        std::fs::read_link(folder.join("snapshots").join(COMMIT).join("config.json"))
            .unwrap()
            .starts_with("../../blobs")
    );
}

#[test]
fn a_download_goes_on_where_it_broke_off_and_then_needs_no_network() {
    let (hub, cache, (_reserved, nobody)) =
        (Hub::start(|_| {}), tempfile::tempdir().unwrap(), reserved_port());
    let (online, offline) = (
        environment(&hub.server.url(), cache.path()),
        environment(&format!("http://{nobody}"), cache.path()),
    );
    assert!(
        load("a/b", &offline)
            .unwrap_err()
            .contains("a/b is not in the cache, and cannot be downloaded")
    );

    hub.breaks_at.store(50_000, Ordering::SeqCst);
    assert!(load("a/b", &online).unwrap_err().contains("the next try goes on from byte 50000"));
    assert!(load("a/b", &offline).unwrap_err().contains("cannot be reached"));
    hub.breaks_at.store(usize::MAX, Ordering::SeqCst);
    assert_eq!([load("a/b", &online), load("a/b", &offline)], [Ok(()), Ok(())]);
    assert!(
        matches!(&hub.starts.lock()[..], [0, later @ ..] if later.iter().all(|start| *start == 50_000))
    );
    assert_eq!(
        [load("a/b/model.gguf", &online), load("a/b/model.gguf", &offline)],
        [Ok(()), Ok(())]
    );
}

#[test]
fn a_plain_mirror_may_send_a_download_on_to_a_host_with_tls() {
    let (certified, roots) = crate::connections::certificate_for("localhost");
    let hub = Hub::with_storage(crate::connections::secure_upstream(&certified), "https", |_| {});
    let cache = tempfile::tempdir().unwrap();
    let mut variables = Vec::from(environment(&hub.server.url(), cache.path()));
    variables.push(("SSL_CERT_FILE", roots.path().to_str().unwrap().into()));
    assert_eq!(load("a/b", &variables), Ok(()));
    assert_eq!(hub.starts.lock()[..], [0]);
}

#[test]
fn a_wrong_token_or_checksum_is_told() {
    let (hub, cache) = (Hub::start(|bytes| bytes[90_000] ^= 1), tempfile::tempdir().unwrap());
    let mut variables = environment(&hub.server.url(), cache.path());
    assert!(
        load("a/b", &variables)
            .unwrap_err()
            .contains("model.safetensors came with the wrong checksum")
    );
    variables[2].1 = "wrong-marker".into();
    let told = load("c/d", &variables).unwrap_err();
    assert!(
        told.contains("401") && told.contains("HF_TOKEN") && !told.contains("marker"),
        "{told}"
    );
}

#[test]
fn a_tag_chooses_a_split_file_which_then_needs_no_network() {
    let [files, cache] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for part in 1..=3 {
        let from = repository(&format!(
            "tests/checkpoints/families/granite/model-0000{part}-of-00003.gguf"
        ));
        std::fs::copy(from, files.path().join(format!("m-Q4_K_M-0000{part}-of-00003.gguf")))
            .unwrap();
    }
    std::fs::write(files.path().join("m-Q8_0.gguf"), "not a model").unwrap();
    let hub = Hub::serving(files.path(), Upstream::start(), "http", |_| {});
    let online = environment(&hub.server.url(), cache.path());
    let told = load("a/b:Q5_K_M", &online).unwrap_err();
    assert!(told.contains("has no GGUF file in Q5_K_M") && told.contains("m-Q8_0.gguf"), "{told}");
    assert_eq!(load("a/b:q4_k_m", &online), Ok(()));

    let (_reserved, nobody) = reserved_port();
    let offline = environment(&format!("http://{nobody}"), cache.path());
    assert_eq!(load("hf.co/a/b:latest", &offline), Ok(()));
    assert!(load("a/b:Q8_0", &offline).unwrap_err().contains("is not in the cache"));
}

#[test]
fn a_large_file_is_downloaded_only_once_its_header_has_passed() {
    let [files, cache] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    // Zeros after the last tensor make a file large, and change nothing else.
    let add = |from: &str, name: &str| {
        let path = files.path().join(name);
        std::fs::copy(repository(&format!("tests/checkpoints/{from}")), &path).unwrap();
        if !name.ends_with(".json") {
            std::fs::File::options().write(true).open(path).unwrap().set_len(33 << 20).unwrap();
        }
    };
    add("families/bert-reranker/model.gguf", "refused.gguf");
    add("families/phi4/model.gguf", "sound.gguf");
    add("qwen3/config.json", "config.json");
    add("qwen3/tokenizer.json", "tokenizer.json");
    add("llama3/model.safetensors", "model.safetensors");
    let hub = Hub::serving(files.path(), Upstream::start(), "http", |_| {});
    let online = environment(&hub.server.url(), cache.path());
    let cached_bytes = || {
        let blobs = std::fs::read_dir(cache.path().join("models--a--b/blobs")).unwrap();
        blobs.map(|blob| blob.unwrap().metadata().unwrap().len()).sum::<u64>()
    };

    assert!(load("a/b/refused.gguf", &online).unwrap_err().contains("lacks its pooler"));
    assert!(load("a/b", &online).unwrap_err().contains("the model's settings make it"));
    assert!(cached_bytes() < 1 << 20);
    assert_eq!(load("a/b/sound.gguf", &online), Ok(()));
    assert!(cached_bytes() > 33 << 20);
}
