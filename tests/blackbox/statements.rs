//! Statements, and the files that finance is given.

use std::collections::HashMap;

use crate::support::*;

const STATEMENTS: &str = "/admin/v1/statements";

fn adjust(tacho: &Tacho, at: &str, model: &str, cost: &str) -> Value {
    let fields =
        json!({"tenant": "default", "reason": "test", "at": at, "model": model, "cost": cost});
    tacho.admin.post("/admin/v1/adjustments", fields).json()
}

fn records(csv: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(csv.as_bytes()).deserialize().collect::<Result<_, _>>().unwrap()
}

fn printed(tacho: &Tacho, arguments: &[&str]) -> String {
    let output = tacho.cli(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_closed_month_is_frozen_and_what_comes_late_lands_in_the_next() {
    let (_upstream, mut tacho) = rig("compatible", "");
    for model in ["a", "b", "=c"] {
        adjust(&tacho, "2025-03-31T23:30:00Z", model, "1.004");
    }
    let close = |tacho: &Tacho, month| {
        tacho.admin.post(STATEMENTS, json!({"month": month, "tz": "Europe/Paris"}))
    };
    assert_has(
        &close(&tacho, "2025-03").json(),
        json!({"total": "0.00", "tenants": [], "to": "2025-03-31T22:00:00.000Z"}),
    );
    let april = close(&tacho, "2025-04");
    assert_eq!(april.status, 201);
    let rows = json!([{"cost": "1.004", "amount": "1.01", "corrects": null}, {"amount": "1.00"}, {"amount": "1.00"}]);
    assert_has(
        &april.json(),
        json!({"total": "3.01", "currency": "USD", "tenants": [{"tenant": "default", "total": "3.01", "rows": rows}]}),
    );
    close(&tacho, "2025-04").assert_error(409, "already_exists");
    close(&tacho, "2999-01").assert_error(409, "invalid_value");
    close(&tacho, "2025-13").assert_error(400, "invalid_value");

    assert_eq!(adjust(&tacho, "2025-04-10", "a", "-0.50")["corrects"], "2025-04");
    assert_eq!(adjust(&tacho, "2025-05-10", "a", "2")["corrects"], Value::Null);
    tacho.kill();
    tacho.restart();
    let id = april.json()["id"].as_str().unwrap().to_owned();
    assert_eq!(tacho.admin.get(&format!("{STATEMENTS}/{id}")).json(), april.json());
    assert_has(
        &tacho.admin.get(&format!("{STATEMENTS}/{id}?tenant=other")).json(),
        json!({"total": "0.00", "tenants": []}),
    );

    assert!(
        printed(&tacho, &["usage", "close", "2025-05", "--dry-run"]).contains("would be 1.50 USD")
    );
    assert!(
        printed(&tacho, &["usage", "close", "--month", "2025-05"]).contains("is closed as stm_")
    );
    let may = records(&printed(&tacho, &["usage", "statements", "2025-05", "--csv"]));
    let row = |row: &HashMap<String, String>| {
        ["corrects", "amount", "from"].map(|name| row[name].clone()).join(" ")
    };
    assert_eq!(
        may.iter().map(row).collect::<Vec<_>>(),
        [" 2.00 2025-04-30T22:00:00.000Z", "2025-04 -0.50 2025-04-30T22:00:00.000Z"]
    );
    assert!(printed(&tacho, &["usage", "statements", &id, "--csv"]).contains(",'=c,"));

    let months = json!([{"month": "2025-05"}, {"month": "2025-04"}, {"month": "2025-03"}]);
    assert_has(&tacho.every("statements?limit=2").into(), months);
    assert_eq!(
        tacho.admin.get("/admin/v1/audit?target=2025-04").json()["data"][0]["action"],
        "statement.create"
    );
}

#[test]
fn files_name_their_keys_and_their_period_and_focus_adds_up_to_the_report() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    let client = tacho.client_of(json!({"name": "acme"}), json!({"name": "+laptop"}));
    client.header("x-tacho-tags", "team=a").post(CHAT, request(true));
    adjust(&tacho, "2025-03-10T12:00:00Z", "chat", "-0.25");
    let file = |query: &str| records(&tacho.admin.get(&format!("/admin/v1/usage?{query}")).text());

    let by_key = file(
        "format=csv&group_by=key,unit&tenant=acme&from=2025-01-01&to=2999-01-01&tz=Asia/Tokyo",
    );
    let shown = |row: &HashMap<String, String>, names: &[&str]| {
        names.iter().map(|name| &*row[*name]).collect::<Vec<_>>().join("|")
    };
    assert_eq!(
        shown(&by_key[0], &["key_name", "unit", "quantity", "from", "to", "tz"]),
        "'+laptop|input|5|2024-12-31T15:00:00.000Z|2998-12-31T15:00:00.000Z|Asia/Tokyo"
    );

    let focus = records(&printed(
        &tacho,
        &["usage", "--focus", "--group-by", "tag:team", "--tz", "Asia/Tokyo"],
    ));
    let columns = [
        "BillingAccountId",
        "ChargeCategory",
        "BilledCost",
        "ConsumedQuantity",
        "ConsumedUnit",
        "SkuId",
        "Tags",
    ];
    assert_eq!(
        focus.iter().map(|row| shown(row, &columns)).collect::<Vec<_>>(),
        [
            "default|Adjustment|-0.25||||",
            r#"acme|Usage|0.0000005|5|Tokens|chat/input|{"team":"a"}"#,
            r#"acme|Usage|0.0000008|2|Tokens|chat/output|{"team":"a"}"#,
        ]
    );
    assert_eq!(
        shown(
            &focus[0],
            &["BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"]
        ),
        "2025-02-28T15:00:00Z|2025-03-31T15:00:00Z|2025-03-09T15:00:00Z|2025-03-10T15:00:00Z"
    );
    tacho.admin.get("/admin/v1/usage?format=focus&group_by=tag").assert_error(400, "invalid_value");
    assert_eq!(
        tacho.admin.get("/admin/v1/usage?format=csv").header("transfer-encoding"),
        Some("chunked")
    );
}
