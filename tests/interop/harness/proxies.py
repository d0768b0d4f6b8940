"""Real servers that can stand between the gateway and an engine. Each is on loopback."""

import grp
import os
import pwd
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


class Socat(Listening):
    """Ends TLS in front of a proxy, with a certificate from `authority`."""

    def __init__(self, proxy: Listening, folder: Path, authority: Authority) -> None:
        self.port = free_port()
        folder.mkdir()
        authority.issue(folder / "cert.pem", folder / "key.pem")
        tls = f"cert={folder}/cert.pem,key={folder}/key.pem,verify=0"
        listen = f"OPENSSL-LISTEN:{self.port},bind=127.0.0.1,fork,{tls}"
        super().__init__(["socat", listen, f"TCP:127.0.0.1:{proxy.port}"], folder, {})
        self.wait_until_listening()


class Nginx(Listening):
    """Offers HTTP/2 and HTTP/1.1 over TLS in front of an engine, as the hosted APIs do."""

    def __init__(self, url: str, folder: Path, authority: Authority, directives: str) -> None:
        self.port = free_port()
        folder.mkdir()
        authority.issue(folder / "cert.pem", folder / "key.pem")
        self._requests = folder / "requests.log"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = folder / "nginx.conf"
        # Started by root with no `user`, nginx looks up a group that Debian lacks.
        config.write_text(f"""
            user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                log_format short '$request $connection'; access_log requests.log short;
                server {{
                    listen 127.0.0.1:{self.port} ssl; http2 on; {directives}
                    ssl_certificate cert.pem; ssl_certificate_key key.pem;
                    location / {{ proxy_pass {url.removesuffix("/v1")}; proxy_buffering off; }}
                }}
            }}""")
        super().__init__(["nginx", "-e", "stderr", "-p", folder, "-c", config], folder, {})
        self.wait_until_listening()

    def chats(self, count: int) -> list[tuple[str, str]]:
        """The version of HTTP and the connection's number of each chat, once `count` have ended."""

        def ended() -> list[tuple[str, str]] | None:
            lines = [line.split() for line in self._requests.read_text().splitlines()]
            chats = [(line[2], line[3]) for line in lines if line[1].endswith("/chat/completions")]
            return chats if len(chats) >= count else None

        return self.wait_for(f"{count} chats", ended)
