#!/usr/bin/env bash
# Builds root file systems from Debian's packages, and imports them as images.
#
# Usage: scripts/fetch-images.sh [--rebuild] [--no-import] [NAME... | all]
#
#   NAME         a folder of images/ (default: python)
#   --rebuild    build again although the recipe is unchanged, to get Debian's updates
#   --no-import  only build the tarballs
#
# CRYOBOX_STATE_DIR names the state folder to import into, CRYOBOX_IMAGE_CACHE the folder for the
# tarballs (default: ~/.cache/cryobox), and CRYOBOX the program.
#
# A host that cannot have mmdebstrap, or cannot verify Debian's packages, pulls each recipe's
# substitute instead. CRYOBOX_REGISTRY names a mirror for those, such as mirror.example.com/library.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

shopt -s extglob
SUITE=trixie

entries() { [[ ! -f $1 ]] || sed 's/#.*//' "$1" | xargs -r printf '%s\n'; }

# Prints the recipes that make up an image, each after those that it includes.
recipes() {
    local included
    {
        for included in $(entries "$REPO/images/$1/includes"); do recipes "$included"; done
        echo "$1"
    } | awk '!seen[$0]++'
}

# Prints the image that this one is built on, which is the first that it includes, if there is one.
parent() {
    local first
    first=$(entries "$REPO/images/$1/includes" | sed -n 1p)
    if [[ $first == _* ]]; then parent "$first"; else echo "$first"; fi
}

# Changes whenever anything that goes into the image does, apart from Debian's packages.
fingerprint() {
    local recipe
    {
        echo "$SUITE"
        declare -f build_tarball
        for recipe in $(recipes "$1"); do cat "$REPO/images/$recipe"/!(substitute); done
    } | sha256sum | cut -d' ' -f1
}

# Prints apt sources on this host's mirrors. With none, mmdebstrap uses its own defaults.
sources() {
    local main security
    main=$(host_mirror Debian) security=$(host_mirror Debian-Security)
    [[ -z $main ]] || printf 'deb %s %s main\n' "$main" "$SUITE" "$main" "$SUITE-updates"
    [[ -z $main || -z $security ]] || echo "deb $security $SUITE-security main"
}

# Without root, mmdebstrap needs the range of user ids that most systems give each user.
bootstrap() {
    if can_be_root; then
        as_root mmdebstrap --mode=root "$@"
    else
        ensure_packages uidmap
        mmdebstrap --mode=unshare "$@"
    fi
}

build_tarball() {
    local name=$1 tarball=$2 from recipe added packages options mirrors proxy
    from=$(parent "$name")
    added=$(recipes "$name" | grep -vxFf <([[ -z $from ]] || recipes "$from"))
    packages=$(for recipe in $added; do entries "$REPO/images/$recipe/packages"; done | paste -sd' ')
    if [[ -z $from ]]; then
        options=(--variant=apt "--include=$packages")
    else
        # shellcheck disable=SC2016 # mmdebstrap passes the root as $1.
        options=(--variant=custom "--setup-hook=upload ${IMAGE_CACHE@Q}/$from.tar.gz /parent.tar.gz"
            '--setup-hook=cd "$1" && tar -xzf parent.tar.gz --exclude=./dev --numeric-owner --xattrs --xattrs-include="*" && rm parent.tar.gz'
            '--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq -o "DPkg::Chroot-Directory=$1" -o Dir::Bin::dpkg=env -o DPkg::Options::=--unset=TMPDIR -o DPkg::Options::=--unset=APT_CONFIG -o DPkg::Options::=dpkg dist-upgrade >/dev/null '"$packages")
    fi
    for recipe in $added; do
        if [[ -f $REPO/images/$recipe/host.sh ]]; then
            options+=("--customize-hook=$REPO/images/$recipe/host.sh")
        fi
        if [[ -f $REPO/images/$recipe/setup.sh ]]; then
            options+=("--customize-hook=upload ${REPO@Q}/images/$recipe/setup.sh /setup.sh")
            # shellcheck disable=SC2016 # mmdebstrap passes the root as $1.
            options+=('--customize-hook=chroot "$1" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin sh -ec "sh /setup.sh; rm /setup.sh"')
        fi
    done
    # mmdebstrap copies these from the machine that builds the image.
    # shellcheck disable=SC2016
    options+=('--customize-hook=rm -f "$1/etc/hostname" "$1/etc/resolv.conf"')
    mapfile -t mirrors < <(sources)
    eval "$(apt-config shell proxy Acquire::http::Proxy)"
    [[ ${proxy-} != http* ]] || export http_proxy=$proxy
    # mmdebstrap would otherwise remove the policy-rc.d that the base recipe writes.
    bootstrap --format=tar --skip=chroot/policy-rc.d "${options[@]}" \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-include=/usr/share/man/man[0-9]' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='force-unsafe-io' \
        "$SUITE" - "${mirrors[@]}" </dev/null | pigz --fast >"$tarball"
}

