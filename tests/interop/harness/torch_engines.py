"""vLLM and SGLang, from their makers' wheels, on a CPU. `engines/README.md` says what is theirs."""

from pathlib import Path

from harness.engines import CONTEXT_TOKENS, Engine
from harness.process import CACHE, free_port

SUPPORT = Path(__file__).parents[1] / "engines"
CHECKPOINT = CACHE / "checkpoint"

# Loopback only, no calls home, and one thread.
LOCAL_AND_QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
}


class TorchEngine(Engine):
    model = "smol"
    ready_path = "/health"
    # Importing torch and the engine takes minutes on a busy machine.
    start_patience_s = 600


class Vllm(TorchEngine):
    kind = "vllm"

    def __init__(self, folder: Path, *flags: str | Path, port: int | None = None) -> None:
        port = port or free_port()
        command: list[str | Path] = [
            *(CACHE / "vllm/bin/vllm", "serve", CHECKPOINT, "--served-model-name", self.model),
            *("--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"),
            *("--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'),
            *("--max-model-len", str(CONTEXT_TOKENS), "--max-num-seqs", "8"),
            *("--block-size", "32", "--kv-cache-memory-bytes", "500000000"),
            *("--chat-template", SUPPORT / "tools.jinja"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            *("--enable-prompt-tokens-details", "--enable-per-request-metrics"),
            *flags,
        ]
        env = {
            **LOCAL_AND_QUIET,
            # Given its address, it does not look for one by connecting to a public host.
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        super().__init__(command, folder, env, port)


class Sglang(TorchEngine):
    kind = "sglang"

    def __init__(self, folder: Path) -> None:
        port = free_port()
        command: list[str | Path] = [
            *(CACHE / "sglang/bin/python", SUPPORT / "sglang_plain_torch.py", "serve"),
            *("--model-path", CHECKPOINT, "--served-model-name", self.model),
            *("--host", "127.0.0.1", "--port", str(port), "--nccl-port", str(free_port())),
            *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
            *("--sampling-backend", "pytorch", "--disable-overlap-schedule", "--sleep-on-idle"),
            *("--context-length", str(CONTEXT_TOKENS), "--max-total-tokens", "8192"),
            *("--max-running-requests", "8", "--chat-template", SUPPORT / "tools.jinja"),
            *("--tool-call-parser", "qwen", "--enable-metrics", "--enable-cache-report"),
        ]
        env = {
            **LOCAL_AND_QUIET,
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_USE_CPU_ENGINE": "1",
            # A file, because torch's TCP store listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
        }
        super().__init__(command, folder, env, port)
