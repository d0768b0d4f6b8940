# shellcheck shell=bash
# Source this after toolchain.sh to install the two calculators that Tacho's costs are compared with, and the
# migrations of LiteLLM's database.

# LiteLLM pins its own version of OpenAI's SDK, so it has an environment of its own.
make_calculators() {
    python3 -m venv "$1"
    uv pip install --quiet --python "$1/bin/python" --requirement "${interop:?}/calculators/requirements.txt"
}

install_calculators() {
    once calculators "${cache:?}/calculators" "$interop/calculators/requirements.txt"
}
