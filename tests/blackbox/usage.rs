//! Usage reports, adjustments and retention.

use crate::support::*;

const ADJUSTMENTS: &str = "/admin/v1/adjustments";

#[track_caller]
fn report(tacho: &Tacho, query: &str) -> Value {
    let reply = tacho.admin.get(&format!("/admin/v1/usage?{query}"));
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.json()["data"].take()
}

#[track_caller]
fn adjust(tacho: &Tacho, fields: Value) -> Value {
    let reply =
        tacho.admin.post(ADJUSTMENTS, with(json!({"tenant": "default", "reason": "test"}), fields));
    assert_eq!(reply.status, 201, "{}", reply.text());
    reply.json()
}

#[test]
fn a_report_has_each_request_at_once_with_estimates_and_unknowns_apart() {
    let (upstream, tacho) = rig("compatible", "on_missing_usage = \"estimate\"");
    assert_has(&report(&tacho, ""), json!([{"requests": 0, "cost": "0.00"}]));
    upstream.answer(hello);
    tacho
        .client
        .header("x-tacho-tags", "team=a,env=dev")
        .header("x-tacho-user", "ann")
        .post(CHAT, request(true));
    upstream.answer(|wire| {
        let uncached =
            json!({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 1}});
        wire.events([text("a"), finish(), uncached]).done()
    });
    tacho.client.header("x-tacho-tags", "team=b").post(CHAT, request(false));
    upstream.answer(|wire| wire.events([text("a"), finish()]).done());
    let estimate = tacho.receipt(&tacho.chat(request(false)))["tokens"].take();
    let (input, output) =
        (estimate["input"].as_u64().unwrap(), estimate["output"].as_u64().unwrap());

    assert_has(
        &report(&tacho, "group_by=tenant,model,upstream"),
        json!([{
            "tenant": "default", "model": "chat", "upstream": "engine", "requests": 3, "ok_requests": 3,
            "input_tokens": 105 + input, "cached_input_tokens": 0, "cached_unknown_tokens": 100 + input,
            "output_tokens": 3 + output, "estimated_input_tokens": input, "estimated_output_tokens": output,
            "total_tokens": 108 + input + output,
        }]),
    );
    assert_has(
        &report(&tacho, "group_by=tag:team,end_user"),
        json!([
            {"tag:team": null, "end_user": null},
            {"tag:team": "a", "end_user": "ann", "cost": "0.0000013"},
            {"tag:team": "b", "end_user": null, "cost": "0.0000104"},
        ]),
    );
    let tags = json!([{"tag": null}, {"tag": "env=dev"}, {"tag": "team=a"}, {"tag": "team=b"}]);
    assert_has(&json!(tacho.every("usage?group_by=tag&limit=1")), tags);
    let key_id = tacho.receipts()[0]["key_id"].take();
    let query = format!("group_by=key&tag=team%3Db&key_id={}", key_id.as_str().unwrap());
    assert_has(&report(&tacho, &query), json!([{"key_id": key_id, "requests": 1}]));
}

#[test]
fn usage_with_no_price_has_no_cost_and_a_receipt_keeps_the_price_of_its_day() {
    let upstream = Upstream::start();
    let config = format!(
        "[[upstreams]]\nname = \"engine\"\nurl = \"{}\"\nkind = \"compatible\"\n[[models]]\nname = \"chat\"\nupstreams = [\"engine\"]\n",
        upstream.url()
    );
    let mut tacho = Tacho::with_config(&config);
    upstream.answer(hello);
    tacho.chat(request(false));
    assert_has(&report(&tacho, ""), json!([{"cost": null, "unpriced_requests": 1}]));
    tacho.restart_with("price = { input = 1 }");
    tacho.chat(request(false));
    assert_has(
        &report(&tacho, ""),
        json!([{"cost": "0.000005", "requests": 2, "unpriced_requests": 1}]),
    );
}

#[test]
fn days_and_months_are_those_of_the_zone() {
    let (_upstream, tacho) = rig("compatible", "");
    for (tokens, at) in
        [(1, "2026-01-31T14:59:59Z"), (10, "2026-01-31T15:00:00Z"), (100, "2026-02-01")]
    {
        adjust(&tacho, json!({"tokens": tokens, "at": at}));
    }
    let months = |january, february| json!([{"month": "2026-01", "total_tokens": january}, {"month": "2026-02", "total_tokens": february}]);
    assert_has(&report(&tacho, "group_by=month"), months(11, 100));
    assert_has(&report(&tacho, "group_by=month&tz=Asia/Tokyo"), months(1, 110));
    assert_has(
        &report(&tacho, "group_by=day,hour&tz=Asia/Kathmandu&to=2026-02-01"),
        json!([{"day": "2026-01-31", "hour": "2026-01-31T20:00:00+05:45", "total_tokens": 11}]),
    );
    assert_has(
        &report(&tacho, "from=2026-01-31T14:59:59.5Z&to=2026-02-01"),
        json!([{"total_tokens": 10}]),
    );
}

