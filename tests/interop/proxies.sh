# shellcheck shell=bash
# Source this after toolchain.sh to install outbound proxies, which conda-forge lacks, and socat to give them TLS.

make_proxies() {
    apt_in "$1" apt-get -qq update
    unpack_debs "$1" tinyproxy-bin microsocks
}

make_socat() {
    conda_install "$1" socat=1.8.1.3
}

install_proxies() {
    once socat "${cache:?}/socat"
    export PATH=$PATH:$cache/socat/bin
    if command -v apt-get >/dev/null; then
        once proxies "$cache/proxies"
        export PATH=$cache/proxies/usr/bin:$PATH
    elif ! command -v tinyproxy >/dev/null || ! command -v microsocks >/dev/null; then
        echo "tinyproxy and microsocks must be on PATH. Install them: there is no apt-get to fetch them." >&2
        exit 1
    fi
}
