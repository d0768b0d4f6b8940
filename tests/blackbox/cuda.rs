//! The built-in engine on an emulated GPU: the real binary, with stand-ins for NVIDIA's libraries.

use std::path::Path;
use std::process::Command;

use tacho_emulator::LIBRARIES;
use tempfile::NamedTempFile;

use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";

/// The most that a log-probability may differ from the CPU's, as `docs/cuda.md` states. Tensor cores take
/// activations in the weights' own type, and BF16 has three bits fewer than F16.
const BF16_TOLERANCE: f64 = 0.1;
const F16_TOLERANCE: f64 = 0.02;

fn emulate(command: &mut Command, libraries: &[&str], settings: &str) {
    for toolkit in ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"] {
        command.env_remove(toolkit);
    }
    command
        .env("LD_LIBRARY_PATH", tacho_emulator::search_path(libraries))
        .env("XDG_CACHE_HOME", tacho_emulator::cache())
        .env("TACHO_EMULATOR", settings);
}

fn emulated(libraries: &[&str], settings: &str) -> Command {
    let mut command = command();
    emulate(&mut command, libraries, settings);
    command
}

fn on_gpu(model: &str, settings: &str, flags: &[&str]) -> EngineAlone {
    let usual = ["--model", model, "--device", "cuda", "--kv-tokens=2048", "--step-tokens=160"];
    EngineAlone::start_as(emulated(&LIBRARIES, settings), &[&usual, flags].concat())
}