#[test]
fn names_stay_text_in_csv() {
    let (_upstream, tacho) = rig("compatible", "");
    let names = ["\u{1}=1", "'q", "-5", "=1+1", "@x", "a,\"b\"\nc", "日本"];
    for name in names {
        tacho.new_key(name);
        adjust(&tacho, json!({"tenant": name, "cost": "-1.5"}));
    }
    let reply = tacho.admin.get("/admin/v1/usage?group_by=tenant&format=csv&limit=1");
    assert_eq!(reply.header("content-type"), Some("text/csv; charset=utf-8"));
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(&reply.body[..]).deserialize().map(Result::unwrap).collect();
    let written = ["'\u{1}=1", "''q", "'-5", "'=1+1", "'@x", "a,\"b\"\nc", "日本"];
    assert_eq!(rows.iter().map(|row| &row["tenant"]).collect::<Vec<_>>(), written);
    assert_eq!([&rows[0]["cost"], &rows[0]["currency"]], ["-1.50", "USD"]);

    let as_json = report(&tacho, "group_by=tenant");
    assert_has(&as_json, names.map(|name| json!({"tenant": name})).into());
    let of_the_file = ["currency", "from", "to", "tz"];
    assert_eq!(rows[0].len(), as_json[0].as_object().unwrap().len() + of_the_file.len());
}

#[test]
fn an_adjustment_moves_budgets_at_once_and_after_a_restart() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    let limits = json!({"limits": {"budgets": [{"cost": "25.00", "per": "month"}]}});
    let key_id = tacho.every("keys?limit=1")[0]["id"].take();
    let key = format!("/admin/v1/keys/{}", key_id.as_str().unwrap());
    tacho.admin.patch("/admin/v1/tenants/default", &limits);
    tacho.admin.patch(&key, &limits);
    assert_eq!(tacho.chat(request(false)).status, 200);

    let opening =
        adjust(&tacho, json!({"cost": "25.00", "key_id": key_id, "reference": "opening"}));
    tacho.chat(request(false)).assert_error(429, "insufficient_quota");
    let again = json!({"tenant": "default", "cost": 1, "reason": "again", "reference": "opening"});
    let told = tacho.admin.post(ADJUSTMENTS, again).assert_error(409, "already_exists");
    assert!(told.contains(opening["id"].as_str().unwrap()), "{told}");
    adjust(&tacho, json!({"cost": -5, "key_id": key_id}));
    adjust(&tacho, json!({"cost": "-0.5"}));
    adjust(&tacho, json!({"cost": 99, "at": "2020-01-01"}));

    for _ in 0..2 {
        let spent = |of: &str| tacho.admin.get(&format!("{of}/quota")).json()["budgets"][0].take();
        assert_has(
            &spent("/admin/v1/tenants/default"),
            json!({"spent": "19.5000013", "held": "0.00"}),
        );
        assert_has(&spent(&key), json!({"spent": "20.0000013", "remaining": "4.9999987"}));
        tacho.restart_with("");
    }
    assert_has(
        &report(&tacho, ""),
        json!([{"cost": "118.5000013", "adjusted_cost": "118.50", "requests": 1}]),
    );
    assert_eq!(tacho.every("adjustments?limit=3").pop().unwrap(), opening);
    assert_has(
        &tacho.every("audit?limit=9")[3],
        json!({"action": "adjustment.create", "details": opening}),
    );
}

