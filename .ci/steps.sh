# shellcheck shell=bash
# How the scripts beside this one run and report their steps.

step() {
    printf '\n==> %s (at %d s)\n' "$*" "$SECONDS"
    "$@"
}

# Usage: beside COMMAND...
# Starts a check that `step finish` waits for. One runs at a time.
beside() {
    # Job control gives it a process group, so that its children can be ended with it.
    set -m
    "$@" </dev/null &
    background=$!
    set +m
    trap 'kill -- "-$background" 2>/dev/null || true' EXIT
}

finish() {
    wait "$background"
    trap - EXIT
}
