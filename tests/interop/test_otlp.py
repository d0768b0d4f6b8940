"""Phoenix takes the spans, and the official classes decode the metrics, by both transports."""

import json
import secrets
import signal

import openai
import pytest

from harness.certificates import Authority
from harness.gateway import Gateway
from harness.observers import Collector, Phoenix
from harness.requests import STREAM_WITH_USAGE, ask, exactly

pytestmark = pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"], ids=["http", "grpc"])


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    with Phoenix(tmp_path_factory.mktemp("phoenix")) as it:
        yield it


def exporting(engine, tmp_path, **variables):
    env = {f"OTEL_{name}": value for name, value in variables.items()}
    return Gateway(tmp_path / "gateway", engine.model, "--upstream", engine.url, **env)


def test_phoenix_has_the_trace(llama, phoenix, protocol, tmp_path):
    trace_id, caller = secrets.token_hex(16), secrets.token_hex(8)
    request = {**exactly(8), **ask("Describe a marmalade zeppelin."), **STREAM_WITH_USAGE}
    with exporting(
        llama,
        tmp_path,
        EXPORTER_OTLP_ENDPOINT=phoenix.endpoints[protocol],
        EXPORTER_OTLP_PROTOCOL=protocol,
        METRICS_EXPORTER="none",
        BSP_SCHEDULE_DELAY="50",
    ) as gateway:
        headers = {"traceparent": f"00-{trace_id}-{caller}-01"}
        reply = gateway.client.generate(**request, extra_headers=headers)
        receipt = gateway.receipt(reply.request_id)
        spans = {span["name"]: span for span in phoenix.trace(trace_id, spans=2)}

    server, client = spans["POST /v1/chat/completions"], spans["chat smol"]
    assert receipt["trace_id"] == trace_id
    assert (server["parent_id"], client["parent_id"]) == (caller, server["context"]["span_id"])
    assert server["attributes"]["tacho.request_id"] == reply.request_id
    measured = {
        "tacho.tenant": receipt["tenant"],
        "tacho.method": "timings",
        "tacho.ttft_ms": receipt["latency"]["ttft_ms"],
        "tacho.itl_ms": receipt["latency"]["itl_ms"]["mean"],
        "tacho.tokens_per_second": receipt["speed"]["tokens_per_second"],
    }
    for span in (server, client):
        assert {name: span["attributes"][name] for name in measured} == measured
    for kind in ("input", "output"):
        assert client["attributes"][f"gen_ai.usage.{kind}_tokens"] == receipt["tokens"][kind]
    for private in ("marmalade", gateway.key, gateway.admin_token):
        assert private not in json.dumps(spans)


def metrics_of(export):
    (resource,) = export["message"]["resourceMetrics"]
    (scope,) = resource["scopeMetrics"]
    return {it["name"]: it.get("sum") or it["histogram"] for it in scope["metrics"]}


def total(exports, name, field, token_type=None):
    def is_wanted(point):
        labels = {it["key"]: it["value"]["stringValue"] for it in point["attributes"]}
        return labels.get("gen_ai.token.type") == token_type

    found = (metrics_of(export).get(name, {"dataPoints": []}) for export in exports)
    return sum(
        float(point[field]) for it in found for point in it["dataPoints"] if is_wanted(point)
    )


def assert_totals(exports, receipts):
    assert total(exports, "tacho.requests", "asInt") == len(receipts)
    assert total(exports, "tacho.refusals", "asInt") == 1
    for kind in ("input", "output"):
        tokens = sum(it["tokens"][kind] for it in receipts)
        assert total(exports, "tacho.tokens", "asInt", kind) == tokens
        assert total(exports, "gen_ai.client.token.usage", "sum", kind) == tokens
    latencies = [it["latency"] for it in receipts]
    for name, samples in {
        "gen_ai.server.time_to_first_token": [it["ttft_ms"] for it in latencies],
        "gen_ai.server.time_per_output_token": [it["itl_ms"]["mean"] for it in latencies],
        "gen_ai.server.request.duration": [it["total_ms"] for it in latencies],
    }.items():
        assert total(exports, name, "count") == len(receipts)
        assert total(exports, name, "sum") == pytest.approx(sum(samples) / 1000)


def exports_and_receipts(llama, collector, tmp_path, **variables):
    """Sends a refusal and two requests, with an export between those."""
    with exporting(
        llama,
        tmp_path,
        EXPORTER_OTLP_ENDPOINT=collector.url,
        TRACES_EXPORTER="none",
        METRIC_EXPORT_INTERVAL="100",
        **variables,
    ) as gateway:

        def has_counted(requests):
            exports = collector.exports()
            is_delta = "EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE" in variables
            return (
                total(exports if is_delta else exports[-1:], "tacho.requests", "asInt") >= requests
            )

        with pytest.raises(openai.AuthenticationError):
            gateway.client.sdk.with_options(api_key="wrong").completions.create(model="", prompt="")
        for number, mode in enumerate(({}, STREAM_WITH_USAGE), start=1):
            gateway.client.generate(**exactly(6 * number), **mode)
            gateway.wait_for("an export", lambda number=number: has_counted(number))
        receipts = gateway.receipts()
        gateway.send(signal.SIGTERM)
        assert gateway.wait_for_exit() == 0
    exports = collector.exports()
    assert {export["unknown_bytes"] for export in exports} == {0}
    return exports, receipts


def temporalities(exports):
    return {
        it["aggregationTemporality"] for export in exports for it in metrics_of(export).values()
    }


def test_metrics_equal_the_receipts(llama, protocol, tmp_path):
    with Collector(tmp_path / "collector", protocol) as collector:
        exports, receipts = exports_and_receipts(
            llama, collector, tmp_path, EXPORTER_OTLP_PROTOCOL=protocol
        )

    assert temporalities(exports) == {"AGGREGATION_TEMPORALITY_CUMULATIVE"}
    assert_totals(exports[-1:], receipts)


def test_deltas_with_gzip_and_headers_over_tls(llama, protocol, tmp_path):
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    Authority(tmp_path / "authority").issue(*files)
    with Collector(tmp_path / "collector", protocol, *files) as collector:
        exports, receipts = exports_and_receipts(
            llama,
            collector,
            tmp_path,
            EXPORTER_OTLP_PROTOCOL=protocol,
            EXPORTER_OTLP_CERTIFICATE=str(tmp_path / "authority" / "cert.pem"),
            EXPORTER_OTLP_COMPRESSION="gzip",
            EXPORTER_OTLP_HEADERS="authorization=Bearer%20a%2Cb,x-team=search",
            EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="delta",
        )

    for headers in (export["headers"] for export in exports):
        assert (headers["authorization"], headers["x-team"]) == ("Bearer a,b", "search")
        # grpcio undoes the compression, and does not show its header.
        assert protocol == "grpc" or headers["content-encoding"] == "gzip"
    assert temporalities(exports) == {"AGGREGATION_TEMPORALITY_DELTA"}
    assert_totals(exports, receipts)
