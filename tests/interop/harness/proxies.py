"""Real servers that can stand between the gateway and an engine. Each is on loopback."""

import grp
import os
import pwd
import shutil
import socket
from pathlib import Path

from harness.certificates import Authority
from harness.process import Process, free_port

USER, PASSWORD = "tacho", "proxy-password"


class Listening(Process):
    port: int

    def wait_until_listening(self) -> None:
        def accepts() -> bool:
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", self.port)) == 0

        self.wait_for("an open port", accepts)


class Tinyproxy(Listening):
    """An HTTP proxy, which forwards plain requests and tunnels others by CONNECT."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        folder.mkdir()
        config = folder / "tinyproxy.conf"
        config.write_text(
            f"Listen 127.0.0.1\nPort {self.port}\nBasicAuth {USER} {PASSWORD}\nLogLevel Connect\n"
        )
        super().__init__(["tinyproxy", "-d", "-c", config], folder, {})
        self.wait_until_listening()


class Microsocks(Listening):
    """A SOCKS5 proxy."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        address = ["-i", "127.0.0.1", "-p", str(self.port)]
        super().__init__(["microsocks", *address, "-u", USER, "-P", PASSWORD], folder, {})
        self.wait_until_listening()


class Nginx(Listening):
    """Ends TLS on a port of its own, with a certificate from `authority`."""

    def __init__(self, folder: Path, authority: Authority, context: str, directives: str) -> None:
        self.port = free_port()
        folder.mkdir()
        authority.issue(folder / "cert.pem", folder / "key.pem")
        self._requests = folder / "requests.log"
        tls = f"listen 127.0.0.1:{self.port} ssl; ssl_certificate cert.pem;"
        server = f"server {{ {tls} ssl_certificate_key key.pem; {directives} }}"
        config = folder / "nginx.conf"
        # Started by root, nginx looks up a default group that Debian lacks.
        user = f"user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
        main = f"{user} daemon off; master_process off; pid nginx.pid;"
        config.write_text(f"{main}\n{context.format(server)}\nevents {{}}")
        super().__init__(["nginx", "-e", "stderr", "-p", folder, "-c", config], folder, {})
        self.wait_until_listening()

    @classmethod
    def before_engine(cls, url: str, folder: Path, authority: Authority, extra: str) -> "Nginx":
        """Offers HTTP/2 and HTTP/1.1, as the hosted APIs do."""
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        log = "log_format short '$request $connection'; access_log requests.log short;"
        location = f"location / {{ proxy_pass {url.removesuffix('/v1')}; proxy_buffering off; }}"
        context = f"http {{{{ {paths} {log} {{}} }}}}"
        return cls(folder, authority, context, f"http2 on; {extra} {location}")

    @classmethod
    def before_proxy(cls, proxy: Listening, folder: Path, authority: Authority) -> "Nginx":
        prefix = Path(shutil.which("nginx") or "nginx").resolve().parents[1]
        context = f"load_module {prefix}/lib/nginx/modules/ngx_stream_module.so; "
        context += "stream {{ {} }}"
        return cls(folder, authority, context, f"proxy_pass 127.0.0.1:{proxy.port};")

    def chats(self, count: int) -> list[tuple[str, str]]:
        """The version of HTTP and the connection's number of each chat, once `count` have ended."""

        def ended() -> list[tuple[str, str]] | None:
            lines = [line.split() for line in self._requests.read_text().splitlines()]
            chats = [(line[2], line[3]) for line in lines if line[1].endswith("/chat/completions")]
            return chats if len(chats) >= count else None

        return self.wait_for(f"{count} chats", ended)
