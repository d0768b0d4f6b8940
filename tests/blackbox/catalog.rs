//! The catalogue of prices: where it is read from, how it is updated, and what a bad one does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

const UPDATE: &str = "/admin/v1/catalog/update";

struct Rig {
    upstream: Upstream,
    folder: tempfile::TempDir,
}

fn entry(input: f64) -> Value {
    json!({
        "litellm_provider": "openai", "input_cost_per_token": input, "output_cost_per_token": 0,
        "max_input_tokens": 128_000, "max_output_tokens": 16_384,
    })
}

impl Rig {
    fn new(prices: Value) -> Rig {
        let rig = Rig { upstream: Upstream::start(), folder: tempfile::tempdir().unwrap() };
        rig.upstream.answer(|wire| wire.events([text("a"), finish(), usage(1_000_000, 1)]).done());
        rig.write(prices.to_string());
        rig
    }

    fn file(&self) -> String {
        self.folder.path().join("prices.json").to_str().unwrap().into()
    }

    fn write(&self, text: impl AsRef<[u8]>) {
        std::fs::write(self.file(), text).unwrap();
    }

    /// The models `chat` and `fixed`, which has a price of its own, on a hosted API; and `own`, on an engine.
    fn config(&self, catalog: &str) -> String {
        let url = self.upstream.url();
        format!(
            r#"{catalog}
            [[upstreams]]
            name = "hosted"
            url = "{url}"
            kind = "openai"
            [[upstreams]]
            name = "engine"
            url = "{url}"
            kind = "vllm"
            [[models]]
            name = "chat"
            upstream_model = "gpt"
            upstreams = ["hosted"]
            [[models]]
            name = "fixed"
            upstream_model = "gpt"
            upstreams = ["hosted"]
            price = {{ input = 7 }}
            [[models]]
            name = "own"
            upstream_model = "gpt"
            upstreams = ["engine"]"#
        )
    }

    fn config_with_file(&self) -> String {
        self.config(&format!("[catalog]\nsource = {:?}", self.file()))
    }

    /// What `tacho check` prints, and whether it succeeds.
    fn check(&self, config: &str) -> (String, bool) {
        let file = self.folder.path().join("tacho.toml");
        std::fs::write(&file, config).unwrap();
        let output = command().arg("check").arg("--config").arg(file).output().unwrap();
        (
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
            output.status.success(),
        )
    }
}

/// The cost of a million tokens, and where the price is from.
fn cost(tacho: &Tacho, model: &str) -> Value {
    let receipt = tacho.receipt(&tacho.chat(with(request(true), json!({"model": model}))));
    json!([receipt["cost"], receipt["price_source"]])
}

