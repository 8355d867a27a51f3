#!/usr/bin/env bash
# Gets gVisor and a first image, boots a sandbox, and prints the configuration for an MCP client.
# `cryobox setup` runs this.
#
# Usage: scripts/setup.sh [--debian-runsc] [--rebuild] [IMAGE...]
#
#   --debian-runsc  keep the runsc that is installed, or take Debian's, rather than gVisor's release
#
# The other arguments are those of fetch-images.sh. CRYOBOX names the program.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

runsc=upstream images=()
for argument in "$@"; do
    case $argument in
        --debian-runsc) runsc=debian ;;
        -h | --help) usage ;;
        *) images+=("$argument") ;;
    esac
done

json_escape() {
    local text=${1//\\/\\\\}
    echo "${text//\"/\\\"}"
}

# MCP clients pass on almost no environment, so whatever leads to this daemon must be spelled out.
client_config() {
    local name value settings=''
    for name in CRYOBOX_STATE_DIR CRYOBOX_CONFIG CRYOBOX_RUNSC XDG_STATE_HOME XDG_CONFIG_HOME; do
        value=${!name-}
        [[ -n $value ]] || continue
        [[ $name == CRYOBOX_RUNSC && $value != */* ]] || value=$(realpath -ms "$value")
        settings+="${settings:+, }\"$name\": \"$(json_escape "$value")\""
    done
    cat <<JSON
{
  "mcpServers": {
    "cryobox": { "command": "$(json_escape "$CRYOBOX")", "args": ["mcp"]${settings:+, \"env\": { $settings \}} }
  }
}
JSON
}

find_program
earlier=$(command -v runsc || true)
ensure_runsc "$runsc"
if [[ -n $earlier && $earlier != "$(command -v runsc)" ]]; then
    say "Stopping the daemon, if it runs, so that new sandboxes get the new runsc"
    as_daemons_user "$CRYOBOX" stop >&2
fi
if [[ $("$CRYOBOX" daemon-uid) != 0 ]]; then
    ensure_apparmor_profile "$CRYOBOX"
fi
bash "$REPO/scripts/fetch-images.sh" "${images[@]}"

say "Booting a sandbox"
as_daemons_user "$CRYOBOX" doctor >&2
warn_of_runsc

say "Ready. Paste this into your MCP client's configuration:"
client_config
