"""A database made by LiteLLM's own migrations and key hashing is imported, and its keys work."""

import json
import subprocess
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest

from harness.cluster import HTTP, Replica, bearer, code
from harness.engines import TACHO
from harness.process import CACHE, run
from harness.scripted import Scripted
from harness.stores import Postgres

LITELLM = CACHE / "calculators"
KEYS = ["app", "nearly", "member", "stale", "shared", "personal", "blocked", "expired"]
KEYS += ["frozen", "loose", "ui", "orphan", "management", "unlisted", "chat-ui"]

# A request of 5 tokens in and 20 out costs 0.025.
CONFIG = """
model_list:
  - model_name: chat
    litellm_params: &engine
      model: hosted_vllm/smol
      api_base: {url}
      input_cost_per_token: 0.001
      output_cost_per_token: 0.001
    model_info: {{access_groups: [basic]}}
  - model_name: big
    litellm_params: *engine
"""


def insert(postgres, table, *rows):
    for row in rows:
        text = json.dumps(row).replace("'", "''")
        columns = ", ".join(f'"{name}"' for name in row)
        source = f"json_populate_record(NULL::\"LiteLLM_{table}\", '{text}')"
        postgres.query(f'INSERT INTO "LiteLLM_{table}" ({columns}) SELECT {columns} FROM {source}')


def fill(postgres, facts):
    def budget(amount, duration=None, spend=None):
        row = {"max_budget": amount, "budget_duration": duration}
        row["budget_reset_at"] = facts["resets"].get(duration)
        return row if spend is None else {**row, "spend": spend}

    def key(name, **columns):
        return {"token": facts["tokens"][f"sk-{name}"], "key_alias": name, **columns}

    by = {"created_by": "admin", "updated_by": "admin"}
    insert(
        postgres,
        "BudgetTable",
        {"budget_id": "member", **budget(3, "7d"), **by},
        {"budget_id": "tier", **budget(28, "14d"), "rpm_limit": 9, **by},
        {"budget_id": "usual", **budget(10, "30d"), **by},
        {"budget_id": "customer", **budget(1, "1d"), **by},
    )
    search = {
        "team_id": "t1",
        "team_alias": 'Search "é"',
        "rpm_limit": 600,
        "metadata": {"team_member_budget_id": "usual"},
        **budget(100, "30d", 41.5),
    }
    insert(postgres, "TeamTable", search, {"team_id": "t2", "team_alias": "..", "blocked": True})
    ann = {"user_id": "u1", "user_email": "ann@example.com", "password": "secret-marker"}
    insert(postgres, "UserTable", {**ann, "models": ["chat"], **budget(20, "30d", 7.25)})
    insert(
        postgres,
        "TeamMembership",
        {"user_id": "u1", "team_id": "t1", "budget_id": "member", "spend": 1.5},
    )
    insert(
        postgres,
        "EndUserTable",
        {"user_id": "customer", "budget_id": "customer", "spend": 0.1 + 0.2},
        {"user_id": "banned", "blocked": True},
    )
    insert(
        postgres,
        "VerificationToken",
        key(
            "app",
            team_id="t1",
            models=["basic"],
            aliases={"fast": "chat"},
            model_max_budget={"chat": {"budget_limit": 5, "time_period": "1d"}},
            metadata={"logging": [{"secret": "secret-marker"}], "model_rpm_limit": {"chat": 50}},
            **budget(500, None, 130.125),
        ),
        key("nearly", team_id="t1", **budget(1, "1d", 0.95)),
        key("member", team_id="t1", user_id="u1", spend=1.5),
        key("stale", team_id="t1", **{**budget(2, "1d", 2), "budget_reset_at": "2020-01-01"}),
        key("shared", team_id="t1", budget_id="tier", spend=4, key_alias="app"),
        key("personal", user_id="u1", spend=5.75),
        key("blocked", team_id="t1", blocked=True),
        key("expired", team_id="t1", expires="2020-01-01T00:00:00"),
        key("unlisted", team_id="t1", user_id="u2", tpd_limit=1),
        key("chat-ui", team_id="t1", user_id="u1"),
        key("frozen", team_id="t2"),
        key("loose", key_alias=None, expires="2999-01-01T00:00:00"),
        key("ui", team_id="litellm-dashboard"),
        key("orphan", team_id="deleted"),
        key("management", allowed_routes=["management_routes"]),
    )
    day = {"id": "1", "date": "2020-01-01", "updated_at": "2020-01-01", "end_user_id": "customer"}
    insert(postgres, "DailyEndUserSpend", {**day, "api_key": facts["tokens"]["sk-chat-ui"]})


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("import")
    script = Path(__file__).parent / "calculators" / "litellm_facts.py"
    facts = json.loads(run([LITELLM / "bin/python", script, *(f"sk-{name}" for name in KEYS)]))
    with Postgres(folder / "postgres") as postgres, Scripted() as engine:
        migrations = LITELLM.glob("lib/*/site-packages/litellm_proxy_extras/migrations/*/*.sql")
        files = [f"--file={path}" for path in sorted(migrations)]
        assert len(files) > 50
        run(["psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", *files, postgres.url])
        fill(postgres, facts)
        (folder / "config.yaml").write_text(CONFIG.format(url=engine.url))
        url = f"{postgres.url}?schema=public&connection_limit=10"
        printed = run(
            [TACHO, "import", "litellm", "--config", "config.yaml", "--database", url], cwd=folder
        )
        gateway = Replica(folder / "gateway", (folder / "tacho.toml").read_text()).start()
        with gateway.process:
            applied = gateway.command("apply", str(folder / "tenants.toml"))
            assert applied.returncode == 0, applied.stderr
            yield {
                "gateway": gateway,
                "folder": folder,
                "printed": printed,
                "postgres": postgres,
                **facts,
            }


