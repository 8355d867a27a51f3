# shellcheck shell=bash disable=SC2034
# Set-up steps that the other scripts share. Each does nothing if its work is already done.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
IMAGE_CACHE=${CRYOBOX_IMAGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cryobox}
INSTALLED=/usr/local/bin/cryobox
PROFILE=/etc/apparmor.d/cryobox
# Where runsc goes for a user who cannot be root. The daemon looks there too.
OWN_PROGRAMS=${HOME-}/.local/bin
PATH=$PATH:/usr/local/bin:/usr/sbin:/sbin:$OWN_PROGRAMS

# shellcheck source=scripts/runsc.sh
source "$REPO/scripts/runsc.sh"

say() { printf '\n==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Prints the comment at the top of the script.
usage() { exec sed -n '2,/^set/s/^# \?//p' "$0"; }

has() { command -v "$1" >/dev/null; }

can_be_root() {
    ((EUID == 0)) || { has sudo && [[ $(LC_ALL=C sudo -nv 2>&1) != *'may not run'* ]]; }
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        can_be_root || die "this step needs root, and you cannot use sudo; have root run: ${*@Q}"
        sudo --preserve-env=CRYOBOX_STATE_DIR,CRYOBOX_CONFIG,CRYOBOX_RUNSC,CRYOBOX_IMAGE_CACHE,CRYOBOX_REGISTRY,NODE_URL,http_proxy,https_proxy "$@"
    fi
}

# Runs a command with the right to manage the daemon that this user reaches.
as_daemons_user() {
    if [[ $("$CRYOBOX" daemon-uid) == "$EUID" ]]; then "$@"; else as_root "$@"; fi
}

apt_update() {
    has apt-get || die "these scripts install packages with apt; see docs/installing.md for other systems"
    # One unreachable source must not stop us: the install fails if it matters.
    [[ -n ${APT_UPDATED-} ]] || as_root apt-get update -qq || true
    APT_UPDATED=1
}

apt_get_install() {
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq -o DPkg::Lock::Timeout=300 --no-install-recommends "$@" >/dev/null
}

ensure_packages() {
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    has apt-get || die "this host has no apt; install these with its package manager, then run this again: ${missing[*]}"
    can_be_root || die "have root install these packages, then run this again: ${missing[*]}"
    say "Installing ${missing[*]}"
    apt_update
    apt_get_install "${missing[@]}"
}

# Prints the mirror that this host uses for the archive with this label, if it uses one.
host_mirror() {
    # shellcheck disable=SC2016 # The format is apt's own.
    apt-get indextargets --format '$(REPO_URI)' "Label: $1" | grep -E '^https?://' | sed -n 1p || true
}

ensure_rust() {
    local wanted have
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$REPO/Cargo.toml")
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    ensure_packages ca-certificates curl gcc libc6-dev
    have=$(cargo --version 2>/dev/null | cut -d' ' -f2 || true)
    if [[ -n $have ]] && dpkg --compare-versions "$have" ge "$wanted"; then
        return
    fi
    say "Installing Rust $wanted"
    has rustup || curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$wanted"
    rustup toolchain install "$wanted" --profile minimal
    export RUSTUP_TOOLCHAIN=$wanted
}

# Builds the program, and sets CRYOBOX to its path. The argument is "debug" or "release".
build() {
    local kind=$1
    ensure_rust
    say "Building cryobox"
    cargo build --profile "${kind/debug/dev}" --locked --manifest-path "$REPO/Cargo.toml"
    export CRYOBOX=$TARGET/$kind/cryobox
}

# Sets CRYOBOX to the program that is named or installed, or else to one built from the checkout.
find_program() {
    export CRYOBOX=${CRYOBOX:-$(command -v cryobox || true)}
    [[ -n $CRYOBOX ]] || build release
}

install_program() {
    cmp -s "$CRYOBOX" "$INSTALLED" || as_root install -m 755 "$CRYOBOX" "$INSTALLED"
    export CRYOBOX=$INSTALLED
}

# Where AppArmor keeps user namespaces from programs without a profile, gives this one a profile.
ensure_apparmor_profile() {
    local profile
    grep -qsx 1 /proc/sys/kernel/apparmor_restrict_unprivileged_userns || return 0
    [[ $1 =~ ^[[:alnum:]\ ./_+@-]+$ ]] || die "AppArmor cannot name the path '$1'; install cryobox in /usr/local/bin"
    profile=$(<"$REPO/scripts/cryobox.apparmor")
    profile=${profile/"$INSTALLED"/"$1"}
    [[ ! -f $PROFILE || $(<"$PROFILE") != "$profile" ]] || return 0
    say "Letting $1 make user namespaces, in $PROFILE"
    as_root tee "$PROFILE" <<<"$profile" >/dev/null
    as_root apparmor_parser --replace "$PROFILE"
    # A daemon that is running has started without it.
    "$1" stop >/dev/null 2>&1 || true
}
