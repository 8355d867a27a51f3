#!/usr/bin/env bash
# Sets up what the checks need, then runs all of them: linters, unit tests, and integration tests
# on real gVisor sandboxes.
#
# Usage: scripts/test.sh [--debian-runsc] [--bench | --soak | --slow | --upgrade] [FILTER]
#
#   --debian-runsc  keep the installed runsc, or take Debian's rather than gVisor's own release
#   --bench         run the benchmarks instead
#   --soak          run only the soak, for 30 minutes or as many as CRYOBOX_TEST_SOAK says
#   --slow          run only the checks that are too slow for the suite, and rarely break
#   --upgrade       run only the test of an upgrade, from the release that docs/testing.md names
#   FILTER          run only the tests whose names contain this, and no linter but clippy
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/servers.sh
source "$REPO/scripts/servers.sh"
cd "$REPO"

# The tests share this state folder's images, so that each need not unpack its own.
TEST_IMAGES=/var/cache/cryobox-test
IMAGES=(base python full)
IMAGE_PYTHON=3.13
VENV=$TARGET/venv
TIMES=$TARGET/times
CLIENTS=tests/clients

runsc=upstream mode=suite filter=()
for argument in "$@"; do
    case $argument in
        --debian-runsc) runsc=debian ;;
        --bench | --soak | --slow | --upgrade) mode=${argument#--} ;;
        -h | --help) usage ;;
        -*) die "unknown option '$argument'; see --help" ;;
        *) filter+=("$argument") ;;
    esac
done

# Usage: phase NAME COMMAND... Runs the command, and notes its time for the summary at the end.
phase() {
    local began=$SECONDS
    say "$1"
    "${@:2}"
    printf '%5d s  %s\n' $((SECONDS - began)) "$1" >>"$TIMES"
}

print_times() {
    say "Times. The images are built beside the phases that follow set-up."
    cat "$TIMES" >&2
    printf '%5d s  In all\n' $SECONDS >&2
}

