#!/usr/bin/env bash
# From a new Debian machine to Python running in a sandbox.
#
# Usage: scripts/quickstart.sh [--debian-runsc]
#
#   --debian-runsc  take gVisor from Debian's packages rather than from its own releases
#
# Installs Rust, gVisor and mmdebstrap if they are missing, puts cryobox in /usr/local/bin, and
# builds the python image. Run it as root, or as a user who may use sudo.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

CONFIG=/etc/cryobox/config.toml

case ${1-} in
    '') runsc=upstream ;;
    --debian-runsc) runsc=debian ;;
    -h | --help) exec sed -n '2,/^set/s/^# \?//p' "$0" ;;
    *) die "unknown option '$1'; see --help" ;;
esac

# The daemon runs as root, so an ordinary user reaches it through a group: their own, if they have one.
admit_user() {
    local user=${SUDO_USER:-$(id -un)} group
    [[ $user != root && ! -e $CONFIG && -z ${CRYOBOX_STATE_DIR-}${CRYOBOX_CONFIG-} ]] || return 0
    group=$(id -gn "$user")
    if [[ $group != "$user" ]]; then
        say "To use cryobox without sudo, set socket_group in $CONFIG to a group of yours"
        return
    fi
    say "Letting the group $group use the daemon, in $CONFIG"
    echo "socket_group = \"$group\"" | as_root install -D -m 644 /dev/stdin "$CONFIG"
}

json_escape() {
    local text=${1//\\/\\\\}
    echo "${text//\"/\\\"}"
}

client_config() {
    local name settings=''
    for name in CRYOBOX_STATE_DIR CRYOBOX_CONFIG CRYOBOX_RUNSC; do
        [[ -z ${!name-} ]] || settings+="${settings:+, }\"$name\": \"$(json_escape "$(realpath -s "${!name}")")\""
    done
    cat <<JSON
{
  "mcpServers": {
    "cryobox": { "command": "$CRYOBOX", "args": ["mcp"]${settings:+, \"env\": { $settings \}} }
  }
}
JSON
}

ensure_rust
ensure_runsc "$runsc"
build
as_root install -m 755 "$CRYOBOX" /usr/local/bin/cryobox
CRYOBOX=/usr/local/bin/cryobox
admit_user
"$REPO/scripts/fetch-images.sh" python

say "Running Python in a sandbox"
as_root "$CRYOBOX" run -c 'import platform, numpy
print(f"Hello from Python {platform.python_version()} in gVisor: 6 x 7 = {numpy.prod([6, 7])}")'

say "Ready. Paste this into your MCP client's configuration:"
client_config
