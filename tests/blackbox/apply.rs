//! `tacho apply`, and checking its file and the configuration with no secrets.

use std::process::Command;

use crate::support::*;

fn manifest() -> String {
    format!(
        r#"[[tenants]]
name = "acme "
timezone = "Europe/Paris"
limits = {{ per_end_user = {{ budgets = [{{ cost = 2.5, per = "day" }}] }} }}

[[keys]]
tenant = "acme"
name = "chat"
key_sha256 = "{}"
expires_at = 2099-01-01
limits = {{ budgets = [{{ tokens = 1_000, per = "total" }}] }}

[[end_users]]
tenant = "acme"
id = "ann"
disabled = true

[[adjustments]]
tenant = "acme"
key = "chat"
tokens = 400
reason = "Spent before"
reference = "opening"
"#,
        sha256_hex("first secret")
    )
}

fn apply(tacho: &Tacho, text: impl AsRef<[u8]>, flags: &[&str]) -> Command {
    let path = tacho.config_file().with_file_name("tenants.toml");
    std::fs::write(&path, text).unwrap();
    let mut command = tacho.cli(&["apply"]);
    command.arg(path).args(flags);
    command
}

fn headlines(printed: &str) -> Vec<&str> {
    printed.lines().filter(|line| line.starts_with(['+', '~', '-'])).collect()
}

fn works(tacho: &Tacho, secret: &str) -> bool {
    tacho.client.bearer(secret).get("/v1/models").status == 200
}

#[test]
fn a_file_is_applied_once_and_a_dry_run_shows_the_same_and_changes_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    let audit = || tacho.every("audit?limit=1000");
    let before = audit();
    let planned = output_of(apply(&tacho, manifest(), &["--dry-run"]));
    assert_eq!(
        headlines(&planned),
        ["+ tenant acme", "+ key acme/chat", "~ end user acme/ann", "+ adjustment acme/opening"]
    );
    assert!(
        planned.contains("    timezone: \"Europe/Paris\"")
            && audit() == before
            && !works(&tacho, "first secret"),
        "{planned}"
    );

    assert_eq!(headlines(&output_of(apply(&tacho, manifest(), &[]))), headlines(&planned));
    let client = tacho.client.bearer("first secret");
    assert_has(
        &client.get("/v1/quota").json(),
        json!({"key": {"budgets": [{"remaining": 600}]}, "tenant": {"per_end_user": {"budgets": [{"cost": "2.50"}]}}}),
    );
    client
        .header("x-tacho-user", "ann")
        .post(CHAT, request(true))
        .assert_error(403, "end_user_disabled");

    let after = audit();
    let as_windows_saves_it = ["\u{feff}", &manifest().replace('\n', "\r\n")]
        .concat()
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    assert_eq!(output_of(apply(&tacho, as_windows_saves_it, &[])), "No changes.\n");
    assert_eq!(audit(), after);
}

#[test]
fn a_key_keeps_its_id_through_a_new_secret_or_a_new_name_and_drift_is_undone() {
    let (_upstream, tacho) = rig("compatible", "");
    output_of(apply(&tacho, manifest(), &[]));
    let id = tacho.every("keys?tenant=acme")[0]["id"].clone();
    tacho.admin.patch("/admin/v1/tenants/acme", json!({"weight": 7}));
    let rotated = manifest().replace(&sha256_hex("first secret"), &sha256_hex("second secret"));
    let printed = output_of(apply(&tacho, &rotated, &[]));
    assert_eq!(headlines(&printed), ["~ tenant acme", "~ key acme/chat"]);
    assert!(
        printed.contains("weight: 7 -> 1")
            && works(&tacho, "second secret")
            && !works(&tacho, "first secret"),
        "{printed}"
    );
    assert!(
        error_of(apply(&tacho, manifest(), &[]))
            .contains("line 9: 'keys[0].key_sha256' is that of a secret which has been rotated")
    );

    let renamed = rotated.replace("name = \"chat\"", "name = \"search\"");
    assert_eq!(headlines(&output_of(apply(&tacho, &renamed, &[]))), ["~ key acme/search"]);
    assert_has(&json!(tacho.every("keys?tenant=acme")), json!([{"id": id, "name": "search"}]));
    tacho.admin.delete(&format!("/admin/v1/keys/{}", id.as_str().unwrap()));
    assert!(
        error_of(apply(&tacho, &renamed, &[])).contains("is that of a revoked key")
            && !works(&tacho, "second secret")
    );
}

#[test]
fn only_prune_deletes_and_it_spares_the_keys_that_people_made() {
    let (_upstream, tacho) = rig("compatible", "");
    output_of(apply(&tacho, manifest(), &[]));
    let personal =
        tacho.client_of(json!({"name": "acme"}), json!({"name": "chat", "owner": "bob"}));
    let bare = "[[tenants]]\nname = \"acme\"";
    assert_eq!(headlines(&output_of(apply(&tacho, bare, &[]))), ["~ tenant acme"]);
    assert!(error_of(apply(&tacho, "", &["--prune"])).contains("would delete every tenant"));
    assert!(works(&tacho, &tacho.key) && works(&tacho, "first secret"));
    assert_eq!(
        headlines(&output_of(apply(&tacho, bare, &["--prune"]))),
        ["- tenant default", "- key acme/chat"]
    );
    assert!(
        !works(&tacho, &tacho.key)
            && !works(&tacho, "first secret")
            && personal.get("/v1/models").status == 200
    );
    assert_eq!(output_of(apply(&tacho, bare, &["--prune"])), "No changes.\n");
    let printed = output_of(apply(&tacho, format!("end_users = []\n{bare}"), &["--prune"]));
    assert!(printed.starts_with("- end user acme/ann\n    disabled: true -> false"), "{printed}");
}

