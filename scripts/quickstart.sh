#!/usr/bin/env bash
# From a new Debian or Ubuntu machine to a working sandbox.
#
# Usage: scripts/quickstart.sh [--debian-runsc]
#
#   --debian-runsc  keep the runsc that is installed, or take Debian's, rather than gVisor's release
#
# Installs Rust, gVisor and mmdebstrap if they are missing, puts cryobox in /usr/local/bin, and
# builds the python image. Run it as the user who will use cryobox: root, or one who may use sudo.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

case ${1-} in
    '' | --debian-runsc) ;;
    -h | --help) usage ;;
    *) die "unknown option '$1'; see --help" ;;
esac

build release
install_program
exec "$CRYOBOX" setup "$@"
