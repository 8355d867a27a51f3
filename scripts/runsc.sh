# shellcheck shell=bash disable=SC2034
# Installs gVisor's runsc. lib.sh sources this.

# cryobox relies on private interfaces of gVisor, which docs/architecture.md lists. Move this only
# to a release on which the tests have passed.
GVISOR_RELEASE=20260817.0
GVISOR_URL=${GVISOR_URL:-https://storage.googleapis.com/gvisor/releases/release/$GVISOR_RELEASE/$(uname -m)}
NOT_ON_SERVER=2

has_usable_runsc() {
    [[ $("${CRYOBOX_RUNSC:-runsc}" flags 2>&1) =~ -net-disconnect-ok|-allow-live-tcp-migration ]]
}

# Whether runsc is Debian's package, and older than our release. Any other is the user's own choice.
has_outdated_runsc() {
    [[ $(runsc --version 2>&1) =~ 0\.0~([0-9]{8}) ]] && ((BASH_REMATCH[1] < ${GVISOR_RELEASE%.*}))
}

# Usage: download FILE FOLDER. Older versions of curl cannot retry after a broken connection.
download() {
    local pause status
    for pause in 0 1 3; do
        sleep $pause
        status=$(curl -fL --connect-timeout 10 --speed-time 30 --progress-bar \
            --write-out '%{http_code}' -o "$2/$1" "$GVISOR_URL/$1") && return
        [[ $status != 404 ]] || return $NOT_ON_SERVER
    done
    return 1
}

# Fails only if the release cannot be downloaded. Anything else ends the script.
install_upstream_runsc() {
    local folder file=gvisor.tar.bz2 unpacker=bzip2 status=0
    has curl || ensure_packages ca-certificates curl || die "cannot install curl"
    folder=$(mktemp -d)
    download $file.sha512 "$folder" || status=$?
    # Our release comes only as bzip2. A mirror of a later one may have only zstd.
    if ((status == NOT_ON_SERVER)); then
        file=gvisor.tar.zstd unpacker=zstd status=0
        download $file.sha512 "$folder" || status=$?
    fi
    if ((status == 0)); then
        has $unpacker || ensure_packages $unpacker || die "cannot install $unpacker"
        download $file "$folder" || status=$?
    fi
    ((status)) || unpack_runsc "$folder/$file" $unpacker
    rm -r "$folder"
    return $status
}

# The archive holds runsc and the gvisor-bin folder that must stay beside it. Its shim for
# containerd could displace the user's own.
unpack_runsc() {
    local unpack=(tar -xf "$1" --use-compress-program "$2" --no-same-owner --exclude='containerd-shim*')
    if [[ $(sha512sum <"$1" | cut -d' ' -f1) != "$(cut -d' ' -f1 "$1.sha512")" ]]; then
        rm "$1"
        die "gVisor's release does not match its checksum; try again, or pass --debian-runsc"
    fi
    if can_be_root; then
        as_root "${unpack[@]}" -C /usr/local/bin
    else
        mkdir -p "$OWN_PROGRAMS" && "${unpack[@]}" -C "$OWN_PROGRAMS"
    fi || die "cannot unpack gVisor's release"
}

install_debian_runsc() {
    local mirror target=()
    can_be_root || die "installing Debian's runsc needs root; have root run 'cryobox setup' first"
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

# Installs our release, or makes do with Debian's package until a later set-up can.
prefer_upstream_runsc() {
    local problem
    if has_usable_runsc && ! can_be_root; then
        problem="only root can replace it; have root run 'cryobox setup'"
    elif install_upstream_runsc; then
        hash -r
        has_outdated_runsc || return 0
        problem="it comes first on your PATH; put /usr/local/bin before it"
    else
        problem="$GVISOR_URL cannot be downloaded; check the network, or name a mirror in GVISOR_URL, and run 'cryobox setup' again"
        if ! has_usable_runsc && has apt-get && can_be_root; then
            say "gVisor's own release cannot be downloaded, so trying Debian's package"
            (install_debian_runsc) || true
            hash -r
        fi
        has_usable_runsc || die "there is no usable runsc, and $problem"
    fi
    RUNSC_WARNING="sandboxes will run on Debian's older runsc, which is slower and lacks gVisor's later fixes, since $problem"
    warn_of_runsc
}

# Scripts call this again as they end, since an image's build scrolls the first warning away.
warn_of_runsc() { [[ -z ${RUNSC_WARNING-} ]] || say "Warning: $RUNSC_WARNING"; }

# The first argument is "upstream" or "debian". With a second, a user's own runsc does not count.
ensure_runsc() {
    [[ -z ${2-} ]] || local PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    has mkfs.ext4 || ! can_be_root || ensure_packages e2fsprogs
    # Sandboxes work without it, so a host that cannot get it goes on.
    has mkfs.btrfs || ! can_be_root || ! has apt-get || (ensure_packages btrfs-progs) || true
    if [[ -n ${CRYOBOX_RUNSC-} ]]; then
        has_usable_runsc || die "CRYOBOX_RUNSC names no runsc from mid-2024 or later; correct it, or unset it"
    elif [[ $1 == debian ]] && ! has_usable_runsc; then
        say "Installing Debian's runsc"
        install_debian_runsc
    elif [[ $1 == upstream ]] && { ! has_usable_runsc || has_outdated_runsc; }; then
        say "Installing gVisor $GVISOR_RELEASE"
        prefer_upstream_runsc
    fi
    hash -r
    has_usable_runsc || die "$(command -v runsc || echo runsc) is missing or too old; see https://gvisor.dev/docs/user_guide/install/"
}
