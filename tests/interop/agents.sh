# shellcheck shell=bash
# Source this after toolchain.sh to install Claude Code and Codex.

make_agents() {
    mkdir "$1"
    cp "${interop:?}"/agents/{package.json,package-lock.json} "$1"
    (cd "$1" && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier)
    # Claude Code's install script only links the program of this platform's package into place.
    node "$1/node_modules/@anthropic-ai/claude-code/install.cjs"
}

install_agents() {
    once agents "${cache:?}/agents" "$interop"/agents/package{,-lock}.json
    export PATH=$PATH:$cache/agents/node_modules/.bin
}
