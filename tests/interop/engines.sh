# shellcheck shell=bash
# Source this after toolchain.sh to install vLLM and SGLang from their makers' wheels, to run on a CPU.

# What the wheels ask for that only a GPU needs, and what serving a small text model never imports.
GPU_ONLY='torch|nvidia|cuda|flashinfer|PyNv|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor|nvtx|sgl-|sglang-kernel|nvshmem'
UNUSED='py-spy|modelscope|datasets|timm|tml-|kernels|outlines==|decord|av='

make_torch() {
    conda_install "$1" python=3.13 pytorch-cpu=2.14.1
}

# Usage: install_wheel FOLDER NAME VERSION [PACKAGE...]
install_wheel() {
    local folder=$1 name=$2 version=$3
    shift 3
    local install=(uv pip install --quiet --python "$folder/bin/python")
    export UV_NATIVE_TLS=1
    uv venv --quiet --system-site-packages --python "${cache:?}/torch/bin/python" "$folder"
    "${install[@]}" --no-deps "$name==$version"
    sed -n 's/^Requires-Dist: //p' "$folder"/lib/python*/site-packages/"$name-$version.dist-info/METADATA" |
        grep -vE "extra ==|^($GPU_ONLY|$UNUSED)" >"$folder/requirements.txt"
    printf '%s\n' torch torchvision triton >"$folder/excluded.txt"
    "${install[@]}" --excludes "$folder/excluded.txt" --requirement "$folder/requirements.txt" "$@"
}

make_vllm() {
    install_wheel "$1" vllm 0.36.0
    local packages=("$1"/lib/python*/site-packages)
    local plugin=${packages[0]}/vllm_plain_torch-0.dist-info
    cp "${interop:?}/engines/vllm_plain_torch.py" "${packages[0]}"
    mkdir "$plugin"
    printf 'Metadata-Version: 2.1\nName: vllm-plain-torch\nVersion: 0\n' >"$plugin/METADATA"
    printf '[vllm.platform_plugins]\nplain_torch = vllm_plain_torch:platform\n' >"$plugin/entry_points.txt"
}

make_sglang() {
    install_wheel "$1" sglang 1.0.1 dill
    # SGLang imports triton, and on a CPU never runs it.
    uv pip install --quiet --python "$1/bin/python" --no-deps triton==3.9.0
}

make_checkpoint() {
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 python -c '
import sys, huggingface_hub
files = ["*.json", "model.safetensors", "merges.txt"]
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=files)
' HuggingFaceTB/SmolLM2-135M-Instruct "$1"
}

install_vllm_and_sglang() {
    once torch "${cache:?}/torch"
    once vllm "$cache/vllm" "$cache/torch/.stamp" "$interop/engines/vllm_plain_torch.py"
    once sglang "$cache/sglang" "$cache/torch/.stamp"
    once checkpoint "$cache/checkpoint"
}
