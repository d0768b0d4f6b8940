//! The command line.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// Whether it succeeded, and everything that it printed.
fn run(arguments: &[&str]) -> (bool, String) {
    let output = command().args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn check(config: &str, more: &[&str]) -> (bool, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), config).unwrap();
    run(&[&["check", "--config", file.path().to_str().unwrap()], more].concat())
}

#[test]
fn the_first_start_prints_a_key_and_makes_a_private_admin_token() {
    let upstream = Upstream::start();
    let without_token =
        |command: &mut std::process::Command| _ = command.env_remove("TACHO_ADMIN_TOKEN");
    let mut first = Tacho::with_config_and(&config(&upstream.url(), "auto", ""), without_token);
    let pasted_body = first.banner.rsplit_once("-d '").unwrap().1.trim().trim_end_matches('\'');
    assert_eq!(first.chat(pasted_body).status, 200);

    let file = first.data_dir().join("admin-token");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let token = std::fs::read_to_string(file).unwrap();
    assert!(!first.banner.contains(token.trim()));
    first.terminate();

    let second = first.another();
    assert!(
        !second.banner.contains(&first.key) && second.banner.contains("To make a key"),
        "{}",
        second.banner
    );
    assert_eq!(second.admin.bearer(token.trim()).get("/metrics").status, 200);
    assert_eq!(second.chat(request(false)).status, 200);
}

#[test]
fn the_first_key_can_be_declined() {
    assert_eq!(Tacho::with_config("first_key = false").key, "");
}

#[test]
fn a_start_that_cannot_succeed_says_why() {
    let (_upstream, tacho) = rig("compatible", "");
    let folder = tempfile::tempdir().unwrap();
    let serve = |more: &[&str]| {
        let (succeeded, said) = run(&[
            &[
                "serve",
                "--admin-listen",
                "127.0.0.1:0",
                "--data-dir",
                folder.path().to_str().unwrap(),
            ],
            more,
        ]
        .concat());
        assert!(!succeeded && !said.contains("panicked") && !said.contains("marker"), "{said}");
        said
    };
    let taken = tacho.client.address.to_string();
    assert!(serve(&["--listen", &taken]).contains(&format!("cannot listen on {taken}")));
    assert!(serve(&["--config", "missing.toml"]).contains("cannot read missing.toml"));
    assert!(serve(&["--upstream", "localhost:8080?key=marker"]).contains("starts with http://"));
    assert!(
        serve(&["--upstream", "http://127.0.0.1:1", "--upstream-key-env", "UNSET_KEY"])
            .contains("UNSET_KEY is not set")
    );

    std::fs::write(folder.path().join("tacho.db"), "not a database, but someone's notes").unwrap();
    assert!(serve(&["--listen", "127.0.0.1:0"]).contains("cannot open the store"));
    assert_eq!(
        std::fs::read(folder.path().join("tacho.db")).unwrap(),
        b"not a database, but someone's notes"
    );
}

#[test]
fn check_gives_the_line_and_the_fix_and_calls_nobody() {
    let upstream = Upstream::start();
    let (succeeded, said) = check(&config(&upstream.url(), "vllm", ""), &[]);
    assert!(succeeded && said.contains("engine as smol: 0.10 in, 0.01 cached, 0.40 out"), "{said}");
    let (succeeded, said) = check(&config(&upstream.url(), "vllm", "stream_bloking = false"), &[]);
    assert!(
        !succeeded && said.contains("line 10") && said.contains("did you mean `stream_blocking`?"),
        "{said}"
    );
    assert!(upstream.posts().is_empty());
}

#[test]
fn a_probe_reports_the_dialect_the_context_and_the_counts() {
    let upstream = Upstream::start();
    upstream.answer_gets(|_, wire| {
        wire.json(200, json!({"data": [{"id": "smol", "owned_by": "vllm", "max_model_len": 4096}]}))
    });
    let counted =
        |chunk| with(chunk, json!({"usage": {"prompt_tokens": 5, "completion_tokens": 1}}));
    upstream.answer(move |wire| wire.events([counted(text("a")), counted(finish())]).done());
    let probe = || check(&config(&upstream.url(), "auto", ""), &["--probe"]);

    let (succeeded, said) = probe();
    let lines = [
        "vllm (detected)",
        "context: 4096 tokens",
        "usage: yes",
        "--enable-prompt-tokens-details",
        "timings: no",
        "running count: yes",
    ];
    assert!(succeeded && lines.iter().all(|line| said.contains(line)), "{said}");
    assert_has(&upstream.last_post().json(), json!({"model": "smol", "max_tokens": 1}));

    upstream.answer_each(move |received, wire| {
        let words = (received.json()["max_tokens"] != 1).then(|| counted(text("a")));
        wire.events(words.into_iter().chain([counted(finish())])).done()
    });
    assert!(probe().1.contains("running count: yes"), "a first token with no text hid it");

    upstream.answer(|wire| wire.events([text("a"), finish()]).done());
    let (succeeded, said) = probe();
    assert!(!succeeded && said.contains("would be rejected"), "{said}");

    upstream.answer_each(|received, wire| match received.target.as_str() {
        "/v1/embeddings" => wire.json(200, json!({"data": [{}], "usage": {"prompt_tokens": 1}})),
        _ => wire.whole(400, "", "this model only embeds"),
    });
    let (succeeded, said) = probe();
    assert!(succeeded && said.contains("route: /v1/embeddings"), "{said}");
}
