#!/usr/bin/env bash
# Fuzzes the parsers, one after another. A finding belongs in fuzz/seeds, where the tests replay it.
#
# Usage: scripts/fuzz.sh [SECONDS [TARGET...]]
#
#   SECONDS  for each target [default: 600]
#   TARGET   archive, arguments, dns, frames, rules, sniff or unpack [default: all]
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$REPO"

[[ ${1-} != -* ]] || usage
seconds=${1:-600} targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <(ls fuzz/seeds)

ensure_rust
ensure_packages g++
PATH=$PATH:$TARGET/tools/bin
has cargo-fuzz || cargo install --debug --locked --root "$TARGET/tools" cargo-fuzz
cp Cargo.lock fuzz/
cp fuzz/manifest.toml fuzz/Cargo.toml
# Sanitizers need a nightly compiler, and these parsers have no unsafe code.
cargo fuzz build --sanitizer none --codegen-units 16 --target-dir "$TARGET/fuzz"

# Unpacking writes files. If it ever strayed, it should find none that it may write.
work=$(mktemp -d /dev/shm/cryobox-fuzz-XXXXXX) as_nobody=()
((EUID != 0)) || as_nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)
for target in "${targets[@]}"; do
    say "Fuzzing $target in $work"
    cp -r "fuzz/seeds/$target" "$work/$target-corpus"
    cp "$TARGET"/fuzz/*/release/"$target" "$work"
    ((EUID != 0)) || chown -R 65534 "$work"
    TMPDIR=$work "${as_nobody[@]}" "$work/$target" "$work/$target-corpus" -artifact_prefix="$work/" \
        -max_total_time="$seconds" -timeout=10 -print_final_stats=1 || die "$target has a finding, in $work"
done
rm -rf "$work"
