"""A private certificate authority, made with the `openssl` command."""

import ssl
from pathlib import Path

from harness.process import run

NEW = [
    *("openssl", "req", "-x509", "-days", "2", "-nodes"),
    *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
]


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.cert_file, self._key = folder / "cert.pem", folder / "key.pem"
        about = ["-subj", f"/CN={folder.name}", "-addext", "keyUsage=critical,keyCertSign"]
        run([*NEW, *about, "-out", self.cert_file, "-keyout", self._key])

    def issue(self, cert_file: Path, key_file: Path) -> None:
        """Writes a server's certificate for the loopback address."""
        about = [
            *("-subj", "/CN=gateway"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-addext", "basicConstraints=critical,CA:FALSE"),
        ]
        signer: list[str | Path] = ["-CA", self.cert_file, "-CAkey", self._key]
        run([*NEW, *about, *signer, "-out", cert_file, "-keyout", key_file])

    def trust(self) -> ssl.SSLContext:
        """Trusts this authority and no other."""
        return ssl.create_default_context(cafile=self.cert_file)
