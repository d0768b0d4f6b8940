"""Runs Phoenix's command. Its gRPC server binds every interface, and no setting changes that."""

# Its packages are in an environment that mypy does not see.
# mypy: disable-error-code="import-not-found, import-untyped"

import os
from typing import Any

import grpc
from phoenix.server.main import main

make_server = grpc.aio.server


def make_server_on_loopback(*arguments: Any, **options: Any) -> Any:
    server = make_server(*arguments, **options)
    bind = server.add_insecure_port
    server.add_insecure_port = lambda _: bind(f"127.0.0.1:{os.environ['PHOENIX_GRPC_PORT']}")
    return server


if __name__ == "__main__":
    grpc.aio.server = make_server_on_loopback
    main()
