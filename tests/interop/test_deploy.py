"""The Dockerfile and the systemd unit, as far as they can be checked with nothing to run them."""

import json
import re
import shlex
import shutil
import tomllib

import pytest

from harness.deploy import DEPLOY, ROOT, TINY_MODEL, check, refusal, replaced, seconds
from harness.engines import TACHO
from harness.gateway import banner_field
from harness.process import Process, run

pytestmark = pytest.mark.full(part="packaging")

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
UNIT = (DEPLOY / "systemd" / "tacho.service").read_text()
WORKSPACE = tomllib.loads((ROOT / "Cargo.toml").read_text())


def test_the_image_is_given_all_that_the_binary_is_built_from():
    given = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    patches = [it["path"] for it in WORKSPACE["patch"]["crates-io"].values()]
    crates = [ROOT / it for it in WORKSPACE["workspace"]["members"] + patches]
    included = []
    for source in (it for crate in crates for it in crate.glob("src/**/*.rs")):
        if not {"tests", "tests.rs"} & set(source.relative_to(ROOT).parts):
            code = source.read_text().partition("#[cfg(test)]\nmod tests {")[0]
            names = re.findall(r'include_(?:str|bytes)!\((?:concat!\()?"(.*?)"', code)
            included += [(source.parent / name).resolve() for name in names]

    assert ROOT / "kernels" / "cuda" in included
    assert {it.relative_to(ROOT).parts[0] for it in crates + included} <= given
    assert f"FROM rust:{WORKSPACE['workspace']['package']['rust-version']}." in DOCKERFILE


def test_the_images_health_check_follows_its_entrypoint(tmp_path):
    def command(instruction):
        program, *words = json.loads(re.search(rf"^{instruction} .*?(\[.*)", DOCKERFILE, re.M)[1])
        assert program == "tacho"
        return [TACHO, *(re.sub(r"^0\.0\.0\.0:410[01]$", "127.0.0.1:0", it) for it in words)]

    data, health_check = tmp_path / "data", command("HEALTHCHECK")
    env = {"TACHO_DATA_DIR": str(data)}
    with Process([*command("ENTRYPOINT"), "--model", TINY_MODEL], tmp_path, env) as container:
        banner_field(container, "Admin API")

        assert re.search(r"\bup\b", run(health_check, env))
    assert "no gateway answers" in refusal([*health_check, "--data-dir", data])


@pytest.fixture(params=["plain", "cuda"])
def unit(request, tmp_path):
    """Installed in a folder, with a binary that exists."""
    file = tmp_path / "tacho.service"
    file.write_text(replaced(UNIT, {"/usr/local/bin/tacho": shlex.quote(str(TACHO))}))
    if request.param == "cuda":
        (tmp_path / "tacho.service.d").mkdir()
        shutil.copy(DEPLOY / "systemd" / "cuda.conf", tmp_path / "tacho.service.d")
    return file


def test_systemd_finds_no_fault_in_the_unit(unit):
    # A directive that it does not know is only a warning, on standard error.
    said = run(["sh", "-c", 'systemd-analyze verify "$0" 2>&1', unit])

    assert "tacho.service" not in said


def test_systemd_rates_the_unit_as_hardened(unit):
    report = run(["systemd-analyze", "security", "--offline=true", unit])

    exposure = re.search(r"exposure level for tacho.service: (\S+)", report)[1]
    print(f"exposure: {exposure} of 10")
    assert float(exposure) < 2.5


def test_the_packages_configuration_suits_the_unit():
    file = DEPLOY / "debian" / "tacho.toml"
    config = tomllib.loads(file.read_text())
    unit = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.MULTILINE))

    assert "is valid" in check(file, {})
    assert config["data_dir"] == f"/var/lib/{unit['StateDirectory']}"
    assert seconds(config["timeouts"]["drain"]) + 30 <= seconds(unit["TimeoutStopSec"])
