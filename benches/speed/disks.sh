#!/usr/bin/env bash
# Runs in a sandbox, and makes what the tools in disks.rs work on.
set -euo pipefail
packages=/usr/lib/python3/dist-packages

# A wheel of sympy's sources: about 1,500 files.
mkdir -p wheel/sample-1.dist-info
(cd $packages && find sympy -name '*.py' -print0 | xargs -0 cp --parents -t ~/wheel)
printf 'Metadata-Version: 2.1\nName: sample\nVersion: 1\n' >wheel/sample-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >wheel/sample-1.dist-info/WHEEL
: >wheel/sample-1.dist-info/RECORD
(cd wheel && python3 -m zipfile -c ../sample-1-py3-none-any.whl ./*)

# npm itself, which bundles its dependencies: about 2,000 files.
tar -czf npm-1.tgz -C /opt/node/lib/node_modules --exclude .bin --transform 's/^npm/package/' npm

mv wheel repository
git -C repository init -q
git -C repository add .
git -C repository -c user.name=a -c user.email=a@example.com commit -qm all

mkdir c tests
for n in {1..40}; do
    printf '#include <stdio.h>\n#include <stdlib.h>\nint f%d(int x) { return printf("%%d", abs(x)); }\n' "$n" >"c/f$n.c"
    printf 'import pytest\n@pytest.mark.parametrize("n", range(10))\ndef test(tmp_path, n):\n    assert (tmp_path / "f").write_text(str(n))\n' >"tests/test_$n.py"
done
echo 'int main(void) { return 0; }' >c/main.c
# shellcheck disable=SC2016 # These are make's own.
printf 'VPATH = ../c\nCFLAGS = -O2\nmain: $(patsubst ../c/%%.c,%%.o,$(wildcard ../c/*.c))\n' >c/Makefile