can_build() { has apt-get && { can_be_root || { has mmdebstrap && has pigz && has newuidmap; }; }; }

# Whether apt rejects the archive's signatures, as it does with Ubuntu 22.04's keys for Debian.
lacks_archive_keys() {
    local mirrors
    mapfile -t mirrors < <(sources)
    [[ $(bootstrap --dry-run --variant=apt "$SUITE" /dev/null "${mirrors[@]}" 2>&1 </dev/null) == *'is not signed'* ]]
}

# Usage: pull_substitute NAME PROBLEM REMEDY
pull_substitute() {
    local name=$1 file=$REPO/images/$1/substitute reference
    [[ -f $file && -n $import ]] || die "cannot build the $name image, since $2; $3"
    if [[ -z $rebuild && $(as_daemons_user "$CRYOBOX" image ls --json) == *"\"name\": \"$name\""* ]]; then
        say "The $name image is there"
        return
    fi
    say "Pulling $(<"$file") as the $name image, since $2. It lacks the libraries of ours; to get those, $3"
    reference=${CRYOBOX_REGISTRY:+$CRYOBOX_REGISTRY/}$(<"$file")
    as_daemons_user "$CRYOBOX" image pull --name "$name" "$reference"
    # shellcheck disable=SC2016 # The build expands $PATH.
    printf '%s\n' "FROM $name" \
        'ENV HOME=/home/user PATH=/home/user/.local/bin:$PATH' 'WORKDIR /home/user' |
        as_daemons_user "$CRYOBOX" image build -t "$name" -
}

# Whether the cache has this image's tarball, built by today's recipe.
is_built() {
    local tarball=$IMAGE_CACHE/$1.tar.gz
    [[ -f $tarball && -f $tarball.built && $(<"$tarball.built") == "$(fingerprint "$1") "* ]]
}

# Builds an image's tarball in the cache, after its parent's if that is not there.
build_image() {
    local tarball=$IMAGE_CACHE/$1.tar.gz from
    from=$(parent "$1")
    [[ -z $from ]] || is_built "$from" || build_image "$from" || return
    say "Building the $1 image from Debian $SUITE, which takes a few minutes"
    build_tarball "$1" "$tarball.partial" || return
    rm -f "$tarball.built" &&
        mv "$tarball.partial" "$tarball" &&
        echo "$(fingerprint "$1") $(sha256sum <"$tarball" | cut -d' ' -f1)" >"$tarball.built"
}

fetch() {
    local name=$1 tarball=$IMAGE_CACHE/$1.tar.gz digest
    if [[ -n $rebuild ]] || ! is_built "$name"; then
        if [[ -n $import ]] && ! can_build; then
            pull_substitute "$name" "this host cannot run mmdebstrap" "build the image on Debian, and import its tarball"
            return
        fi
        ensure_packages mmdebstrap debian-archive-keyring pigz
        trap 'rm -f "$IMAGE_CACHE"/*.partial' EXIT
        if ! build_image "$name"; then
            lacks_archive_keys || die "cannot build the $name image; mmdebstrap gives the cause above"
            pull_substitute "$name" "this host's keys cannot verify Debian $SUITE" \
                "install the debian-archive-keyring package of Debian 12 or later, and run this again"
            return
        fi
    fi
    [[ -n $import ]] || return 0
    read -r _ digest <"$tarball.built"
    if [[ $(as_daemons_user "$CRYOBOX" image ls --json | tr -d ' \n') == *"\"name\":\"$name\",\"digest\":\"$digest\""* ]]; then
        say "The $name image is up to date"
    else
        say "Importing the $name image"
        as_daemons_user "$CRYOBOX" image import "$name" "$tarball"
    fi
}

available=$(cd "$REPO/images" && echo [a-z]*)
rebuild='' import=1 names=()
for argument in "$@"; do
    case $argument in
        -h | --help) usage ;;
        --rebuild) rebuild=1 ;;
        --no-import) import='' ;;
        all) read -ra names <<<"$available" ;;
        *)
            [[ $argument =~ ^[a-z0-9-]+$ && -d $REPO/images/$argument ]] || die "there is no recipe '$argument'; choose from: $available all"
            names+=("$argument")
            ;;
    esac
done

[[ -z $import ]] || find_program
mkdir -p "$IMAGE_CACHE"
exec 9>"$IMAGE_CACHE/lock"
flock 9
for name in "${names[@]:-python}"; do
    fetch "$name" 9>&-
done
