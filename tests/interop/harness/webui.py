"""Open WebUI in front of a gateway, and its people, who call it as its own pages do."""

import json
import os
import secrets
import uuid
from pathlib import Path

import httpx2

from harness.calls import Json
from harness.gateway import Gateway
from harness.process import CACHE, PATIENCE_S, Process, answers, free_port, run
from harness.speech import PROGRAMS

INSTALL_PATIENCE_S = 1800
# Both connections list the same models, so one's are told apart by this.
OLLAMA_PREFIX = "ollama"

NO_CALLS_HOME = {
    "OFFLINE_MODE": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "ENABLE_COMMUNITY_SHARING": "false",
    "ENABLE_PIP_INSTALL_FRONTMATTER_REQUIREMENTS": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "true",
    # In place of a model to download. tiktoken, which downloads too, only splits documents.
    "RAG_EMBEDDING_ENGINE": "openai",
    "BYPASS_EMBEDDING_AND_RETRIEVAL": "true",
}


def settings_for(gateway: Gateway) -> dict[str, str]:
    # Each has OpenAI's own address as its default, whatever the first is set to.
    uses = ["", "AUDIO_STT_", "AUDIO_TTS_", "AUDIO_REALTIME_", "RAG_", "IMAGES_", "IMAGES_EDIT_"]
    return {
        **{f"{use}OPENAI_API_BASE_URL": gateway.base_url for use in uses},
        **{f"{use}OPENAI_API_KEY": gateway.key for use in uses},
        "OLLAMA_BASE_URL": gateway.base_url.removesuffix("/v1"),
        "OLLAMA_API_CONFIGS": json.dumps({"0": {"key": gateway.key, "prefix_id": OLLAMA_PREFIX}}),
        "ENABLE_FORWARD_USER_INFO_HEADERS": "true",
        "AUDIO_STT_ENGINE": "openai",
        "AUDIO_STT_MODEL": "whisper",
        "AUDIO_TTS_ENGINE": "openai",
        "AUDIO_TTS_MODEL": "voice",
    }


class OpenWebUi(Process):
    def __init__(self, folder: Path, gateway: Gateway) -> None:
        install = "source toolchain.sh; source webui.sh; install_webui"
        interop = Path(__file__).parent.parent
        run(["bash", "-euo", "pipefail", "-c", install], cwd=interop, patience_s=INSTALL_PATIENCE_S)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        env = {
            **NO_CALLS_HOME,
            **settings_for(gateway),
            # It converts a recording with ffmpeg.
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "DATA_DIR": str(folder),
            "WEBUI_SECRET_KEY": secrets.token_hex(),
            "CORS_ALLOW_ORIGIN": self.url,
            "DEFAULT_USER_ROLE": "user",
            # Otherwise only the administrator sees a new model.
            "BYPASS_MODEL_ACCESS_CONTROL": "true",
        }
        program = CACHE / "webui" / "bin" / "open-webui"
        super().__init__(
            [program, "serve", "--host", "127.0.0.1", "--port", str(port)], folder, env
        )
        self.wait_for("Open WebUI answer", lambda: answers(f"{self.url}/ready"), 3 * PATIENCE_S)

    def open_to_all(self) -> None:
        """The first to sign up is the administrator, who has to let others do so."""
        admin = Person(self, "admin")
        path = "/api/v1/auths/admin/config"
        admin.post(path, {**admin.get(path), "ENABLE_SIGNUP": True})


class Person:
    def __init__(self, webui: OpenWebUi, name: str) -> None:
        self._webui = webui
        self.email = f"{name}-{secrets.token_hex(4)}@example.com"
        self.http = httpx2.Client(base_url=webui.url, timeout=PATIENCE_S)
        form = {"name": name, "email": self.email, "password": secrets.token_hex()}
        self.http.headers["authorization"] = (
            f"Bearer {self.post('/api/v1/auths/signup', form)['token']}"
        )

    def get(self, path: str) -> Json:
        body: Json = self.http.get(path).raise_for_status().json()
        return body

    def post(self, path: str, document: Json) -> Json:
        body: Json = self.http.post(path, json=document).raise_for_status().json()
        return body

    def chat(self, model: str, text: str, **params: object) -> Json:
        """Starts a chat. The reply is made in the background, and this is it as it was saved."""
        reply_id = str(uuid.uuid4())
        request = {
            "model": model,
            "stream": True,
            "params": {"temperature": 0, **params},
            "session_id": secrets.token_hex(),
            "id": reply_id,
            "parent_id": None,
            "user_message": {"id": str(uuid.uuid4()), "role": "user", "content": text},
        }
        chat_id = self.post("/api/chat/completions", request)["chat_id"]

        def finished_reply() -> Json | None:
            reply = self.get(f"/api/v1/chats/{chat_id}")["chat"]["history"]["messages"][reply_id]
            return {**reply, "chat_id": chat_id} if reply.get("done") else None

        return self._webui.wait_for("the end of a reply", finished_reply)

    def dictate(self, webm: bytes) -> httpx2.Response:
        file = ("recording.webm", webm, "audio/webm;codecs=opus")
        return self.http.post("/api/v1/audio/transcriptions", files={"file": file})

    def listen(self, text: str) -> httpx2.Response:
        return self.http.post("/api/v1/audio/speech", json={"input": text, "voice": "alloy"})
