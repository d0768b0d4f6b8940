"""Takes OTLP metrics on loopback, decodes them with the official classes, and prints them as JSON.

Usage: collector.py http/protobuf|grpc [CERT_FILE KEY_FILE]

The first line has the port. Each later one has the headers and the message of one export.
"""

# Its packages are in an environment that mypy does not see.
# mypy: disable-error-code="import-not-found, import-untyped"

import gzip
import json
import ssl
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as messages
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as service


def tell(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def take(headers: Iterable[tuple[str, str]], request: Any) -> Any:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    tell(
        headers={name.lower(): value for name, value in headers},
        unknown_bytes=size - request.ByteSize(),
        message=MessageToDict(request),
    )
    return messages.ExportMetricsServiceResponse()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if (self.path, self.headers["content-type"]) != ("/v1/metrics", "application/x-protobuf"):
            self.send_error(404)
            return
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        take(self.headers.items(), messages.ExportMetricsServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.send_header("content-length", "0")
        self.end_headers()


class Servicer:
    def Export(self, request: Any, context: Any) -> Any:
        return take(context.invocation_metadata(), request)


def serve_http(tls_files: list[Path]) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls_files:
        cert_file, key_file = tls_files
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert_file, key_file)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    tell(port=server.server_port)
    server.serve_forever()


def serve_grpc(tls_files: list[Path]) -> None:
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_MetricsServiceServicer_to_server(Servicer(), server)
    if tls_files:
        cert, key = (file.read_bytes() for file in tls_files)
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    tell(port=port)
    server.wait_for_termination()


if __name__ == "__main__":
    serve = {"http/protobuf": serve_http, "grpc": serve_grpc}[sys.argv[1]]
    serve([Path(name) for name in sys.argv[2:]])
