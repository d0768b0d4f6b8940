# shellcheck shell=bash
# Source this after toolchain.sh to install libfaketime, which gives one process a wrong clock.

make_faketime() {
    apt_in "$1" apt-get -qq update
    unpack_debs "$1" libfaketime
}

install_faketime() {
    if command -v apt-get >/dev/null; then
        once faketime "${cache:?}/faketime"
        LIBFAKETIME=$(find "$cache/faketime" -name libfaketimeMT.so.1)
        export LIBFAKETIME
    elif [[ ! -f ${LIBFAKETIME:-} ]]; then
        echo "LIBFAKETIME must name libfaketimeMT.so.1. Install it: there is no apt-get to fetch it." >&2
        exit 1
    fi
}
