#!/usr/bin/env bash
# Installs cryobox from its crate and from git, and uses each as an ordinary user who cannot see the
# checkout. scripts/test.sh runs this once runsc and the base image's tarball are there.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"

USER_ID=61003
work=$(mktemp -d /var/tmp/cryobox-packaged-XXXXXX)
chmod 755 "$work"

# Runs the installed program, in a mount namespace where the checkout is an empty folder.
cryobox() {
    # shellcheck disable=SC2016 # The inner shell expands these.
    as_root unshare --mount sh -c 'mount -t tmpfs none "$0" && cd / && exec "$@"' "$REPO" \
        setpriv --reuid $USER_ID --regid $USER_ID --clear-groups \
        env -i HOME="$work/home" PATH=/usr/bin:/bin ${CRYOBOX_RUNSC:+CRYOBOX_RUNSC="$CRYOBOX_RUNSC"} \
        "$work/bin/cryobox" "$@"
}

clean_up() {
    [[ ! -x $work/bin/cryobox ]] || cryobox stop >/dev/null
    as_root rm -rf "$work"
}

# The dependencies are those that the tests have built. Our own code need not be fast for this.
install() {
    cargo install --quiet --debug --locked --force --root "$work" --target-dir "$TARGET" \
        --config profile.dev.package.cryobox.opt-level=0 "$@"
}

use() {
    as_root rm -rf "$work/home"
    mkdir -p "$work/home/.cache/cryobox"
    cp "$IMAGE_CACHE"/base.tar.gz* "$work/home/.cache/cryobox"
    as_root chown -R $USER_ID "$work/home"
    [[ $(cryobox setup --debian-runsc base) == *"\"command\": \"$work/bin/cryobox\""* ]] || die "setup printed no configuration"
    [[ $(cryobox run -l bash -c 'expr 6 \* 7') == 42 ]] || die "the installed program does not run code"
    cryobox stop
}

trap clean_up EXIT
cd "$REPO"

say "Installing from the crate"
cargo package --quiet --locked --allow-dirty --no-verify --target-dir "$work/target"
tar -xzf "$work"/target/package/cryobox-*.crate -C "$work"
install --path "$work"/cryobox-*/
use

say "Installing from git"
git init --quiet "$work/git"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$work/git"
git -C "$work/git" add --all
git -C "$work/git" -c user.name=test -c user.email=test@example.com commit --quiet --message test
install --git "file://$work/git"
use
