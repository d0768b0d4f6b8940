# shellcheck shell=bash
# Source this to install the engines, SDKs, linters and models.
# A step runs again only when its recipe or its inputs change.

interop=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$interop/../.." && pwd)
mkdir -p "${TACHO_INTEROP_CACHE:=$root/target/interop}"
cache=$(cd "$TACHO_INTEROP_CACHE" && pwd -P)
export TACHO_INTEROP_CACHE=$cache
export PATH=$cache/venv/bin:$cache/conda/bin:$cache/ollama/bin:$PATH

# Usage: once NAME FOLDER INPUT...
# Runs make_NAME to fill FOLDER. The stamp is written last, so an interrupted step starts over.
# The lock lets scripts that run side by side ask for the same step.
once() (
    local name=$1 folder=$2 digest
    shift 2
    exec 9>"$cache/${folder##*/}.lock"
    flock 9
    digest=$({ declare -f "make_$name"; echo "$folder"; cat /dev/null "$@"; } | sha256sum)
    if [[ -f $folder/.stamp && $(<"$folder/.stamp") == "$digest" ]]; then
        return
    fi
    echo "Making $folder" >&2
    rm -rf "$folder"
    "make_$name" "$folder"
    echo "$digest" >"$folder/.stamp"
)

conda_install() {
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not on PATH. Install it: the engines and Node come from conda-forge." >&2
        exit 1
    fi
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# Usage: apt_in FOLDER COMMAND ARGUMENT...
# Runs apt-get or apt-cache on lists of our own, so that it needs no root and leaves the system as it was.
apt_in() {
    local folder=$1 command=$2
    shift 2
    mkdir -p "$folder/apt/lists/partial"
    (cd "$folder/apt" &&
        "$command" -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::Cache=$folder/apt" \
            -o "APT::Sandbox::User=$(id -un)" "$@")
}

# Usage: unpack_debs FOLDER PACKAGE...
# Debian's packages are only unpacked, since installing one may start a service. `apt-get update` comes first.
unpack_debs() {
    local folder=$1 file
    shift
    apt_in "$folder" apt-get -qq download "$@"
    for file in "$folder"/apt/*.deb; do
        dpkg --extract "$file" "$folder"
    done
    rm -r "$folder/apt"
}

make_conda() {
    conda_install "$1" 'llama.cpp=9222=cpu*' nodejs=22 shellcheck=0.11.0
}

# In one prefix with llama.cpp, Ollama loads that package's ggml and crashes.
make_ollama() {
    conda_install "$1" 'ollama=0.24.0=cpu*'
}

make_venv() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --requirement "$interop/requirements.txt"
}

make_node_modules() {
    (cd "$interop" && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier)
}

make_models() {
    mkdir "$1"
    export HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1
    python "$interop/models/hf_to_gguf.py" HuggingFaceTB/SmolLM2-135M-Instruct "$1/smol-f16.gguf"
    # Only the rows of ffn_down are long enough for the K formats, so each gets a third of those.
    local mixed=(--tensor-type 'blk\.[0-9]\.ffn_down=q4_k' --tensor-type 'blk\.1[0-9]\.ffn_down=q5_k'
        --tensor-type 'blk\.2[0-9]\.ffn_down=q6_k' --tensor-type attn_q=q4_1 --tensor-type attn_v=q5_1)
    local low=(--tensor-type 'blk\.[0-9]\.ffn_down=iq4_xs' --tensor-type 'blk\.1[0-9]\.ffn_down=q3_k'
        --tensor-type 'blk\.2[0-4]\.ffn_down=q2_k' --tensor-type attn_q=iq4_nl --tensor-type attn_output=mxfp4)
    if ! {
        llama-quantize "$1/smol-f16.gguf" "$1/smol.gguf" Q8_0 &&
            llama-quantize "$1/smol-f16.gguf" "$1/smol-q4_0.gguf" Q4_0 &&
            llama-quantize "${low[@]}" "$1/smol-f16.gguf" "$1/smol-low.gguf" Q5_0 &&
            llama-quantize "${mixed[@]}" "$1/smol-f16.gguf" "$1/smol-mixed.gguf" Q5_0
    } >"$1/quantize.log" 2>&1; then
        cat "$1/quantize.log" >&2
        exit 1
    fi
    rm "$1/smol-f16.gguf"
    python "$interop/models/reranker_to_gguf.py" cross-encoder/ms-marco-MiniLM-L6-v2 "$1/reranker.gguf"
}

install_tools() {
    once conda "$cache/conda"
    once venv "$cache/venv" "$interop/requirements.txt"
    # Node finds a module's imports only in the folders above it, so these cannot be in the cache.
    once node_modules "$interop/node_modules" "$interop/package.json" "$interop/package-lock.json"
}

install_ollama_and_models() {
    once ollama "$cache/ollama"
    once models "$cache/models" "$interop"/models/*.py "$cache/conda/.stamp"
}

# conda-forge has no Chromium, so this one step changes the system, and only if there is no browser.
install_browser() {
    local names=(chromium-headless-shell chromium chromium-browser google-chrome) found
    found=${TACHO_CHROMIUM:-$(command -v "${names[@]}" || true)}
    if [[ -z $found ]]; then
        if [[ $EUID -ne 0 ]] || ! command -v apt-get >/dev/null; then
            echo "The dashboard's tests need Chromium. Install it, or name it in TACHO_CHROMIUM." >&2
            exit 1
        fi
        echo "Installing ${names[0]}" >&2
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${names[0]}" >/dev/null
        found=$(command -v "${names[0]}")
    fi
    export TACHO_CHROMIUM=${found%%$'\n'*}
}
