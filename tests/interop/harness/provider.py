"""A real OpenID Connect provider, and the settings with which a gateway signs people in at it."""

from pathlib import Path

from harness.cluster import Replica
from harness.process import Process, free_port

PROGRAM = Path(__file__).parents[1] / "node" / "provider.js"
SETTINGS = """
[admin.oidc]
issuer = "{issuer}"
client_id = "tacho"
client_secret_env = "OIDC_SECRET"
redirect_url = "{redirect}"
roles = [
  {{ group = "platform", role = "admin" }},
  {{ group = "finance", role = "viewer" }},
  {{ group = "leads", role = "tenant_admin", tenants = ["acme"] }},
  {{ group = "staff", role = "member", tenants = ["acme"] }},
]
"""


class Provider(Process):
    """It is on `localhost` and Tacho on `127.0.0.1`, which are two sites."""

    def __init__(self, folder: Path) -> None:
        port, self._admin_listen = free_port(), f"127.0.0.1:{free_port()}"
        self.issuer = f"http://localhost:{port}"
        redirect = f"http://{self._admin_listen}/auth/callback"
        self.settings = SETTINGS.format(issuer=self.issuer, redirect=redirect)
        super().__init__(["node", PROGRAM, str(port), redirect], folder, {})
        self.wait_for("its port", lambda: "listening" in self.output())

    def start_client(self, gateway: Replica) -> Replica:
        """Starts a gateway whose file has `settings`, at the address that sign-in returns to."""
        gateway.admin_listen = self._admin_listen
        gateway.environment["OIDC_SECRET"] = "a secret: with/odd+characters"
        return gateway.start()
