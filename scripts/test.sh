#!/usr/bin/env bash
# Sets up what the checks need, then runs all of them: linters, unit tests, and integration tests
# on real gVisor sandboxes.
#
# Usage: scripts/test.sh [--debian-runsc] [--bench | --soak | --slow | --upgrade] [FILTER]
#
#   --debian-runsc  keep the installed runsc, or take Debian's rather than gVisor's own release
#   --bench         run the benchmarks instead
#   --soak          run only the soak, for 30 minutes or as many as CRYOBOX_TEST_SOAK says
#   --slow          run only the tests that wait too long for the suite
#   --upgrade       run only the test of an upgrade, from the release that docs/testing.md names
#   FILTER          run only the tests whose names contain this, and no linters
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$REPO"

# The tests share this state folder's images, so that each need not unpack its own.
TEST_IMAGES=/var/cache/cryobox-test
IMAGES=(base python full)
VENV=$TARGET/venv
CLIENTS=tests/clients

runsc=upstream instead='' upgrade='' filter=()
for argument in "$@"; do
    case $argument in
        --debian-runsc) runsc=debian ;;
        --bench | --soak) instead=$argument ;;
        --slow) filter+=(--ignored) ;;
        --upgrade) upgrade=1 filter+=(an_earlier_program) ;;
        -h | --help) usage ;;
        -*) die "unknown option '$argument'; see --help" ;;
        *) filter+=("$argument") ;;
    esac
done

# These are unpacked rather than installed, since that would start a registry or replace busybox.
unpack_packages() (
    mkdir -p "$TARGET/debs/bin" && cd "$TARGET/debs"
    apt_update
    apt-get download -qq -o APT::Sandbox::User=root busybox-static docker-registry
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    cp usr/bin/* bin
)

ensure_tools() {
    [[ -x $TARGET/debs/bin/docker-registry ]] || unpack_packages
    ensure_packages bzip2 debian-archive-keyring git iproute2 mmdebstrap pigz nftables openssl python3-venv shellcheck unzip
    has npm || ensure_packages nodejs npm
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add rustfmt clippy
    if ! cmp -s $CLIENTS/requirements.txt "$VENV/installed"; then
        say "Installing the Python SDK and linters"
        /usr/bin/python3 -m venv --clear "$VENV"
        "$VENV/bin/pip" install -q -r $CLIENTS/requirements.txt
        cp $CLIENTS/requirements.txt "$VENV/installed"
    fi
    if ! cmp -s $CLIENTS/package-lock.json $CLIENTS/node_modules/installed; then
        say "Installing the TypeScript SDK and linters"
        npm ci --silent --prefix $CLIENTS
        cp $CLIENTS/package-lock.json $CLIENTS/node_modules/installed
    fi
}

# Each of these lets cryobox be passed on under Apache-2.0, with the dependency's notice.
check_licences() {
    local others allowed='0BSD|Apache-2.0|BSD-[23]-Clause|BSL-1.0|CC0-1.0|ISC|LLVM-exception|MIT|MIT-0|Unicode-3.0|Unlicense|Zlib'
    others=$(cargo tree --locked --prefix none --no-dedupe --format '{l}: {p}' | sort -u |
        { grep -vE "^[(]?($allowed)(([ /()]|OR|AND|WITH)+($allowed))*[)]?: " || true; })
    [[ -z $others ]] || die "these dependencies have a licence that has not been checked: $others"
}

# Sets CRYOBOX_TEST_EARLIER to the latest release's program, which is built from git's history.
build_release() {
    local commit folder
    commit=$(sed -n 's/^The latest release is commit .\([0-9a-f]*\).*/\1/p' docs/testing.md)
    [[ -n $commit ]] || die "docs/testing.md names no release"
    folder=$TARGET/release-$commit
    export CRYOBOX_TEST_EARLIER=$folder/cryobox
    [[ ! -x $CRYOBOX_TEST_EARLIER ]] || return 0
    say "Building the release $commit"
    mkdir -p "$folder/source"
    git archive "$commit" | tar -x -C "$folder/source" || die "git lacks $commit; fetch the whole history"
    # Our own target folder has most of its dependencies already. Our program is built after this.
    cargo build --locked --manifest-path "$folder/source/Cargo.toml" --target-dir "$TARGET"
    cp "$TARGET/debug/cryobox" "$CRYOBOX_TEST_EARLIER"
    cargo clean --quiet --package cryobox
}

lint() {
    say "Linting"
    cargo fmt --check
    rustfmt --check --edition 2024 fuzz/src/bin/*.rs
    cargo clippy --locked --all-targets -- -D warnings
    check_licences
    git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck -x
    "$VENV/bin/ruff" check --no-cache .
    "$VENV/bin/ruff" format --no-cache --check .
    "$VENV/bin/mypy" --strict --cache-dir "$TARGET/mypy" --allow-subclassing-any --ignore-missing-imports src examples
    $CLIENTS/node_modules/.bin/biome ci --colors=off .
    $CLIENTS/node_modules/.bin/tsc --project $CLIENTS/tsconfig.json
}

ensure_rust
ensure_runsc "$runsc"
ensure_tools
# Building the images leaves a core idle, so the compiler works meanwhile.
mkdir -p "$TARGET"
say "Building the images, with their log in $TARGET/images.log"
scripts/fetch-images.sh --no-import "${IMAGES[@]}" >"$TARGET/images.log" 2>&1 &
images=$!
if [[ -n $instead ]]; then
    build release
else
    [[ -z $upgrade ]] || build_release
    build debug
    ((${#filter[@]})) || lint
    cargo test --locked --no-run
fi
wait "$images" || die "cannot build the images: $(tail -n 30 "$TARGET/images.log")"
(
    unset CRYOBOX_CONFIG
    export CRYOBOX_STATE_DIR=$TEST_IMAGES
    trap 'as_root "$CRYOBOX" stop' EXIT
    scripts/fetch-images.sh "${IMAGES[@]}"
)

# Only the test programs run as root, so that the build's files stay the user's.
if ((EUID != 0)); then
    host=$(rustc -vV | sed -n 's/^host: //p' | tr a-z- A-Z_)
    export "CARGO_TARGET_${host}_RUNNER=sudo --preserve-env=CRYOBOX_RUNSC,CRYOBOX_TEST_EARLIER,CRYOBOX_TEST_KILLS,CRYOBOX_TEST_SEED,CRYOBOX_TEST_SOAK,PATH"
fi
case $instead in
    --bench) exec cargo bench --locked --bench speed -- "${filter[@]}" ;;
    --soak) CRYOBOX_TEST_SOAK=${CRYOBOX_TEST_SOAK:-30} exec cargo test --locked --release --test soak -- --nocapture ;;
esac
say "Testing"
# The tests spend much of their time waiting, so more of them run at once than there are cores.
cargo test --locked -- --test-threads "$(($(nproc) + 1))" "${filter[@]}"
((${#filter[@]})) || tests/packaged.sh
