//! The commands that are clients of the admin API.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use unicode_width::UnicodeWidthStr;

use crate::support::*;

#[track_caller]
fn printed(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn run(tacho: &Tacho, words: &str) -> String {
    printed(tacho.cli(&words.split(' ').collect::<Vec<_>>()))
}

#[track_caller]
pub fn run_json(tacho: &Tacho, words: &str) -> Value {
    serde_json::from_str(&run(tacho, &format!("{words} --json"))).unwrap()
}

#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn an_operator_hands_out_a_key_and_bills_from_it() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    run(
        &tacho,
        "tenants create acme --timezone Asia/Tokyo --rpm 600 --tpm 9000 --cost-budget 25/month --weight 3",
    );
    let tenant = run_json(
        &tacho,
        "tenants update acme --rpm none --token-budget 90000/day --cost-budget 30/month",
    );
    let budgets = json!([{"cost": "30.00", "per": "month"}, {"tokens": 90_000, "per": "day"}]);
    assert_eq!(tenant["limits"], json!({"tokens_per_minute": 9_000, "budgets": budgets}));
    assert_has(&tenant, json!({"timezone": "Asia/Tokyo", "weight": 3}));

    let key =
        run_json(&tacho, "keys create --tenant acme --models chat --expires 90d --priority batch");
    assert_has(&key, json!({"models": ["chat"], "priority": "batch"}));
    let (id, client) =
        (key["id"].as_str().unwrap(), tacho.client.bearer(key["key"].as_str().unwrap()));
    let reply = client.post(CHAT, request(false));
    assert_eq!(run_json(&tacho, "tenants show acme")["quota"]["budgets"][1]["spent"], 7);
    assert_eq!(run_json(&tacho, &format!("requests show {}", reply.id()))["cost"], "0.0000013");
    assert!(run(&tacho, "requests --tenant acme").contains(reply.id()));

    run(&tacho, "usage adjust --tenant acme --cost -1.50 --reason credit");
    assert_eq!(
        run(&tacho, "usage --tz Asia/Tokyo"),
        "TENANT  REQUESTS  INPUT  CACHED  OUTPUT    COST (USD)\n\
         acme           1      5       0       2  -1.499998700\n"
    );
    assert!(
        run(&tacho, "usage --csv -g model").ends_with(",7,0.0000013,0.00,USD,0,0.00,,,,UTC\r\n")
    );
    assert_eq!(run_json(&tacho, "usage --month 2020-12")["data"], json!([]));
    assert!(run(&tacho, "usage adjustments").contains("credit"));

    let rotated = run(&tacho, &format!("keys rotate {id} --overlap 1h"));
    for client in [client.clone(), tacho.client.bearer(rotated.split_whitespace().last().unwrap())]
    {
        assert_eq!(client.post(CHAT, request(false)).status, 200);
    }
    run(&tacho, &format!("keys update {id} --disabled"));
    client.post(CHAT, request(false)).assert_error(401, "invalid_api_key");
    assert!(run(&tacho, "requests refused").contains("The API key is disabled."));
    run(&tacho, "tenants delete acme");
    assert!(run(&tacho, "keys list --tenant acme").contains("revoked"));
}

#[test]
fn tables_stay_in_line_and_give_a_terminal_no_orders() {
    let (_upstream, tacho) = rig("compatible", "");
    for name in ["日本語の会社", "a/b?c#d\n\u{1b}[2J\u{202e}"] {
        printed(tacho.cli(&["tenants", "create", name]));
        printed(tacho.cli(&["tenants", "show", name]));
    }
    let table = run(&tacho, "tenants");
    assert!(table.contains(r"a/b?c#d\n\u{1b}[2J\u{202e}") && table.lines().count() == 4, "{table}");
    let start = |line: &str| line[..line.find("TIMEZONE").or(line.find("UTC")).unwrap()].width();
    assert!(table.lines().all(|line| start(line) == start(&table)), "{table}");
}

#[test]
fn the_token_and_the_port_are_found_on_the_gateway_s_machine_and_sent_nowhere_else() {
    let tacho = Tacho::with_config_and("", |command| _ = command.env_remove("TACHO_ADMIN_TOKEN"));
    let keys = |more: &[&str]| {
        let mut command = tacho.cli(&["keys"]);
        command.args(more).env_remove("TACHO_ADMIN_TOKEN");
        command
    };
    assert!(printed(keys(&[])).contains("first key"));
    let told = failure(&mut keys(&["--admin-url", "https://gateway.invalid"]));
    assert!(told.contains("set TACHO_ADMIN_TOKEN to the admin token of"), "{told}");
    assert!(failure(&mut tacho.cli(&["keys"])).contains("refused the admin token"));
    assert!(
        failure(&mut keys(&["create", "--tenant", "nobody"])).contains("'tenant' names no tenant")
    );
    assert!(
        failure(&mut keys(&["create", "--token-budget", "5/year"]))
            .contains("limits.budgets[0].per")
    );
    assert!(
        failure(&mut keys(&["create", "--token-budget", "none/day"]))
            .contains("there is no budget")
    );
    assert!(printed(keys(&["create", "--expires", "9999-12-31T23:59:59Z"])).contains("9999-12-"));
    let proxy = tacho.client.address.to_string();
    assert!(failure(&mut keys(&["--admin-url", &proxy])).contains("is that the admin listener?"));
    let (_reserved, nobody) = reserved_port();
    assert!(
        failure(&mut keys(&["--admin-url", &nobody.to_string()])).contains("no gateway answers at")
    );
}

