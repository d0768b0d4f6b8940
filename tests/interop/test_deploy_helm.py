"""What Helm makes of the chart."""

import json
import tomllib

import pytest
import yaml

from harness.certificates import Authority
from harness.deploy import DEPLOY, ROOT, SECRETS, check, refusal, replaced
from harness.process import run

pytestmark = pytest.mark.full(part="packaging")

CHART = DEPLOY / "helm" / "tacho"
CLUSTER_CONFIG = (ROOT / "config" / "cluster.toml").read_text()
CLUSTER = {"replicas": 3, "config": CLUSTER_CONFIG, "existingSecret": "secrets"}
TLS = '[admin]\ntls = { cert_file = "cert.pem", key_file = "key.pem" }\n'
EVERYTHING = {
    **CLUSTER,
    "config": replaced(CLUSTER_CONFIG, {"[admin]\n": TLS, "# postgres_ca_": "postgres_ca_"}),
    "files": [{"secret": {"name": "certificates"}}],
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "gateway"}],
    "image": {"tag": "1.0", "pullSecrets": [{"name": "registry"}]},
    "persistence": {"storageClass": "fast"},
    "service": {"proxy": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}}},
    "podDisruptionBudget": {"maxUnavailable": "25%"},
    "podMonitor": {"enabled": True, "labels": {"release": "m"}, "tlsConfig": {"serverName": "t"}},
    "prometheusRule": {"enabled": True},
    "podLabels": {"team": "ml"},
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"pool": "gateways"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "high",
}
VALUE_SETS = pytest.mark.parametrize(
    "values", [{}, CLUSTER, EVERYTHING], ids=["defaults", "cluster", "everything"]
)


@pytest.fixture
def helm(tmp_path):
    def command(verb, values, chart=CHART):
        (tmp_path / "values.json").write_text(json.dumps(values))
        return ["helm", *verb.split(), chart, "--values", tmp_path / "values.json"]

    return command


@pytest.fixture
def render(helm):
    """The objects of a release, by kind and name."""

    def objects(values, chart=CHART):
        documents = yaml.safe_load_all(run(helm("template tacho", values, chart)))
        return {f"{it['kind']}/{it['metadata']['name']}": it for it in documents}

    return objects


def pod(release):
    return release["StatefulSet/tacho"]["spec"]["template"]


def container(release):
    (only,) = pod(release)["spec"]["containers"]
    return only


def config(release):
    return release["ConfigMap/tacho"]["data"]["tacho.toml"]


@VALUE_SETS
def test_lint_passes(helm, values):
    assert " 0 chart(s) failed" in run(helm("lint --strict", values))


@VALUE_SETS
def test_tacho_accepts_the_rendered_configuration(render, values, tmp_path):
    authority = Authority(tmp_path / "authority")
    authority.issue(tmp_path / "cert.pem", tmp_path / "key.pem")
    (tmp_path / "ca.pem").write_bytes(authority.cert_file.read_bytes())
    (tmp_path / "tacho.toml").write_text(config(render(values)))

    assert "is valid" in check(tmp_path / "tacho.toml", SECRETS)


@VALUE_SETS
def test_every_selector_and_port_leads_to_the_pods(render, values):
    release = render(values)
    labels, ports = pod(release)["metadata"]["labels"], container(release)["ports"]

    specs = [it["spec"] for it in release.values() if "selector" in it.get("spec", {})]
    for spec in specs:
        assert spec["selector"].get("matchLabels", spec["selector"]).items() <= labels.items()
    targets = {it["targetPort"] for spec in specs for it in spec.get("ports", [])}
    assert targets == {it["name"] for it in ports}
    for port in ports:
        assert f'"0.0.0.0:{port["containerPort"]}"' in (DEPLOY / "Dockerfile").read_text()
    assert f"Service/{release['StatefulSet/tacho']['spec']['serviceName']}" in release


