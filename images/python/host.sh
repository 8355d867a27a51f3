#!/usr/bin/env bash
# Runs on the host, with the new root as its argument. Debian has no Parquet engine for pandas. Of
# the two, fastparquet is the one that is small, and that pandas loads only when it needs it.
set -euo pipefail

root=$1
libraries=$root/usr/lib/$(uname -m)-linux-gnu
loader=("$libraries"/ld-linux-*.so.*)
python=$(readlink "$root/usr/bin/python3")

# The image's own pip, but from here, so that the host's mirror and certificates apply.
PYTHONHOME=$root/usr PYTHONPATH=$root/usr/lib/python3/dist-packages \
    "${loader[0]}" --library-path "$libraries" "$root/usr/bin/$python" -B -m pip install \
    --quiet --no-cache-dir --no-deps --only-binary :all: --root-user-action ignore \
    --target "$root/usr/local/lib/$python/dist-packages" 'fastparquet==2024.11.*' cramjam fsspec
