# shellcheck shell=bash
# Source this after toolchain.sh to install LangChain. Only `.ci/full` needs it, so its test calls install_langchain.

# It has an environment of its own, since it bounds the versions of the SDKs that the other tests pin.
make_langchain() {
    python3 -m venv --without-pip "$1"
    UV_NATIVE_TLS=1 uv pip install --quiet --python "$1/bin/python" \
        langchain-openai==1.8.11 langchain-cohere==0.6.0 numpy==2.4.6
}

install_langchain() {
    once langchain "${cache:?}/langchain"
}
