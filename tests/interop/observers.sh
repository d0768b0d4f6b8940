# shellcheck shell=bash
# Source this in place of toolchain.sh to install the readers of Tacho's telemetry too.

# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/toolchain.sh"

# Phoenix brings over a hundred packages, which must not decide the versions of the SDKs' own.
make_observers() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --no-compile --no-deps --requirement "$interop/observers/requirements.txt"
}

# conda-forge's package has no promtool.
make_prometheus() {
    local packages=(prometheus)
    apt_in "$1" apt-get -qq update
    # From Debian 13 on, it is a package of its own.
    if [[ $(apt_in "$1" apt-cache pkgnames promtool) == promtool ]]; then
        packages+=(promtool)
    fi
    unpack_debs "$1" "${packages[@]}"
}

install_observers() {
    if command -v apt-get >/dev/null; then
        once prometheus "$cache/prometheus"
        export PATH=$cache/prometheus/usr/bin:$PATH
    elif ! command -v prometheus >/dev/null || ! command -v promtool >/dev/null; then
        echo "prometheus and promtool must be on PATH. Install them: there is no apt-get to fetch them." >&2
        exit 1
    fi
    once observers "$cache/observers" "$interop/observers/requirements.txt"
}
