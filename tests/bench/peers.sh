# shellcheck shell=bash
# Source this to install the programs that Tacho is measured beside, or by.

bench=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tests/interop/toolchain.sh
source "$bench/../interop/toolchain.sh"

make_nginx() {
    conda_install "$1" nginx=1.30.0
}

install_nginx() {
    once nginx "$cache/nginx"
    export PATH=$cache/nginx/sbin:$PATH
}

make_from_pypi() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --requirement "$bench/requirements/${1##*/}.txt"
}

# Their dependencies clash, so each has an environment of its own, which comes last on the path.
install_from_pypi() {
    once from_pypi "$cache/$1" "$bench/requirements/$1.txt"
    export PATH=$PATH:$cache/$1/bin
}

use_tacho() {
    if [[ ! -f $1 || ! -x $1 ]]; then
        echo "Name a tacho binary, such as target/release/tacho." >&2
        exit 2
    fi
    TACHO_BIN=$(realpath "$1")
    export TACHO_BIN
}