def quota(imported, key, user=""):
    headers = {**bearer(f"sk-{key}"), "x-tacho-user": user}
    return HTTP.get(f"{imported['gateway'].base_url}/quota", headers=headers).json()


def remaining(status):
    return [(it["remaining"], it["per"]) for it in status["budgets"]]


def chat(imported, key, **more):
    reply = imported["gateway"].chat({"key": f"sk-{key}"}, max_tokens=20, **more)
    return "ok" if reply.is_success else code(reply)


def test_every_budget_has_what_litellm_had_left_and_resets_when_litellm_would(imported):
    app, member = quota(imported, "app", "customer"), quota(imported, "member")
    assert remaining(app["tenant"]) == [("58.50", "month")]
    assert remaining(app["key"]) == [("369.875", "total")]
    assert remaining(app["key"]["per_model"]["chat"]) == [("5.00", "day")]
    assert app["key"]["per_model"]["chat"]["requests_per_minute"]["limit"] == 50
    assert remaining(app["tenant"]["per_end_user"]) == [("0.70", "day")]
    assert remaining(member["tenant"]["per_end_user"]) == [("1.50", "week")]
    assert remaining(quota(imported, "personal")["tenant"]) == [("12.75", "month")]
    assert remaining(quota(imported, "unlisted")["tenant"]["per_end_user"]) == [("10.00", "month")]
    assert remaining(quota(imported, "stale")["key"]) == [("2.00", "day")]
    assert remaining(quota(imported, "shared")["key"]) == [("12.00", "week")]
    for duration, status in [
        ("30d", app["tenant"]),
        ("7d", member["tenant"]["per_end_user"]),
        ("1d", app["tenant"]["per_end_user"]),
    ]:
        times = [status["budgets"][0]["resets_at"], imported["resets"][duration]]
        assert len({datetime.fromisoformat(time) for time in times}) == 1


def test_the_keys_work_as_they_did(imported):
    working = [
        "app",
        "nearly",
        "member",
        "stale",
        "shared",
        "personal",
        "loose",
        "unlisted",
        "chat-ui",
    ]
    expected = {key: "ok" if key in working else "invalid_api_key" for key in KEYS}
    assert {key: chat(imported, key) for key in KEYS} == expected
    assert [chat(imported, key, model="big") for key in ["app", "personal", "loose"]] == [
        "model_not_allowed",
        "model_not_allowed",
        "ok",
    ]
    assert chat(imported, "chat-ui", user="banned") == "end_user_disabled"
    assert [chat(imported, "nearly") for _ in range(3)][-1] == "insufficient_quota"
    assert float(quota(imported, "nearly")["key"]["budgets"][0]["spent"]) <= 1


def test_what_is_not_carried_over_is_listed_and_no_secret_is_written(imported):
    printed, manifest = imported["printed"], imported["folder"] / "tenants.toml"
    for line in [
        "aliases, metadata.logging",
        "The key orphan, since its team no longer exists",
        "The key management, since it is for LiteLLM's management API",
        "unlisted: tpd_limit",
        "The limits of the member ann@example.com on the key",
        "28 for 14d, becomes 14.00 a week",
        "has spent of its budget for chat",
    ]:
        assert line in printed
    assert "secret-marker" not in printed + manifest.read_text()
    assert imported["gateway"].command("apply", str(manifest)).stdout == "No changes.\n"


def test_a_second_import_replaces_the_first_one_s_spend(imported):
    folder, postgres = imported["folder"], imported["postgres"]

    def total():
        return Decimal(imported["gateway"].get("usage")["data"][0]["cost"])

    before = total()
    postgres.query('UPDATE "LiteLLM_TeamTable" SET spend = spend + 2 WHERE max_budget > 0')
    run(
        [TACHO, "import", "litellm", "-c", "config.yaml", "--database", postgres.url, "--force"],
        cwd=folder,
    )
    assert imported["gateway"].command("apply", str(folder / "tenants.toml")).returncode == 0
    assert total() - before == 2


def test_another_program_s_database_is_refused(imported, tmp_path):
    config, url = imported["folder"] / "config.yaml", imported["postgres"].url_of("template1")
    command = [TACHO, "import", "litellm", "--config", config, "--database", url]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "is it LiteLLM's?" in done.stderr
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