fn run(command: &mut Command, arguments: &[&str]) -> (bool, String) {
    let output = command.args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// What the binary says when it is made to use a GPU and cannot.
#[track_caller]
fn refusal(mut command: Command, model: &str) -> String {
    let (has_served, told) =
        run(&mut command, &["check", "--probe", "--device", "cuda", "-m", model]);
    assert!(!has_served && told.lines().count() == 1, "{told}");
    told
}

/// Whether this machine has a library of NVIDIA's own, which a test cannot then be without.
fn is_installed(library: &str) -> bool {
    let known = Command::new("/sbin/ldconfig").arg("-p").output().map(|output| output.stdout);
    Path::new("/usr/local/cuda").exists()
        || String::from_utf8_lossy(&known.unwrap_or_default()).contains(library)
}

fn cases(model: &str) -> Vec<Value> {
    let expected = std::fs::read(Path::new(&tiny(model)).join("expected.json")).unwrap();
    serde_json::from_slice::<Value>(&expected).unwrap()["cases"].as_array().unwrap().clone()
}

/// All at once, so that they share steps.
fn ask_together(engine: &EngineAlone, cases: &[Value]) -> Vec<Value> {
    let asked = json!({"temperature": 0, "max_tokens": 12, "logprobs": true, "top_logprobs": 10});
    let send = |case: &Value| {
        engine.client.send("POST", CHAT, with(case["request"].clone(), asked.clone()))
    };
    cases
        .iter()
        .map(send)
        .collect::<Vec<_>>()
        .into_iter()
        .map(|call| call.finish().json())
        .collect()
}

fn tokens(reply: &Value) -> &[Value] {
    reply["choices"][0]["logprobs"]["content"].as_array().unwrap_or_else(|| panic!("{reply}"))
}

/// The same tokens, and at each of them nearly the same five likeliest.
#[track_caller]
fn assert_agree(found: &Value, expected: &Value, tolerance: f64) {
    let ids = |reply| tokens(reply).iter().map(|token| token["id"].clone()).collect::<Vec<_>>();
    assert_eq!(ids(found), ids(expected));
    for (found, expected) in tokens(found).iter().zip(tokens(expected)) {
        for likely in &expected["top_logprobs"].as_array().unwrap()[..5] {
            let mut listed = found["top_logprobs"].as_array().unwrap().iter();
            let logprob = likely["logprob"].as_f64().unwrap();
            assert_between(
                &listed.find(|other| other["id"] == likely["id"]).unwrap()["logprob"],
                logprob - tolerance,
                logprob + tolerance,
            );
        }
    }
}

#[test]
fn each_architecture_agrees_with_the_cpu_alone_batched_and_cached() {
    let gpus = [
        ("llama3", "order=forward", BF16_TOLERANCE),
        ("qwen2", "order=reversed", F16_TOLERANCE),
        ("qwen3", "order=shuffled", F16_TOLERANCE),
    ];
    for (model, settings, tolerance) in gpus {
        let (cases, path) = (cases(model), tiny(model));
        let cpu = EngineAlone::start(&["--model", &path, "--quant", "none"]);
        let expected = ask_together(&cpu, &cases);
        let gpu = on_gpu(&path, settings, &["--quant", "none"]);

        assert_agree(&ask_together(&gpu, &cases[..1])[0], &expected[0], tolerance);
        let [cold, cached] = [(); 2].map(|()| ask_together(&gpu, &cases));
        for (number, case) in cases.iter().enumerate() {
            assert_agree(&cold[number], &expected[number], tolerance);
            assert_agree(&cached[number], &expected[number], tolerance);
            let ids =
                tokens(&cold[number]).iter().map(|token| token["id"].clone()).collect::<Value>();
            assert_eq!(ids, case["greedy_ids"], "{model} is not as in Transformers");
            let whole_pages = (case["prompt_ids"].as_array().unwrap().len() - 1) / 16 * 16;
            assert_eq!(cached[number]["timings"]["cache_n"], whole_pages);
        }
    }
}

#[test]
fn a_decoded_token_is_one_replay_and_only_its_id_comes_back() {
    let trace = NamedTempFile::new().unwrap();
    let gpu = on_gpu(
        &tiny("llama3"),
        &format!("trace={}", trace.path().display()),
        &["--draft-tokens", "0"],
    );
    let asked = json!({"prompt": [7], "max_tokens": 8, "temperature": 0});
    assert_eq!(gpu.client.post(COMPLETIONS, &asked).json()["usage"]["completion_tokens"], 8);
    let before = std::fs::read_to_string(&trace).unwrap().len();
    gpu.client.post(COMPLETIONS, &asked);

    let events = std::fs::read_to_string(&trace).unwrap().split_off(before);
    let figures = |event| {
        events
            .lines()
            .filter_map(|line| line.strip_prefix(event)?.parse::<usize>().ok())
            .collect::<Vec<_>>()
    };
    let layers = 2;
    assert_eq!(figures("replay "), [7 * layers + 3; 8], "{events}");
    assert_eq!(figures("download "), [4; 8], "{events}");
    assert!(!events.contains("capture"), "{events}");
}

#[test]
fn the_gpu_draws_the_tokens_that_the_cpu_would_with_guesses_or_without() {
    let path = tiny("qwen3");
    let cpu = EngineAlone::start(&["--model", &path, "--quant", "none", "--draft-tokens", "0"]);
    let gpu = on_gpu(&path, "", &["--quant", "none"]);
    let fields = [
        json!({"temperature": 0, "logit_bias": {"5": 100}}),
        json!({"temperature": 0}),
        json!({"temperature": 0.8, "n": 3}),
        json!({"temperature": 1.5, "top_k": 4, "top_p": 0.9, "min_p": 0.05}),
        json!({"temperature": 0.7, "frequency_penalty": 1}),
    ];
    let mut accepted = 0;
    for fields in fields {
        let asked = json!({"prompt": [5, 5, 5, 5, 5, 5, 5], "max_tokens": 10, "seed": 1});
        let [expected, found] = [&cpu, &gpu].map(|tacho| {
            tacho.client.post(COMPLETIONS, with(asked.clone(), fields.clone())).json()
        });
        assert!(
            found["choices"].is_array() && found["choices"] == expected["choices"],
            "{fields}\n{found}\n{expected}"
        );
        accepted += found["timings"]["draft_n_accepted"].as_u64().unwrap_or(0);
    }
    assert!(accepted > 0);
}

#[test]
fn a_gpu_that_cannot_be_used_says_why_and_what_to_do() {
    let settings = [
        ("devices=0", "finds no GPU; check `nvidia-smi`"),
        ("driver=12020", "is for CUDA 12.2, and 12.4 is needed; upgrade it"),
        ("driver=12080", "too old for NVRTC 13.99; upgrade the driver, or install NVRTC 12"),
        ("capability=75", "compute capability 7.5, and 8.0 is needed; use an Ampere"),
        ("mebibytes=0", "no memory free; stop what holds it"),
        (
            "mebibytes=100",
            "is free; choose a smaller model, quant, context or kv_tokens, or the device cpu",
        ),
        ("mebibytes=30,reported_mebibytes=4096", "; choose a smaller model"),
        ("wrong_mma=1", "does not agree with the reference"),
    ];
    for (settings, cause) in settings {
        let told = refusal(emulated(&LIBRARIES, settings), &tiny("qwen3"));
        assert!(told.contains(cause), "{settings}: {told}");
    }
    let missing = [
        (&[][..], "libcuda.so", "no NVIDIA driver was found (libcuda.so); install one"),
        (&["cuda"], "libnvrtc.so", "was not found; install the CUDA toolkit, or run `pip install"),
    ];
    for (libraries, _, cause) in
        missing.into_iter().filter(|&(_, library, _)| !is_installed(library))
    {
        let told = refusal(emulated(libraries, ""), &tiny("qwen3"));
        assert!(told.contains(cause), "{told}");
    }
}

#[test]
fn a_model_that_a_gpu_lacks_kernels_for_is_refused_or_goes_to_the_cpu() {
    for (family, lack) in
        [("qwen3moe", "experts"), ("gemma4", "sliding windows"), ("bert", "embedding")]
    {
        let told = refusal(emulated(&LIBRARIES, ""), &tiny(&format!("families/{family}")));
        assert!(told.contains(&format!("needs kernels for {lack}")), "{told}");
    }
    let tacho = Tacho::with_command(|command| {
        emulate(command, &LIBRARIES, "");
        command.args(["--model", &tiny("families/qwen35")]);
    });
    assert!(
        tacho.banner.contains("on CPU") && tacho.log().contains("recurrent layers"),
        "{}",
        tacho.log()
    );
}

#[test]
fn auto_takes_a_sound_gpu_and_says_why_it_leaves_any_other() {
    let serve = |libraries: &'static [&str], settings: &'static str| {
        let tacho = Tacho::with_command(move |command| {
            emulate(command, libraries, settings);
            command.args(["--model", &tiny("qwen2"), "--kv-tokens=1024", "--step-tokens=160"]);
        });
        let prompt = (0..150).collect::<Vec<_>>();
        let asked =
            json!({"model": "qwen2", "prompt": prompt, "max_tokens": 3, "ignore_eos": true});
        let receipt = tacho.receipt(&tacho.client.post(COMPLETIONS, asked));
        assert_has(&receipt, json!({"outcome": "ok", "tokens": {"input": 150, "output": 3}}));
        (tacho.banner.clone(), tacho.log())
    };
    let (banner, log) = serve(&LIBRARIES, "");
    assert!(banner.contains("on Emulated GPU (sm_90)") && !log.contains("cuBLAS"), "{banner}{log}");

    let (banner, log) = serve(&LIBRARIES, "wrong_mma=1");
    assert!(
        banner.contains("on CPU") && log.contains("does not agree with the reference"),
        "{log}"
    );

    let (banner, log) = serve(&LIBRARIES, "devices=0");
    assert!(banner.contains("on CPU") && !log.contains("GPU"), "{log}");

    if !is_installed("libcublas.so") {
        let (banner, log) = serve(&["cuda", "nvrtc"], "");
        assert!(banner.contains("no cuBLAS") && log.contains("pip install nvidia-cublas"), "{log}");
    }
}

#[test]
fn a_device_error_fails_running_and_waiting_requests_and_readiness() {
    let folder = tempfile::tempdir().unwrap();
    let switch = folder.path().join("fail");
    let settings = format!("fail_if={}", switch.display());
    let alone = on_gpu(&tiny("qwen2"), &settings, &[]);
    // With no limit in the gateway, the second request waits in the engine.
    let config = format!(
        "routing.retries = 0\n[[upstreams]]\nname = 'e'\nkind = 'builtin'\nmodel = '{}'\nconcurrency = 0\n\
         engine = {{ max_sequences = 1, step_tokens = 64 }}",
        tiny("qwen2")
    );
    let tacho =
        Tacho::with_config_and(&config, move |command| emulate(command, &LIBRARIES, &settings));
    let endless = json!({"model": "qwen2", "prompt": "a", "max_tokens": 1_000, "logit_bias": {"70": 100}, "stream": true});
    let mut running = tacho.client.send("POST", COMPLETIONS, &endless);
    running.read_until("text");
    let waiting = tacho.client.send("POST", COMPLETIONS, &endless);
    eventually(|| (tacho.metric("vllm:num_requests_waiting", &[]) == 1.0).then_some(()));
    assert_eq!(tacho.client.get("/readyz").status, 200);

    std::fs::write(&switch, "").unwrap();
    let (running, waiting) = (running.finish(), waiting.finish());
    let cause = "the GPU failed while";
    assert!(running.assert_error_event()["message"].as_str().unwrap().contains(cause));
    assert!(waiting.assert_error(502, "upstream_error").contains(cause));
    assert!(tacho.receipts().iter().all(|receipt| receipt["outcome"] == "failed"));
    assert!(tacho.admin.get("/readyz").assert_error(503, "device_failed").contains("restart"));
    assert_eq!(tacho.client.get("/healthz").status, 200);

    assert_eq!(alone.client.post(COMPLETIONS, json!({"prompt": "a"})).status, 500);
    alone.client.get("/health").assert_error(503, "device_failed");
    alone.client.post(COMPLETIONS, json!({"prompt": "a"})).assert_error(503, "device_failed");
}

#[test]
fn check_and_bench_run_on_it() {
    let (has_passed, told) = run(&mut emulated(&LIBRARIES, ""), &["engine", "check"]);
    assert!(has_passed && told.contains("checks passed on Emulated GPU"), "{told}");
    let (has_passed, told) = run(&mut emulated(&LIBRARIES, "wrong_mma=1"), &["engine", "check"]);
    assert!(!has_passed && told.contains("TOO FAR OFF"), "{told}");

    let bench = ["engine", "bench", "--rounds", "1"];
    let (has_run, told) = run(&mut emulated(&LIBRARIES, "mebibytes=64"), &bench);
    assert!(!has_run && told.matches("left out").count() == 6, "{told}");
}
