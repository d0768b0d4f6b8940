# shellcheck shell=bash
# Source this after observers.sh to install the programs that read the files in deploy/.

make_deployers() {
    conda_install "$1" kubernetes-helm=4.2.0 docker-compose=5.5.1 nginx=1.30.0
    # Only these go on PATH, since the prefix also has its own openssl and the like.
    mkdir "$1/programs"
    ln -s "$1"/{bin/helm,bin/docker-compose,sbin/nginx} "$1/programs"
}

# systemd-analyze would look in the system for its libraries and units, so a script points it here.
make_systemd() {
    local libraries
    apt_in "$1" apt-get -qq update
    # Those of its libraries that a system without it may lack.
    mapfile -t libraries < <(apt_in "$1" apt-cache depends --important libsystemd-shared |
        awk '$2 ~ /^lib/ && $2 != "libc6" { print $2 }')
    unpack_debs "$1" systemd libsystemd-shared "${libraries[@]}"
    mkdir "$1/wrapper"
    cat >"$1/wrapper/systemd-analyze" <<END
#!/bin/sh
LD_LIBRARY_PATH='$(find "$1" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)' \\
    SYSTEMD_UNIT_PATH='$1/lib/systemd/system:$1/usr/lib/systemd/system' \\
    exec '$1/usr/bin/systemd-analyze' "\$@"
END
    chmod +x "$1/wrapper/systemd-analyze"
}

install_deployers() {
    once deployers "${cache:?}/deployers"
    export PATH=$cache/deployers/programs:$PATH
    if command -v systemd-analyze >/dev/null; then
        return
    elif ! command -v apt-get >/dev/null; then
        echo "systemd-analyze must be on PATH. Install it: there is no apt-get to fetch it." >&2
        exit 1
    fi
    once systemd "$cache/systemd"
    export PATH=$PATH:$cache/systemd/wrapper
}