@pytest.mark.parametrize("example", ["cluster", "laptop", "mixed-fleet"])
def test_the_configuration_gains_two_settings_and_loses_nothing(render, example):
    text = (ROOT / "config" / f"{example}.toml").read_text()
    given = tomllib.loads(text)

    rendered = tomllib.loads(config(render({"config": text, "existingSecret": "secrets"})))

    expected = {**given, "first_key": False, "timeouts": {"drain": "600s"}}
    # As text, since in Python 64 equals 64.0.
    assert json.dumps(rendered, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_one_value_sets_the_drain_and_the_grace_period(render):
    release = render({"drainSeconds": 3_000_000, "config": '[timeouts]\nidle = "1m"'})

    assert tomllib.loads(config(release))["timeouts"] == {"drain": "3000000s", "idle": "1m"}
    assert container(release)["lifecycle"] == {"preStop": {"sleep": {"seconds": 10}}}
    assert pod(release)["spec"]["terminationGracePeriodSeconds"] == 10 + 3_000_000 + 30


def test_each_replica_has_a_volume_that_lasts(render):
    release = render(CLUSTER)
    spec = release["StatefulSet/tacho"]["spec"]
    (claim,) = spec["volumeClaimTemplates"]

    mount = {"name": claim["metadata"]["name"], "mountPath": "/var/lib/tacho"}
    assert mount in container(release)["volumeMounts"]
    assert list(spec["persistentVolumeClaimRetentionPolicy"].values()) == ["Retain", "Retain"]
    assert (spec["replicas"], spec["podManagementPolicy"]) == (3, "Parallel")
    assert release["PodDisruptionBudget/tacho"]["spec"]["maxUnavailable"] == 1


def test_the_pod_meets_the_restricted_standard(render):
    release = render({})
    outer, inner = pod(release)["spec"]["securityContext"], container(release)["securityContext"]

    assert (outer["runAsNonRoot"], outer["seccompProfile"]) == (True, {"type": "RuntimeDefault"})
    assert (inner["allowPrivilegeEscalation"], inner["capabilities"]) == (False, {"drop": ["ALL"]})
    assert f"USER {outer['runAsUser']}:{outer['fsGroup']}\n" in (DEPLOY / "Dockerfile").read_text()


def test_probes_and_scrapes_follow_the_admin_listeners_tls(render):
    plain, secured = render(CLUSTER), render(EVERYTHING)
    paths = {"startupProbe": "/healthz", "readinessProbe": "/readyz", "livenessProbe": "/healthz"}

    for release, scheme in [(plain, "HTTP"), (secured, "HTTPS")]:
        for probe, path in paths.items():
            asked = container(release)[probe]["httpGet"]
            assert asked == {"path": path, "port": "admin", "scheme": scheme}
    (endpoint,) = secured["PodMonitor/tacho"]["spec"]["podMetricsEndpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["authorization"]["credentials"]["key"] == "TACHO_ADMIN_READ_TOKEN"


def test_the_users_own_values_reach_the_pod(render):
    release = render(EVERYTHING)
    spec = pod(release)["spec"]

    for field in ("nodeSelector", "tolerations", "priorityClassName"):
        assert spec[field] == EVERYTHING[field]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["volumes"][0]["projected"]["sources"][1:] == EVERYTHING["files"]
    assert container(release)["envFrom"] == [{"secretRef": {"name": "secrets"}}]
    names = [it["name"] for it in container(release)["env"]]
    assert names == ["TACHO_ADMIN_TOKEN", "TACHO_ADMIN_READ_TOKEN", "OTEL_SERVICE_NAME"]


def test_a_new_configuration_replaces_the_pods_and_a_new_size_does_not(render):
    before = pod(render(CLUSTER))

    assert pod(render({**CLUSTER, "replicas": 5})) == before
    assert pod(render({**CLUSTER, "config": replaced(CLUSTER_CONFIG, {"400d": "9d"})})) != before


def test_the_packaged_chart_has_the_projects_rules_and_version(render, tmp_path):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    run(["helm", "package", CHART, "--destination", tmp_path])

    release = render({"prometheusRule": {"enabled": True}}, tmp_path / f"tacho-{version}.tgz")

    rules = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())
    assert release["PrometheusRule/tacho"]["spec"] == rules
    assert container(release)["image"].endswith(f":{version}")


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"replicas": 2}, "needs a [cluster] table"),
        ({**CLUSTER, "existingSecret": ""}, "a cluster needs existingSecret"),
        ({**CLUSTER, "config": '[cluster]\nreplica = "a"'}, "leave cluster.replica out"),
        ({"config": '[timeouts]\ndrain = "1h"'}, "set drainSeconds"),
        ({"config": "listen: 4100"}, "config is not TOML"),
        ({"podMonitor": {"enabled": True}}, "podMonitor needs existingSecret"),
        ({"replicaCount": 3}, "'replicaCount' not allowed"),
        ({"drainSeconds": "10m"}, "want integer"),
    ],
)
def test_values_that_would_not_work_are_refused(helm, values, reason):
    assert reason in refusal(helm("template tacho", values))