#[test]
fn a_bad_file_names_its_line_and_changes_nothing() {
    let (_upstream, tacho) = rig("compatible", "");
    tacho.admin.post("/admin/v1/tenants", json!({"name": "gone"}));
    tacho.admin.delete("/admin/v1/tenants/gone");
    let before = tacho.every("audit?limit=1000");
    for (from, to, expected) in [
        ("timezone =", "timezon =", "line 3: `tenants[0].timezon`: unknown key `timezon`"),
        ("Europe/Paris", "Europe/Pariss", "line 3: `tenants[0].timezone`"),
        ("cost = 2.5", "cost = -2.5", "line 4: `tenants[0].limits.per_end_user.budgets[0].cost`"),
        ("name = \"chat\"\n", "", "line 6: `keys[0]`: missing key `name`"),
        ("disabled = true", "disabled = yes", "line 16: "),
        ("2099-01-01", "2099-01-01T09:00:00", "line 10: `keys[0].expires_at`"),
        (
            "[[end_users]]",
            "[[tenants]]\nname = \"acme\"\n[[end_users]]",
            "line 14: `tenants[1].name` is that of an earlier entry too",
        ),
        (
            "[[end_users]]",
            "[[tenants]]\nname = \"gone\"\n[[end_users]]",
            "line 14: 'tenants[1].name' was that of a deleted tenant",
        ),
        (
            "tenant = \"acme\"\nid",
            "tenant = \"amce\"\nid",
            "line 14: 'end_users[0].tenant' names no tenant",
        ),
        ("key = \"chat\"", "key = \"chta\"", "line 20: 'adjustments[0].key'"),
        (
            &sha256_hex("first secret"),
            &sha256_hex(&tacho.key),
            "line 9: 'keys[0].key_sha256' is that of another tenant's key",
        ),
        (
            &sha256_hex("first secret"),
            "sk-secret-marker",
            "line 9: `keys[0].key_sha256`: expected 64 hex digits",
        ),
    ] {
        let error = error_of(apply(&tacho, manifest().replace(from, to), &[]));
        assert!(
            error.contains(&format!("tenants.toml, {expected}"))
                && !error.contains("secret-marker"),
            "{expected}: {error}"
        );
    }
    assert!(tacho.every("audit?limit=1000") == before && !works(&tacho, "first secret"));
}

#[test]
fn a_changed_adjustment_is_reversed_at_its_own_time_and_entered_again() {
    let (_upstream, tacho) = rig("compatible", "");
    let with = |entry| manifest().replace("tokens = 400", entry);
    output_of(apply(&tacho, with("tokens = 400\nat = 2020-01-01"), &[]));
    for entry in ["tokens = 300\nat = 2020-01-01", "tokens = 300\nat = 2020-02-01"] {
        assert_eq!(
            headlines(&output_of(apply(&tacho, with(entry), &[]))),
            ["~ adjustment acme/opening"]
        );
        assert_eq!(output_of(apply(&tacho, with(entry), &[])), "No changes.\n");
    }
    assert_has(
        &json!(tacho.every("usage?group_by=month&tz=Europe/Paris")),
        json!([{"month": "2020-02", "total_tokens": 300}]),
    );
    assert_eq!(
        tacho.client.bearer("first secret").get("/v1/quota").json()["key"]["budgets"][0]["spent"],
        300
    );
}

#[test]
fn the_manual_s_example_is_applied() {
    let (_upstream, tacho) = rig("compatible", "");
    let page = std::fs::read_to_string(repository("docs/apply.md")).unwrap();
    let example = page.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    assert_eq!(headlines(&output_of(apply(&tacho, example, &[]))).len(), 4);
}

#[test]
fn both_files_are_checked_in_a_pipeline_that_has_no_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let settings = "api_key_env = \"UNSET_KEY\"\n[[upstreams]]\nname = \"b\"\nurl = \"http://127.0.0.1:9\"\napi_key_file = \"absent\"\n\
        [tls]\ncert_file = \"absent\"\nkey_file = \"absent\"\n[cluster]\npostgres_url_env = \"UNSET_URL\"\nvalkey_url = \"redis://valkey\"\n";
    let good = config("http://127.0.0.1:9", "vllm", settings);
    let check = |config: &str, tenants: &str, flags: &[&str]| {
        std::fs::write(folder.path().join("tacho.toml"), config).unwrap();
        std::fs::write(folder.path().join("tenants.toml"), tenants).unwrap();
        let mut check = command();
        check
            .current_dir(folder.path())
            .args(["check", "--config", "tacho.toml", "--apply", "tenants.toml"])
            .args(flags);
        check
    };
    let printed = output_of(check(&good, &manifest(), &["--without-secrets"]));
    assert!(
        printed.contains("Tenants: 1. Keys: 1.") && printed.contains("The configuration is valid"),
        "{printed}"
    );
    assert!(error_of(check(&good, &manifest(), &[])).contains("UNSET_KEY"));
    assert!(
        error_of(check(&good.replace("redis://", "ftp://"), &manifest(), &["--without-secrets"]))
            .contains("valkey_url")
    );
    assert!(
        error_of(check(&good, "[[tenant]]", &["--without-secrets"]))
            .contains("did you mean `tenants`?")
    );
}