# These are unpacked rather than installed, since that would start a registry or replace busybox.
unpack_packages() (
    mkdir -p "$TARGET/debs/bin" && cd "$TARGET/debs"
    apt_update
    apt-get download -qq -o APT::Sandbox::User=root busybox-static docker-registry
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    cp usr/bin/* bin
)

# Usage: ensure_e2b_environment NAME [PYTHON_VERSION]. The SDKs and the frameworks pin versions that
# conflict, so each list of requirements has an environment of its own. Given a version, it is a
# folder of packages for an image's Python.
ensure_e2b_environment() {
    local list=$CLIENTS/e2b/requirements/$1.txt folder=$TARGET/e2b/$1
    ! cmp -s "$list" "$folder/installed" || return 0
    say "Installing $list"
    rm -rf "$folder"
    if (($# == 1)); then
        /usr/bin/python3 -m venv --without-pip "$folder"
        "$VENV/bin/pip" --python "$folder/bin/python" install -q --no-compile -r "$list"
    else
        # Debian 12's pip would hold each package's range of versions against its own Python.
        "$VENV/bin/pip" install -q --no-compile --target "$folder" --python-version "$2" \
            --ignore-requires-python --only-binary :all: -r "$list"
    fi
    cp "$list" "$folder/installed"
}

ensure_tools() {
    ensure_rust
    ensure_runsc "$runsc"
    [[ -x $TARGET/debs/bin/docker-registry ]] || unpack_packages
    ensure_packages btrfs-progs bzip2 chromium debian-archive-keyring git iproute2 libnss3-tools mmdebstrap pigz nftables openssl python3-venv shellcheck skopeo umoci unzip xz-utils
    ensure_postgres
    has npm || ensure_packages nodejs npm
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add rustfmt clippy
    if ! cmp -s $CLIENTS/requirements.txt "$VENV/installed"; then
        say "Installing the Python SDK and linters"
        /usr/bin/python3 -m venv --clear "$VENV"
        "$VENV/bin/pip" install -q -r $CLIENTS/requirements.txt
        cp $CLIENTS/requirements.txt "$VENV/installed"
    fi
    if ! cmp -s $CLIENTS/language-server.txt "$TARGET/wheels/installed"; then
        say "Downloading a language server"
        "$VENV/bin/pip" download -q -d "$TARGET/wheels" -r $CLIENTS/language-server.txt
        cp $CLIENTS/language-server.txt "$TARGET/wheels/installed"
    fi
    ensure_e2b_environment newest
    ensure_e2b_environment older
    if [[ $mode == slow ]]; then
        ensure_e2b_environment judges $IMAGE_PYTHON
        ensure_e2b_environment harbor $IMAGE_PYTHON
    fi
    if ! cmp -s $CLIENTS/package-lock.json $CLIENTS/node_modules/installed; then
        say "Installing the TypeScript SDKs, Vite and linters"
        npm ci --silent --prefix $CLIENTS
        cp $CLIENTS/package-lock.json $CLIENTS/node_modules/installed
    fi
}

check_dependencies() {
    local PATH=$PATH:$TARGET/tools/bin
    has cargo-deny || cargo install --quiet --locked --debug --root "$TARGET/tools" 'cargo-deny@^0.19'
    cargo deny --locked check bans licenses sources
}

# An S3 server that people deploy, and the oldest Python that cells run on.
install_from_conda() {
    has micromamba || die "the slow tests need micromamba; install it"
    [[ -x $TARGET/minio/bin/minio ]] || micromamba create -qy -p "$TARGET/minio" -c conda-forge minio-server
    [[ -x $TARGET/python3.6/bin/python3 ]] || micromamba create -qy -p "$TARGET/python3.6" -c conda-forge python=3.6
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
    git archive "$commit" | tar -xm -C "$folder/source" || die "git lacks $commit; fetch the whole history"
    # Our own target folder has most of its dependencies already. Settings that no other build has
    # keep cargo from taking it for today's program, which is put back in place after this.
    cargo build --locked --manifest-path "$folder/source/Cargo.toml" --target-dir "$TARGET" \
        --config profile.dev.package.cryobox.opt-level=0 --config profile.dev.package.cryobox.codegen-units=8
    cp "$TARGET/debug/cryobox" "$CRYOBOX_TEST_EARLIER"
    # The linters would find its settings.
    rm -r "$folder/source"
}

# Clippy's driver is the compiler here, so that one pass both lints and builds. A pass of its own
# would go through every dependency again.
with_clippy() {
    RUSTC_WORKSPACE_WRAPPER=$(command -v clippy-driver) CLIPPY_ARGS=-Dwarnings "$@"
}

# These are quick to run, and much quicker to compile without optimisation.
unit_tests() {
    with_clippy cargo test --locked --lib --config profile.dev.package.cryobox.opt-level=0 "$@"
}

compile() {
    [[ $mode != upgrade ]] || build_release
    with_clippy cargo build --locked --bins --test '*' --bench '*'
    [[ $mode != suite ]] || unit_tests --no-run
    export CRYOBOX=$TARGET/debug/cryobox
}

lint() {
    cargo fmt --check
    rustfmt --check --edition 2024 fuzz/src/bin/*.rs
    git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck -x
    "$VENV/bin/ruff" check --no-cache .
    "$VENV/bin/ruff" format --no-cache --check .
    "$VENV/bin/mypy" --strict --cache-dir "$TARGET/mypy" --allow-subclassing-any --ignore-missing-imports src examples
    $CLIENTS/node_modules/.bin/biome ci --colors=off .
    $CLIENTS/node_modules/.bin/tsc --project $CLIENTS/tsconfig.json
    $CLIENTS/node_modules/.bin/tsc --project $CLIENTS/tsconfig.console.json
}

import_images() (
    unset CRYOBOX_CONFIG
    export CRYOBOX_STATE_DIR=$TEST_IMAGES
    trap 'as_root "$CRYOBOX" stop' EXIT
    scripts/fetch-images.sh "${IMAGES[@]}"
)

# The tests spend much of their time waiting, so more of them run at once than there are cores.
run_tests() {
    with_clippy cargo test --locked --test '*' -- --test-threads "$(($(nproc) + 1))" "$@" "${filter[@]}"
}

mkdir -p "$TARGET"
: >"$TIMES"
trap print_times EXIT
phase "Setting up" ensure_tools
# Building the images leaves a core idle, so the compiler works meanwhile.
say "Building the images, with their log in $TARGET/images.log"
phase "Building the images" scripts/fetch-images.sh --no-import "${IMAGES[@]}" >"$TARGET/images.log" 2>&1 &
images=$!
[[ $mode != suite ]] || ((${#filter[@]})) || phase "Linting" lint
case $mode in
    bench | soak) phase "Compiling" build release ;;
    *) phase "Compiling, with clippy" compile ;;
esac
wait "$images" || die "cannot build the images: $(tail -n 30 "$TARGET/images.log")"
phase "Importing the images" import_images

# Only the test programs run as root, so that the build's files stay the user's.
if ((EUID != 0)); then
    host=$(rustc -vV | sed -n 's/^host: //p' | tr a-z- A-Z_)
    export "CARGO_TARGET_${host}_RUNNER=sudo --preserve-env=CRYOBOX_RUNSC,CRYOBOX_TEST_EARLIER,CRYOBOX_TEST_KILLS,CRYOBOX_TEST_SEED,CRYOBOX_TEST_SLEEPERS,CRYOBOX_TEST_SOAK,CRYOBOX_TEST_STORAGE,PATH"
fi
case $mode in
    suite)
        phase "Unit tests" unit_tests -- "${filter[@]}"
        phase "Integration tests" run_tests
        ;;
    upgrade) phase "Testing an upgrade" run_tests an_earlier_program ;;
    bench) phase "Benchmarking" cargo bench --locked --bench speed -- "${filter[@]}" ;;
    soak)
        export CRYOBOX_TEST_SOAK=${CRYOBOX_TEST_SOAK:-30}
        phase "Soaking" cargo test --locked --release --test soak -- --ignored --nocapture
        ;;
    slow)
        phase "Checking the dependencies" check_dependencies
        phase "Installing from conda-forge" install_from_conda
        phase "Testing the packages" tests/packaged.sh
        phase "Testing the deployments" tests/deployed.sh
        phase "Integration tests" run_tests --ignored
        ;;
esac