#[test]
fn following_shows_each_request_once_as_it_ends() {
    let (upstream, tacho) = rig("compatible", "");
    upstream.answer(hello);
    let earlier = tacho.chat(request(false));
    upstream.answer(|wire| wire.events([text("a")]).stall());
    let mut slow = tacho.client.send("POST", CHAT, request(true));
    let slow_id = slow.read_until("\"a\"").id().to_owned();

    let mut follower =
        tacho.cli(&["requests", "--follow", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next_id = move || {
        serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap()["id"].take()
    };
    assert_eq!(next_id(), earlier.id());
    upstream.answer(hello);
    assert_eq!(tacho.chat(request(false)).id(), next_id());
    assert!(run(&tacho, "requests active").contains(&slow_id));
    run(&tacho, &format!("requests stop {slow_id}"));
    assert_eq!(next_id(), slow_id);

    drop(next_id);
    tacho.chat(request(false));
    assert!(eventually(|| follower.try_wait().unwrap()).success());
}

#[test]
fn every_command_has_examples_that_parse_and_every_shell_has_completions() {
    let tacho = |arguments: &[&str]| {
        let mut command = command();
        command.args(arguments);
        printed(command)
    };
    for name in ["tenants", "keys", "usage", "requests", "backup", "upstreams", "envelope", "bench"]
    {
        let help = tacho(&[name, "--help"]);
        let examples = help.split_once("Examples:\n").unwrap().1.lines().collect::<Vec<_>>();
        assert!(examples.len() >= 2);
        for example in examples {
            let words = example.split('#').next().unwrap().replace("'outage credit'", "credit");
            // clap reads the words in order, so it gets to the last only if the others are sound.
            tacho(&words.split_whitespace().skip(1).chain(["--help"]).collect::<Vec<_>>());
        }
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(tacho(&["completions", shell]).contains("cost-budget"));
    }
}

#[test]
fn names_are_trimmed_and_found_by_a_part_in_any_case() {
    let (_upstream, tacho) = rig("compatible", "");
    for (name, status) in
        [(" Ärzte 100% ", 201), ("Ärzte 100%\t", 409), ("acme", 201), ("acme ", 409)]
    {
        assert_eq!(tacho.admin.post("/admin/v1/tenants", json!({"name": name})).status, status);
    }
    let key = tacho
        .admin
        .post("/admin/v1/keys", json!({"tenant": "acme ", "name": " Build Server "}))
        .json();
    assert_has(&key, json!({"tenant": "acme", "name": "Build Server"}));
    let found = |arguments: &[&str]| {
        let listed: Value =
            output_of(tacho.cli(&[arguments, &["--json"]].concat())).parse().unwrap();
        listed["data"].as_array().unwrap().iter().map(|row| row["name"].clone()).collect::<Vec<_>>()
    };
    for text in ["äRZ", "%"] {
        assert_eq!(found(&["tenants", "list", "--search", text]), ["Ärzte 100%"]);
    }
    assert_eq!(found(&["keys", "list", "--search", "d ser"]), ["Build Server"]);
    assert_eq!(tacho.every("tenants?search=e&limit=1").len(), 3);
}

#[test]
fn a_key_shows_when_it_was_last_used_rotated_and_revoked() {
    let (_upstream, tacho) = rig("compatible", "");
    let key = tacho.new_key("acme");
    assert_has(&key, json!({"last_used_at": null, "rotated_at": null, "revoked_at": null}));
    tacho.client.bearer(key["key"].as_str().unwrap()).post(CHAT, request(true));
    let path = format!("/admin/v1/keys/{}", key["id"].as_str().unwrap());
    let used_at = tacho.admin.get(&path).json()["last_used_at"].take();
    assert_eq!(used_at, tacho.nth_receipt(1)["started_at"]);
    tacho.admin.post(&format!("{path}/rotate"), "");
    tacho.admin.delete(&path);
    let [revoked, rotated, ..] = &tacho.every("audit?limit=99")[..] else {
        panic!("no audit trail")
    };
    assert_has(
        &tacho.every("keys?tenant=acme")[0],
        json!({"last_used_at": used_at, "rotated_at": rotated["at"], "revoked_at": revoked["at"]}),
    );
}
