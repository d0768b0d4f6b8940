"""Writes the test vectors in this folder with botocore. Usage: python3 make.py"""

# mypy: disable-error-code="import-not-found,import-untyped"

import base64
import datetime
import json
import struct
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer
from botocore.parsers import EventStreamJSONParser
from botocore.serialize import create_serializer
from botocore.session import Session

SERVICE = Session().get_service_model("bedrock-runtime")
MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2c3"


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def path(model: str, stream: bool) -> str:
    operation = SERVICE.operation_model(
        "InvokeModelWithResponseStream" if stream else "InvokeModel"
    )
    return str(
        create_serializer("rest-json").serialize_to_request({"modelId": model}, operation)[
            "url_path"
        ]
    )


def signed(
    method: str, url: str, service: str, region: str, token: str | None
) -> dict[str, str | None]:
    body = '{"max_tokens":1}' if method == "POST" else ""
    request = AWSRequest(method=method, url=url, data=body.encode())
    with mock.patch(
        "botocore.auth.get_current_datetime", return_value=datetime.datetime(2026, 1, 1)
    ):
        SigV4Auth(
            Credentials("AKIDEXAMPLE", "example-secret-key", token), service, region
        ).add_auth(request)
    vector = {"method": method, "url": url, "region": region, "body": body, "session_token": token}
    return vector | {"authorization": request.headers["Authorization"]}


def frame(headers: dict[str, str], payload: str) -> tuple[str, Any]:
    """A frame in base64, and what botocore reads from it."""
    block = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    data = struct.pack(">II", 16 + len(block) + len(payload.encode()), len(block))
    data += struct.pack(">I", zlib.crc32(data)) + block + payload.encode()
    data += struct.pack(">I", zlib.crc32(data))
    buffer = EventStreamBuffer()
    buffer.add_data(data)
    [message] = buffer
    parsed = EventStreamJSONParser().parse(
        message.to_response_dict(), SERVICE.shape_for("ResponseStream")
    )
    return base64.b64encode(data).decode(), parsed


def chunk(data: str) -> tuple[str, str]:
    headers = {
        ":event-type": "chunk",
        ":content-type": "application/json",
        ":message-type": "event",
    }
    encoded, parsed = frame(
        headers, compact({"bytes": base64.b64encode(data.encode()).decode(), "p": "abcdef"})
    )
    read = parsed["chunk"]["bytes"].decode()
    name = json.loads(read).get("type")
    line = "".join(read.splitlines())
    return encoded, f"event: {name}\ndata: {line}\n\n" if name else ""


def error(headers: dict[str, str], payload: str, error_type: str) -> tuple[str, str]:
    encoded, parsed = frame(headers, payload)
    data = {"type": "error", "error": {"type": error_type, "message": parsed["Error"]["Message"]}}
    return encoded, f"event: error\ndata: {compact(data)}\n\n"


def exception(name: str, error_type: str, **members: int) -> tuple[str, str]:
    headers = {
        ":exception-type": name,
        ":content-type": "application/json",
        ":message-type": "exception",
    }
    return error(headers, compact({"message": 'It "failed".\nTry again.'} | members), error_type)


def write(name: str, rows: list[object]) -> None:
    Path(__file__).with_name(name).write_text(
        "[\n" + ",\n".join(json.dumps(row) for row in rows) + "\n]\n"
    )


runtime = "https://bedrock-runtime.us-east-1.amazonaws.com"
write(
    "paths.json",
    [
        (model, stream, path(model, stream))
        for model, stream in [(MODEL, False), (ARN, True), ("a b?#%;@~_é", False)]
    ],
)
write(
    "sigv4.json",
    [
        signed("POST", runtime + path(MODEL, False), "bedrock", "us-east-1", None),
        signed("POST", runtime + path(ARN, True), "bedrock", "us-east-1", "session/token+=="),
        signed(
            "POST",
            "https://bedrock-mantle.eu-west-1.api.aws/v1/responses",
            "bedrock-mantle",
            "eu-west-1",
            None,
        ),
        signed(
            "GET",
            "http://127.0.0.1:8080/foundation-models?z=a%20b&byProvider=x",
            "bedrock",
            "us-west-2",
            None,
        ),
    ],
)
write(
    "frames.json",
    [
        chunk(
            '{"type":"message_start","message":{"type":"message","usage":{"input_tokens":9,"output_tokens":1}}}'
        ),
        chunk(
            '{"delta":{"type":"text_delta","text":"é\\n😀"},"index":0,"type":"content_block_delta"}'
        ),
        chunk('{\r\n  "type": "content_block_stop",\n  "index": 0\n}\n'),
        chunk('{"amazon-bedrock-trace":{}}'),
        (frame({":event-type": "future", ":message-type": "event"}, "{}")[0], ""),
        chunk(
            '{"type":"message_stop","amazon-bedrock-invocationMetrics":{"inputTokenCount":9,"outputTokenCount":2}}'
        ),
        exception("throttlingException", "rate_limit_error"),
        exception("validationException", "invalid_request_error"),
        exception("serviceUnavailableException", "overloaded_error"),
        exception("modelTimeoutException", "timeout_error"),
        exception("internalServerException", "api_error"),
        exception("modelStreamErrorException", "api_error"),
        exception("modelStreamErrorException", "overloaded_error", originalStatusCode=529),
        error(
            {":message-type": "error", ":error-code": "InternalError", ":error-message": "Failed"},
            "",
            "api_error",
        ),
    ],
)
