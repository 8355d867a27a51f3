# shellcheck shell=bash
# Set-up steps that the other scripts share. Each does nothing if its work is already done.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
GVISOR_URL=${GVISOR_URL:-https://storage.googleapis.com/gvisor/releases/release/latest/$(uname -m)}
PATH=$PATH:/usr/local/bin:/usr/sbin:/sbin

say() { printf '\n==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        has sudo || die "this step needs root, and sudo is not installed; run the script as root"
        sudo --preserve-env=CRYOBOX_STATE_DIR,CRYOBOX_CONFIG,CRYOBOX_RUNSC,NODE_URL,http_proxy,https_proxy "$@"
    fi
}

apt_update() {
    has apt-get || die "these scripts install packages with apt; see docs/operating.md for other systems"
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

has_usable_runsc() {
    [[ $("${CRYOBOX_RUNSC:-runsc}" flags 2>&1) == *-net-disconnect-ok* ]]
}

# Fails only if the release cannot be reached. A bad checksum ends the script.
install_upstream_runsc() {
    local folder file=gvisor.tar.bz2
    folder=$(mktemp -d)
    if ! curl -fL --connect-timeout 10 --progress-bar \
        -o "$folder/$file.sha512" "$GVISOR_URL/$file.sha512" -o "$folder/$file" "$GVISOR_URL/$file" --fail-early; then
        rm -r "$folder"
        return 1
    fi
    if [[ $(sha512sum <"$folder/$file" | cut -d' ' -f1) != "$(cut -d' ' -f1 "$folder/$file.sha512")" ]]; then
        rm -r "$folder"
        die "gVisor's release does not match its checksum; try again, or pass --debian-runsc"
    fi
    ensure_packages bzip2
    # The archive holds runsc and the gvisor-bin folder that must stay beside it.
    as_root tar -xjf "$folder/$file" -C /usr/local/bin --no-same-owner || die "cannot unpack gVisor's release"
    rm -r "$folder"
}

install_debian_runsc() {
    local mirror target=()
    apt_update
    # Bookworm's own runsc is from 2022, which is too old.
    if grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release; then
        target=(-t bookworm-backports)
        if [[ -z $(apt-get indextargets 'Codename: bookworm-backports') ]]; then
            mirror=$(host_mirror Debian)
            [[ -n $mirror ]] || die "add bookworm-backports to apt's sources, then run this again"
            echo "deb $mirror bookworm-backports main" | as_root tee /etc/apt/sources.list.d/cryobox-backports.list >/dev/null
            APT_UPDATED='' apt_update
        fi
    fi
    apt_get_install "${target[@]}" runsc
}

# The argument is "upstream" or "debian".
ensure_runsc() {
    ensure_packages e2fsprogs
    has_usable_runsc && return
    [[ -z ${CRYOBOX_RUNSC-} ]] || die "CRYOBOX_RUNSC names no runsc from mid-2024 or later; correct it, or unset it"
    say "Installing gVisor ($1)"
    if [[ $1 == debian ]]; then
        install_debian_runsc
    elif ! install_upstream_runsc; then
        say "gVisor's own release is unreachable, so installing Debian's package"
        install_debian_runsc
    fi
    hash -r
    has_usable_runsc || die "$(command -v runsc || echo runsc) is missing or too old; see https://gvisor.dev/docs/user_guide/install/"
}

# Builds the program, and sets CRYOBOX to its path.
build() {
    ensure_rust
    say "Building cryobox"
    cargo build --release --locked --manifest-path "$REPO/Cargo.toml"
    export CRYOBOX=$TARGET/release/cryobox
}