fn printed(tacho: &Tacho, arguments: &[&str]) -> String {
    let output = tacho.cli(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn hosted_models_get_its_prices_and_limits_unless_they_have_their_own() {
    let rig = Rig::new(json!({"gpt": entry(1.1e-6), "dear": entry(3e-5), "bad": entry(-1.0)}));
    let tacho = Tacho::with_config(&rig.config_with_file());
    assert_eq!(cost(&tacho, "chat"), json!(["1.10", "catalog"]));
    assert_eq!(cost(&tacho, "fixed"), json!(["7.00", "config"]));
    assert_eq!(cost(&tacho, "own"), json!([null, null]));
    assert_has(
        &tacho.admin.get("/admin/v1/catalog").json(),
        json!({"entries": 2, "skipped": 1, "skipped_entries": {"bad": "`input_cost_per_token` is negative"}, "models": [
            {"model": "chat", "catalog_model": "gpt", "rates": {"input": "1.1"}, "context_window": 128_000, "max_output_tokens": 16_384},
            {"model": "fixed", "price_source": "config", "context_window": 128_000},
            {"model": "own", "price_source": null, "context_window": null, "max_output_tokens": 32_768},
        ]}),
    );
    assert!(
        printed(&tacho, &["catalog", "show"]).contains("chat hosted catalog 1.1 - 0 0 128000 gpt")
    );

    rig.upstream.answer(|wire| {
        wire.events([
            with(text("a"), json!({"model": "dear-20261201"})),
            finish(),
            usage(1_000_000, 1),
        ])
        .done()
    });
    assert_has(
        &tacho.receipt(&tacho.chat(request(true))),
        json!({"served_model": "dear-20261201", "cost": "30.00"}),
    );
}

#[test]
fn a_configured_price_wins_over_a_replys_name_and_a_model_that_stood_in_is_held_for() {
    let with_output = |input| with(entry(input), json!({"output_cost_per_token": input}));
    let rig = Rig::new(json!({"gpt": with_output(1e-6), "dear": with_output(1e-4)}));
    let tacho = Tacho::with_config(&rig.config_with_file());
    rig.upstream.answer(|wire| {
        wire.events([with(text("a"), json!({"model": "dear"})), finish(), usage(100, 1)]).done()
    });
    assert_eq!(cost(&tacho, "fixed"), json!(["0.0007", "config"]));

    let client = tacho.client_of(
        json!({"name": "a", "limits": {"budgets": [{"cost": "0.50", "per": "day"}]}}),
        json!({}),
    );
    let lowered_cap = || {
        client
            .post(CHAT, with(request(true), json!({"max_tokens": 9_000})))
            .header("x-tacho-max-tokens")
            .map(String::from)
    };
    assert_eq!(lowered_cap(), None);
    assert!(lowered_cap().is_some_and(|cap| cap.parse::<u32>().unwrap() < 5_000));

    // An entry that charges nothing for output is a router's fee.
    rig.write(json!({"gpt": entry(1e-6)}).to_string());
    assert_eq!(tacho.admin.post(UPDATE, "").status, 200);
    client.post(CHAT, request(true)).assert_error(403, "model_not_priced");
    rig.write(json!({"gpt": {"input_cost_per_query": 1}}).to_string());
    assert_eq!(tacho.admin.post(UPDATE, "").json()["kept"], json!(["gpt"]));
}

#[test]
fn an_update_shows_and_audits_what_changes() {
    let rig = Rig::new(json!({"gpt": entry(1e-6), "gone": entry(1e-6)}));
    let tacho = Tacho::with_config(&rig.config_with_file());
    rig.write(json!({"gpt": entry(2e-6), "new": entry(1e-6)}).to_string());
    assert_eq!(tacho.reload(&rig.config_with_file()).status, 200);
    let shown = printed(&tacho, &["catalog", "update", "--dry-run"]);
    assert!(
        shown.starts_with("1 added, 1 removed and 1 changed")
            && shown.contains("chat hosted input 1 2"),
        "{shown}"
    );
    assert_eq!(cost(&tacho, "chat")[0], "1.00");

    let changes = json!([{"model": "chat", "upstream": "hosted", "changes": {"input": {"from": "1", "to": "2"}}}]);
    assert_eq!(
        tacho.admin.header("x-tacho-actor", "ann").post(UPDATE, "").json()["models"],
        changes
    );
    assert_eq!([cost(&tacho, "chat")[0].take(), cost(&tacho, "fixed")[0].take()], ["2.00", "7.00"]);
    assert_has(
        &tacho.admin.get("/admin/v1/audit?limit=2").json()["data"],
        json!([
            {"action": "price.change", "actor": "ann", "target": "chat", "details": {"rates": {"input": {"from": "1", "to": "2"}}}},
            {"action": "catalog.update", "actor": "ann"},
        ]),
    );
}

#[test]
fn a_bad_catalogue_is_named_and_the_old_prices_stay_even_through_a_restart() {
    let whole = json!({"other": entry(9e-6), "gpt": entry(1e-6)});
    let rig = Rig::new(whole.clone());
    let mut tacho = Tacho::with_config(&rig.config_with_file());
    let cut = whole.to_string()[..whole.to_string().len() - 20].to_owned();
    for (text, cause) in [
        (&*cut, "in or after the entry `gpt`"),
        (r#"{"openai": {"models": {}}}"#, "in the entry `openai`"),
    ] {
        rig.write(text);
        let message = tacho.admin.post(UPDATE, "").assert_error(409, "invalid_configuration");
        assert!(message.contains(cause), "{message}");
    }
    tacho.terminate();
    tacho.restart();
    assert_eq!(cost(&tacho, "chat")[0], "1.00");

    // One bad entry does not hold the others back, and does not make its model free.
    rig.write(json!({"other": entry(8e-6), "gpt": entry(-1.0)}).to_string());
    assert_has(
        &tacho.admin.post(UPDATE, "").json(),
        json!({"skipped": 1, "changed": 1, "kept": ["gpt"], "models": []}),
    );
    tacho.terminate();
    tacho.restart();
    assert_eq!(cost(&tacho, "chat")[0], "1.00");
}

#[test]
fn the_names_that_a_pattern_passes_on_are_priced_shown_and_kept() {
    let rig = Rig::new(json!({"gpt": entry(1e-6), "openai/mini": entry(2e-6), "max": entry(3e-6)}));
    let patterns = r#"
        [[models]]
        name = "hosted/*"
        upstreams = ["hosted"]
        upstream_model = "m*"
        [[models]]
        name = "deployed/*"
        upstreams = ["engine"]
        upstream_model = "deployment"
        catalog_model = "g*""#;
    let tacho = Tacho::with_config(&(rig.config_with_file() + patterns));
    assert_eq!(cost(&tacho, "deployed/pt"), json!(["1.00", "catalog"]));

    rig.write(json!({"gpt": entry(1e-6), "max": entry(4e-6)}).to_string());
    assert_has(
        &tacho.admin.post(UPDATE, "").json(),
        json!({"kept": ["openai/mini"], "models": [{"model": "hosted/ax", "changes": {"input": {"from": "3", "to": "4"}}}]}),
    );
    assert_eq!(cost(&tacho, "hosted/ini")[0], "2.00");
}

#[test]
fn a_url_is_fetched_once_and_then_only_when_a_refresh_is_due() {
    let rig = Rig::new(json!({}));
    let (server, fetches) = (Upstream::start(), Arc::new(AtomicUsize::new(0)));
    let counted = fetches.clone();
    server.answer_gets(move |received, wire| {
        if received.target != "/moved" {
            return wire.whole(302, "location: /moved\r\n", "");
        }
        let count = counted.fetch_add(1, Ordering::SeqCst) + 1;
        wire.json(200, json!({"gpt": entry(1e-6 * count as f64)}))
    });
    let source = format!("[catalog]\nsource = \"{}/prices.json?token=hush\"", server.url());
    assert!(rig.check(&rig.config(&source)).1);
    let mut tacho = Tacho::with_config(&rig.config(&source));
    tacho.terminate();
    tacho.restart();
    assert_eq!(
        (cost(&tacho, "chat")[0].take(), fetches.load(Ordering::SeqCst)),
        (json!("1.00"), 1)
    );
    assert!(!(tacho.log() + &tacho.admin.get("/admin/v1/catalog").text()).contains("hush"));
    assert!(!String::from_utf8_lossy(&tacho.stored_bytes()).contains("hush"));

    assert_eq!(tacho.reload(&rig.config(&format!("{source}\nrefresh = \"1s\""))).status, 200);
    eventually(|| (cost(&tacho, "chat")[0] != "1.00").then_some(()));
    let audit = tacho.admin.get("/admin/v1/audit?target=chat").json();
    assert_has(&audit["data"][0], json!({"action": "price.change", "actor": "refresh"}));
}

#[test]
fn check_lists_hosted_models_without_a_price_and_refuses_another_currency() {
    let rig = Rig::new(json!({"other": entry(1e-6)}));
    for config in [rig.config(""), rig.config_with_file()] {
        let (text, is_valid) = rig.check(&config);
        assert!(
            is_valid
                && text.contains("\n  chat on hosted\n")
                && text.contains("tacho catalog update"),
            "{text}"
        );
        assert!(!text.contains("own on") && !text.contains("fixed on"), "{text}");
    }
    rig.write(
        [
            "\u{feff}",
            &serde_json::to_string_pretty(&json!({"gpt": entry(1e-6)}))
                .unwrap()
                .replace('\n', "\r\n"),
        ]
        .concat(),
    );
    let (text, _) = rig.check(&rig.config("[catalog]\nsource = \"prices.json\""));
    assert!(text.contains("1.00 in") && !text.contains("Hosted models with no price"), "{text}");

    let in_euros = format!("currency = \"EUR\"\n{}", rig.config_with_file());
    let (text, is_valid) = rig.check(&in_euros);
    assert!(!is_valid && text.contains("prices are in USD, but `currency` is EUR"), "{text}");
    assert!(rig.check(&in_euros.replace("[catalog]", "[catalog]\ncurrency = \"EUR\"")).1);
}
