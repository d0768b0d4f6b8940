# shellcheck shell=bash
# Source this after toolchain.sh to install the cluster's two stores.

make_stores() {
    conda_install "$1" postgresql=18 valkey-server=9
}

install_stores() {
    once stores "${cache:?}/stores"
    export PATH=$cache/stores/bin:$PATH
}
