use serde_json::json;

use super::*;
use crate::pricing::{Charge, PaidOptions, Quantities, Quantity, Terms, Unit};

fn catalog(entry: &str) -> Catalog {
    Catalog::parse(&format!(
        r#"{{"sample_spec": 1, "good": {{"input_cost_per_token": 1e-6}}, "m": {entry}}}"#
    ))
    .unwrap()
}

fn rates(entry: &str) -> Vec<String> {
    let listing = catalog(entry).get("m").unwrap().card.as_ref().unwrap().listing();
    listing.into_iter().map(|(label, rate)| format!("{label}: {rate}")).collect()
}

fn input_rate(catalog: &Catalog, tokens: u32, at: &str) -> String {
    let mut usage = Quantities::default();
    usage[Unit::Input] = Quantity::whole(tokens);
    let terms = Terms { at: at.parse().unwrap(), ..Terms::default() };
    Charge::new(catalog.get("m").unwrap().card.as_ref().unwrap(), &usage, &terms)
        .price
        .input
        .to_string()
}

#[test]
fn a_zero_does_not_hide_a_price_by_the_second() {
    for entry in [
        r#"{"input_cost_per_second": 0, "output_cost_per_second": 0.5}"#,
        r#"{"output_cost_per_second": 0.5, "input_cost_per_second": 0}"#,
        r#"{"output_cost_per_second": 0.7, "input_cost_per_second": 0.5}"#,
    ] {
        assert_eq!(rates(entry), ["second: 0.5"], "{entry}");
    }
}

#[test]
fn rates_are_read_from_their_digits() {
    let entry = r#"{"input_cost_per_token": 1.1e-06, "output_cost_per_token": 0.0000044, "cache_read_input_token_cost": 2.7500000000000004e-07,
                    "input_cost_per_second": 1.3888888888888889E-5, "input_cost_per_character": "1.5e-5", "output_cost_per_image": 0}"#;
    assert_eq!(
        rates(entry),
        [
            "input: 1.1",
            "cached_input: 0.275",
            "output: 4.4",
            "second: 0.0000138888888888889",
            "image: 0",
            "character: 15"
        ]
    );
}

#[test]
fn a_provider_and_its_limits_may_be_typed_loosely() {
    let catalog = catalog(
        r#"{"litellm_provider": " OpenAI", "max_input_tokens": "128000", "max_output_tokens": 4096.0}"#,
    );
    let entry = catalog.find(Some(&Provider::new("openai", "")), "m").unwrap();
    assert_eq!([entry.max_input_tokens, entry.max_output_tokens], [Some(128_000), Some(4_096)]);
}

#[test]
fn suffixes_combine_and_keys_of_other_units_are_passed_over() {
    let entry = json!({
        "input_cost_per_token_above_272k_tokens_flex": 5e-6,
        "input_cost_per_token": 5e-6,
        "input_cost_per_token_flex": 2.5e-6,
        "input_cost_per_token_batches": 1e-6,
        "input_cost_per_token_above_272k_tokens": 1e-5,
        "cache_creation_input_token_cost_above_1hr_above_272k_tokens": 2e-5,
        "output_cost_per_token": 3e-5,
        "output_cost_per_reasoning_token": 3e-5,
        "output_cost_per_image_1024": 1,
        "input_cost_per_pixel": -1,
        "search_context_cost_per_query": {"search_context_size_low": 0.01, "search_context_size_medium": 0.01, "search_context_size_high": 0.05},
        "provider_specific_entry": {"fast": 6, "other": "text"},
    });
    assert_eq!(
        rates(&entry.to_string()),
        [
            "input: 5",
            "output: 30",
            "search: 0.01",
            "search (high context): 0.05",
            "input (flex): 2.5",
            "input (above 272000): 10",
            "cache_write_1h (above 272000): 20",
            "input (flex, above 272000): 5",
            "multiplier (fast): 6",
        ]
    );
}

#[test]
fn ranges_hours_and_dates_choose_the_rate() {
    let ranges = catalog(
        r#"{"tiered_pricing": [{"range": [256000.0, 1e6], "input_cost_per_token": 3e-6}, {"range": [0, 256000], "input_cost_per_token": 1e-6}]}"#,
    );
    let noon = "2027-01-04T12:00:00Z";
    assert_eq!(
        [256_000, 256_001, 2_000_000].map(|size| input_rate(&ranges, size, noon)),
        ["1.00", "3.00", "3.00"]
    );

    let timed = catalog(&json!({
        "input_cost_per_token": 2e-6,
        "off_peak_pricing": {"input_cost_per_token": 1e-6, "weekday_timezone": "Asia/Shanghai", "windows": [
            {"hours_utc": ["22:00-01:00"], "weekdays": [1]}, {"hours_utc": "00:00-00:00", "weekdays": [6]},
        ]},
        "scheduled_pricing": [{"effective_at": "2027-02-01T08:00:00Z", "input_cost_per_token": 3e-6}],
    }).to_string());
    for (at, rate) in [
        (noon, "2.00"),
        ("2027-01-03T22:00:00Z", "1.00"),
        ("2027-01-04T00:59:59Z", "1.00"),
        ("2027-01-04T01:00:00Z", "2.00"),
        ("2027-01-04T22:00:00Z", "2.00"),
        ("2027-01-09T12:00:00Z", "1.00"),
        ("2027-02-01T07:59:59Z", "2.00"),
        ("2027-02-01T08:00:00Z", "3.00"),
    ] {
        assert_eq!(input_rate(&timed, 1, at), rate, "{at}");
    }
    let card = timed.get("m").unwrap().card.clone().unwrap();
    let ceiling =
        |at: &str| card.ceiling(&PaidOptions::default(), 1, at.parse().unwrap()).input.to_string();
    assert_eq!(["2027-01-09T12:00:00Z", "2027-02-01T07:30:00Z"].map(ceiling), ["2.00", "3.00"]);
}