#[test]
fn a_bad_question_or_adjustment_names_its_field_and_changes_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    for query in
        ["group_by=week", "tz=Mars/Base", "from=yesterday", "format=xml", "after=x", "month=1"]
    {
        let told =
            tacho.admin.get(&format!("/admin/v1/usage?{query}")).assert_error(400, "invalid_value");
        assert!(told.contains(query.split('=').next().unwrap()), "{told}");
    }
    let others_key = tacho.new_key("other")["id"].take();
    let wrong = [
        json!({"tokens": 1.5}),
        json!({"tokens": 1_u64 << 53}),
        json!({"tokens": i64::MIN}),
        json!({"cost": "0.0000000001"}),
        json!({"cost": "--1"}),
        json!({"at": "2999-01-01"}),
        json!({"at": "1969-12-31"}),
        json!({"reason": " "}),
        json!({"tenant": "nobody"}),
        json!({"key_id": others_key}),
        json!({"amount": 1}),
    ];
    for field in wrong {
        let sound = json!({"tenant": "default", "tokens": 1, "reason": "test"});
        let reply = tacho.admin.post(ADJUSTMENTS, with(sound, field.clone()));
        let name = field.as_object().unwrap().keys().next().unwrap();
        assert!(
            matches!(reply.status, 400 | 404) && reply.text().contains(name),
            "{}",
            reply.text()
        );
    }
    tacho
        .admin
        .post(ADJUSTMENTS, json!({"tenant": "default", "reason": "test"}))
        .assert_error(400, "missing_field");
    assert_eq!(
        (report(&tacho, "group_by=tenant"), tacho.every("adjustments?limit=1")),
        (json!([]), vec![])
    );
}

#[test]
fn retention_deletes_receipts_and_leaves_totals_and_budgets_whole() {
    let (upstream, mut tacho) = rig("compatible", "");
    upstream.answer(hello);
    let limits = json!({"limits": {"budgets": [{"tokens": 100_000, "per": "total"}]}});
    tacho.admin.patch("/admin/v1/tenants/default", limits);
    (0..3).for_each(|user| {
        drop(tacho.client.header("x-tacho-user", &format!("{user}")).post(CHAT, request(true)))
    });
    let query = "group_by=key,end_user,hour&tz=Asia/Kathmandu";
    let before = report(&tacho, query);
    assert_eq!(before.as_array().unwrap().len(), 3);

    tacho.restart_with("[ledger]\nretention = \"1ms\"\n");
    eventually(|| tacho.receipts().is_empty().then_some(()));
    assert_eq!(report(&tacho, query), before);
    assert_eq!(tacho.client.get("/v1/quota").json()["tenant"]["budgets"][0]["spent"], 21);
    let told = tacho
        .admin
        .get("/admin/v1/usage?from=2026-01-01T00:01:00Z")
        .assert_error(400, "invalid_value");
    assert!(told.contains("quarters of an hour"), "{told}");
}

#[test]
fn stored_costs_do_not_change_their_currency_unnoticed() {
    let (_upstream, mut tacho) = rig("compatible", "");
    adjust(&tacho, json!({"cost": 1}));
    tacho.terminate();
    tacho.write_config(&format!("currency = \"EUR\"\ndata_dir = {:?}\n", tacho.data_dir()));
    let mut serve = command();
    serve.args(["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--config"]);
    let told = String::from_utf8(serve.arg(tacho.config_file()).output().unwrap().stderr).unwrap();
    assert!(told.contains("its costs are in USD, but `currency` is EUR"), "{told}");

    tacho.restart_as("currency = \"EUR\"\n[ledger]\nformer_currency = \"USD\"");
    tacho.restart_as("currency = \"EUR\"");
    assert_has(
        &tacho.admin.get("/admin/v1/usage").json(),
        json!({"currency": "EUR", "data": [{"cost": "1.00"}]}),
    );
}

#[test]
fn a_total_is_never_silently_wrong() {
    let (upstream, tacho) = rig("compatible", "");
    tacho.new_key("other");
    let huge = json!({"tenant": "default", "cost": 9_000_000_000_u64, "reason": "test", "at": "2026-01-01"});
    adjust(&tacho, with(huge.clone(), json!({"reference": "same"})));
    tacho.admin.post(ADJUSTMENTS, huge).assert_error(409, "invalid_value");
    adjust(&tacho, json!({"tenant": "other", "cost": 9_000_000_000_u64, "reference": "same"}));
    assert_has(&report(&tacho, ""), json!([{"cost": "18000000000.00"}]));

    upstream.answer(hello);
    let lock = tacho.database();
    lock.execute_batch("PRAGMA busy_timeout = 5000; BEGIN IMMEDIATE").unwrap();
    tacho.chat(request(false));
    tacho.admin.get("/admin/v1/usage").assert_error(503, "ledger_unavailable");
    drop(lock);
    assert_has(&report(&tacho, ""), json!([{"requests": 1}]));
}
