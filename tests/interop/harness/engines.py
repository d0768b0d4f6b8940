"""llama.cpp, Ollama and the built-in engine, serving the same weights.

The first two compute on one thread. Their threads spin while they wait for each other, so on a busy
machine two are many times slower than one.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx2

from harness.calls import Client
from harness.process import CACHE, PATIENCE_S, Process, answers, free_port, run

MODELS = CACHE / "models"
TACHO = Path(os.environ["TACHO_BIN"])
# With these, the built-in engine finds the models that the set-up downloaded.
HUB_VARIABLES = {
    name: value
    for name, value in os.environ.items()
    if name.startswith(("HF_", "SSL_CERT_")) or name in ("HOME", "XDG_CACHE_HOME")
}
BUILTIN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 2048
SLOTS = 4

MODELFILE = f'''FROM {MODELS / "smol.gguf"}
PARAMETER num_thread 1
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
'''


class Engine(Process):
    kind: str
    model: str
    ready_path = "/v1/models"
    start_patience_s = PATIENCE_S

    def __init__(
        self, command: Sequence[str | Path], folder: Path, env: Mapping[str, str], port: int
    ) -> None:
        super().__init__(command, folder, env)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        ready_url = self.url + self.ready_path
        self.wait_for("the engine answer", lambda: answers(ready_url), self.start_patience_s)
        self.client = Client(f"{self.url}/v1", "unused", self.model)


class Builtin(Engine):
    kind = "builtin"
    model = "any"

    def __init__(
        self, folder: Path, model: str | Path, *flags: str, port: int | None = None
    ) -> None:
        port = port or free_port()
        command: list[str | Path] = [
            TACHO,
            "engine",
            "serve",
            "--model",
            model,
            "--listen",
            f"127.0.0.1:{port}",
        ]
        super().__init__([*command, *flags], folder, HUB_VARIABLES, port)


class LlamaCpp(Engine):
    kind = "llama.cpp"

    def __init__(
        self,
        folder: Path,
        *flags: str | Path,
        model: str = "smol",
        port: int | None = None,
        slots: int = SLOTS,
        context_tokens: int = CONTEXT_TOKENS,
        cache_mib: int = 0,
        program: str | Path = "llama-server",
    ) -> None:
        self.model = model
        port = port or free_port()
        command: list[str | Path] = [
            program,
            *("--model", MODELS / f"{model}.gguf", "--alias", model),
            *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"),
            *("--parallel", str(slots), "--ctx-size", str(slots * context_tokens)),
            *("--threads", "1", "--cache-ram", str(cache_mib), "--fit", "off"),
            *flags,
        ]
        super().__init__(command, folder, {}, port)

    def slots(self) -> list[dict[str, Any]]:
        slots: list[dict[str, Any]] = httpx2.get(f"{self.url}/slots", timeout=PATIENCE_S).json()
        return slots

    def busy_slots(self) -> list[dict[str, Any]]:
        return [slot for slot in self.slots() if slot["is_processing"]]

    def generated_tokens(self, slot_id: int) -> int:
        """The count for the slot's current request or, once it is idle, for its last."""
        count: int = self.slots()[slot_id]["next_token"][0]["n_decoded"]
        return count

    def wait_until_idle(self) -> None:
        self.wait_for("every slot idle", lambda: not self.busy_slots())


class LlamaRouter(Engine):
    """llama.cpp with several models, each of which it loads when it is first asked for."""

    kind = "llama.cpp"

    def __init__(self, folder: Path, contexts: Mapping[str, int]) -> None:
        self.model = next(iter(contexts))
        folder.mkdir(parents=True)
        presets = folder / "presets.ini"
        section = "[{}]\nmodel = {}\nctx-size = {}\n"
        weights = MODELS / "smol.gguf"
        presets.write_text(
            "".join(section.format(name, weights, it) for name, it in contexts.items())
        )
        port = free_port()
        command: list[str | Path] = [
            *("llama-server", "--models-preset", presets, "--metrics", "--parallel", "1"),
            *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"),
            *("--threads", "1", "--fit", "off"),
        ]
        super().__init__(command, folder, {}, port)

    def loaded(self) -> list[str]:
        models = httpx2.get(f"{self.url}/v1/models").json()["data"]
        return [model["id"] for model in models if model["status"]["value"] == "loaded"]


class Ollama(Engine):
    kind = "ollama"
    model = "smol:latest"

    def __init__(self, folder: Path, port: int | None = None) -> None:
        port = port or free_port()
        env = {
            "HOME": str(folder),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
            "OLLAMA_KEEP_ALIVE": "1h",
        }
        super().__init__(["ollama", "serve"], folder, env, port)
        self._folder, self._env = folder, env
        try:
            self.create(self.model)
        except BaseException:
            self.kill()
            raise

    def create(self, name: str, parameters: str = "") -> None:
        (self._folder / "Modelfile").write_text(MODELFILE + parameters)
        run(["ollama", "create", name, "--file", self._folder / "Modelfile"], self._env)

    def remove(self, name: str) -> None:
        run(["ollama", "rm", name], self._env)