#[test]
fn a_bad_entry_is_skipped_with_its_reason() {
    for (entry, reason) in [
        ("7", "it is a number, not an object"),
        (r#"{"input_cost_per_token": -1e-6}"#, "`input_cost_per_token` is negative"),
        (
            r#"{"output_cost_per_token_flex": "free"}"#,
            "`output_cost_per_token_flex` is not a number",
        ),
        (r#"{"input_cost_per_token": 1e20}"#, "`input_cost_per_token` is too large"),
        (
            r#"{"tiered_pricing": [{"range": [0, 200]}, {"range": [100, 300]}]}"#,
            "overlap at 100 tokens",
        ),
        (r#"{"off_peak_pricing": {"hours_utc": "soon"}}"#, "hours of `off_peak_pricing`"),
        (r#"{"alias_of": "nothing"}"#, "alias of `nothing`"),
    ] {
        let catalog = catalog(entry);
        assert_eq!((catalog.len(), catalog.skipped.len()), (1, 1), "{entry}");
        assert!(catalog.skipped["m"].contains(reason), "{:?}", catalog.skipped);
    }
}

#[test]
fn a_document_that_is_cut_or_of_another_format_is_refused() {
    let whole = r#"{"a": {"input_cost_per_token": 1e-6}, "b": {"input_cost_per_token": 2e-6}}"#;
    assert!((0..whole.len()).all(|length| Catalog::parse(&whole[..length]).is_err()));
    for (document, cause) in [
        (&whole[..60], "in or after the entry `b`"),
        (
            r#"{"openai": {"id": "openai", "models": {"m": {"cost": {"input": 1}}}}}"#,
            "in the entry `openai`, there is neither",
        ),
        (r#"[{"id": "openai"}]"#, "it is a list"),
        ("<html>", "not a JSON object"),
        ("{}", "no entry has a price"),
        (" ", "it is empty"),
    ] {
        let error = Catalog::parse(document).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_model_is_found_under_its_own_provider_alone() {
    let entry = |provider| json!({"litellm_provider": provider, "input_cost_per_token": 1e-6, "regional_processing_uplift_multiplier_eu": 1.1});
    let document = json!({
        "gpt": entry("openai"), "azure/gpt": entry("azure"), "ft:gpt": entry("openai"), "gem": entry("vertex_ai-language-models"),
        "gemini/gem": entry("gemini"), "us.claude": entry("bedrock_converse"), "bedrock/latest": {"alias_of": "us.claude"},
    });
    let catalog = Catalog::parse(&document.to_string()).unwrap();
    let key = |provider, name| {
        catalog.find(Some(&Provider::new(provider, "")), name).map(|entry| &*entry.key)
    };
    for (provider, name, found) in [
        ("openai", "gpt", Some("gpt")),
        ("azure", "gpt", Some("azure/gpt")),
        ("groq", "gpt", None),
        ("openai", "ft:gpt:acme::7", Some("ft:gpt")),
        ("gemini", "models/gem", Some("gemini/gem")),
        ("vertex_ai", "gem", Some("gem")),
        ("bedrock", "us.claude", Some("us.claude")),
        ("bedrock", "latest", Some("bedrock/latest")),
    ] {
        assert_eq!(key(provider, name), found, "{name} at {provider}");
    }
    let in_europe =
        Provider::new("openai", "eu.api.openai.com").card_of(catalog.get("gpt").unwrap()).unwrap();
    assert_eq!(in_europe.listing(), [("input".into(), "1.1".parse().unwrap())]);
}

#[test]
fn entries_are_carried_over_as_they_were_written() {
    let former = r#"{"a": {"input_cost_per_token": 1.10e-6}, "alias": {"alias_of": "a"}, "b": {"input_cost_per_token": 2e-6}}"#;
    let next = r#"{"b": {"input_cost_per_token": 3e-6}, "a": {"input_cost_per_token": -1}}"#;
    let merged = Catalog::parse(former)
        .unwrap()
        .carry_over(&["a".into(), "alias".into()], former, next)
        .unwrap();
    let merged = Catalog::parse(&merged).unwrap();
    let input = |key| merged.get(key).unwrap().card.as_ref().unwrap().listing()[0].1.to_string();
    assert_eq!(["a", "alias", "b"].map(input), ["1.1", "1.1", "3"]);
}
