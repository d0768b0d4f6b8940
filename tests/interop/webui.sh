# shellcheck shell=bash
# Source this after toolchain.sh to install Open WebUI. Only `.ci/full` needs it, so its tests call install_webui.

# Open WebUI runs on Python 3.11 and 3.12 only. What is left out serves its local models, and would bring PyTorch.
make_webui() {
    conda_install "$1" python=3.12
    printf '%s\n' torch sentence-transformers accelerate >"$1/excluded.txt"
    UV_NATIVE_TLS=1 uv pip install --quiet --python "$1/bin/python" --excludes "$1/excluded.txt" open-webui==0.12.4
}

install_webui() {
    once webui "${cache:?}/webui"
}
