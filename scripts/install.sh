#!/usr/bin/env bash
# Installs cryobox as a systemd service, which members of the group cryobox may use. Run it again to
# upgrade: the configuration and the sandboxes stay.
#
# Usage: scripts/install.sh [--debian-runsc] [--user NAME]... [IMAGE...]
#        scripts/install.sh --uninstall [--purge]
#
#   --debian-runsc  keep the runsc that is installed, or take Debian's, rather than gVisor's release
#   --user NAME     add this user to the group (default: whoever runs the script)
#   IMAGE           build this image (default: python, unless the service has an image)
#   --uninstall     remove the service and the program
#   --purge         also remove the configuration, the group, and all images and sandboxes
#
# CRYOBOX names a program that is already built.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

UNITS=/etc/systemd/system
CONFIG=/etc/cryobox/config.toml

runsc=upstream uninstall='' purge='' users=() images=()
while (($#)); do
    case $1 in
        --debian-runsc) runsc=debian ;;
        --user)
            id -- "${2-}" >/dev/null 2>&1 || die "--user needs the name of a user of this host"
            users+=("$2")
            shift
            ;;
        --uninstall) uninstall=1 ;;
        --purge) purge=1 ;;
        -h | --help) usage ;;
        -*) die "unknown option '$1'; see --help" ;;
        *) images+=("$1") ;;
    esac
    shift
done
[[ -z $purge || -n $uninstall ]] || die "--purge goes with --uninstall"
# The service has the system's folders, whatever this shell says.
unset CRYOBOX_STATE_DIR CRYOBOX_CONFIG CRYOBOX_RUNSC

uninstall() {
    if [[ -x $INSTALLED ]]; then
        say "Hibernating the sandboxes"
        as_root "$INSTALLED" stop || die "nothing was removed; mend that, and run this again"
    fi
    if [[ -e $UNITS/cryobox.service ]]; then
        as_root systemctl disable --now --quiet cryobox
        as_root systemctl stop cryobox-sandboxes
        as_root rm -f "$UNITS"/cryobox{,-sandboxes}.service
        as_root systemctl daemon-reload
    fi
    if [[ -e $PROFILE ]]; then
        as_root apparmor_parser --remove "$PROFILE" || true
    fi
    as_root rm -rf "$INSTALLED" "$PROFILE" /run/cryobox
    if [[ -z $purge ]]; then
        say "Removed. Sandboxes and images stay in /var/lib/cryobox; --purge removes them"
        return
    fi
    as_root rm -rf --one-file-system /var/lib/cryobox /etc/cryobox
    ! getent group cryobox >/dev/null || as_root groupdel cryobox
    say "Removed, with all sandboxes and images"
}

admit_users() {
    local user
    getent group cryobox >/dev/null || as_root groupadd --system cryobox
    for user in "${users[@]:-${SUDO_USER:-$(id -un)}}"; do
        [[ $user != root && " $(id -Gn "$user") " != *" cryobox "* ]] || continue
        as_root usermod --append --groups cryobox "$user"
        say "Added $user to the group cryobox, which takes effect at their next login"
    done
    if [[ ! -e $CONFIG ]]; then
        as_root install -D -m 644 "$REPO/scripts/config.toml" "$CONFIG"
    elif ! grep -Eq '^\s*socket_group\s*=\s*.cryobox.' "$CONFIG"; then
        say "$CONFIG is kept as it is; for the group to count, set socket_group = \"cryobox\" there"
    fi
}

start_service() {
    say "Starting the service"
    as_root install -m 644 "$REPO"/scripts/cryobox{,-sandboxes}.service "$UNITS"
    as_root systemctl daemon-reload
    # One that was started on demand would hold the lock. The service adopts what it cannot save.
    systemctl is-active --quiet cryobox || as_root "$CRYOBOX" stop >/dev/null || true
    as_root systemctl enable --quiet cryobox
    as_root systemctl restart cryobox || die "the service did not start; see 'journalctl -u cryobox'"
}

if [[ -n $uninstall ]]; then
    uninstall
    exit
fi
[[ -d /run/systemd/system ]] || die "this host does not run systemd; use scripts/quickstart.sh"
[[ -n ${CRYOBOX-} ]] || build release
install_program
ensure_runsc "$runsc" system
ensure_apparmor_profile "$CRYOBOX"
admit_users
start_service
if ((${#images[@]})) || [[ $(as_root "$CRYOBOX" image ls --json) == '[]' ]]; then
    # The runsc is settled, and this option keeps whichever is there.
    as_root "$CRYOBOX" setup --debian-runsc "${images[@]}"
else
    as_root "$CRYOBOX" doctor
fi
warn_of_runsc
