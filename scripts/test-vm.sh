#!/usr/bin/env bash
# Tests the service, and the daemon without root, on a host with systemd and cgroup v2: a Debian
# guest under QEMU, which has no network. Run it after any change to cgroups, namespaces or the unit.
#
# Usage: scripts/test-vm.sh [--debian-runsc] [SUITE]
#
#   --debian-runsc  keep the runsc that is installed, or take Debian's, rather than gVisor's release
#   SUITE           the guest's release of Debian (default: trixie)
#
# QEMU_ACCEL=kvm is much faster, where the host has it. CRYOBOX names a program that is already built.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

runsc=upstream suite=trixie
for argument in "$@"; do
    case $argument in
        --debian-runsc) runsc=debian ;;
        -h | --help) usage ;;
        -*) die "unknown option '$argument'; see --help" ;;
        *) suite=$argument ;;
    esac
done
PACKAGES=linux-image-cloud-amd64,systemd-sysv,dbus,libpam-systemd,udev,kmod,btrfs-progs,e2fsprogs,passwd,login,sudo,procps,jq,iproute2
GUEST=$TARGET/vm-$suite-$(cat - "$REPO/tests/vm/test.service" <<<$PACKAGES | sha256sum | cut -c-8)

build_guest() {
    local mirror
    mirror=$(host_mirror Debian)
    say "Building a Debian $suite guest"
    as_root mmdebstrap --variant=apt --include="$PACKAGES" \
        --customize-hook="upload ${REPO@Q}/tests/vm/test.service /etc/systemd/system/test.service" \
        "$suite" "$work/root" ${mirror:+"deb $mirror $suite main"} </dev/null
    echo '/dev/vda / ext4 defaults 0 1
/dev/vdb /mnt ext4 ro' | as_root tee "$work/root/etc/fstab" >/dev/null
    mkdir "$work/guest"
    as_root install -m 644 "$work/root/vmlinuz" "$work/root/initrd.img" "$work/guest"
    truncate -s 8G "$work/guest/disk"
    as_root mkfs.ext4 -q -d "$work/root" "$work/guest/disk"
    mv "$work/guest" "$GUEST"
}

# What a newcomer would have: the program, the scripts, runsc, and an image that is already built.
pack_payload() {
    local runsc_path payload=$work/payload
    runsc_path=$(realpath "$(command -v "${CRYOBOX_RUNSC:-runsc}")")
    mkdir -p "$payload"/{bin,cache}
    cp "$CRYOBOX" "$payload/cryobox"
    cp -r "$REPO"/{scripts,images,tests/vm} "$payload"
    cp "$runsc_path" "$payload/bin/runsc"
    [[ ! -d ${runsc_path%/*}/gvisor-bin ]] || cp -r "${runsc_path%/*}/gvisor-bin" "$payload/bin"
    CRYOBOX_STATE_DIR=$work/state "$REPO/scripts/fetch-images.sh" base
    CRYOBOX_STATE_DIR=$work/state "$CRYOBOX" stop
    cp "$IMAGE_CACHE"/base.tar.gz* "$payload/cache"
    chmod -R a+rX "$payload"
    truncate -s 2G "$work/payload.disk"
    mkfs.ext4 -q -d "$payload" "$work/payload.disk"
}

[[ $(uname -m) == x86_64 ]] || die "this test needs an x86-64 host"
# On a host that has other parts of QEMU from the backports, this must come from there too.
ensure_packages qemu-system-x86 ||
    apt_get_install -t "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)-backports" qemu-system-x86
ensure_packages mmdebstrap debian-archive-keyring e2fsprogs
ensure_runsc "$runsc"
[[ -n ${CRYOBOX-} ]] || build release
export CRYOBOX
mkdir -p "$TARGET"
work=$(mktemp -d /var/tmp/cryobox-vm-XXXXXX)
trap 'as_root rm -rf --one-file-system "$work"' EXIT
[[ -d $GUEST ]] || build_guest
pack_payload

say "Booting it; the console goes to $GUEST/console.log"
timeout 1h qemu-system-x86_64 -accel "${QEMU_ACCEL:-tcg}" -cpu max -smp 2 -m 6G -nic none -display none \
    -kernel "$GUEST/vmlinuz" -initrd "$GUEST/initrd.img" \
    -append 'root=/dev/vda rw console=ttyS0 quiet systemd.wants=test.service systemd.mask=serial-getty@ttyS0.service' \
    -drive "file=$GUEST/disk,format=raw,if=virtio,snapshot=on" \
    -drive "file=$work/payload.disk,format=raw,if=virtio,readonly=on" \
    -serial "file:$GUEST/console.log" -serial stdio -monitor none </dev/null | tee "$work/report"
grep -q '^ALL PASSED' "$work/report" || die "the test failed"
