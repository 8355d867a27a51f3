#!/bin/sh
# Runs inside the new root, after the base recipe.
set -eu

# The whole root is disposable, so pip may install into it (PEP 668 forbids that by default).
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
cat > /etc/pip.conf <<'PIP'
[global]
break-system-packages = true
disable-pip-version-check = true
root-user-action = ignore
PIP

# matplotlib scans every font on its first import unless it finds this cache.
MPLCONFIGDIR=/var/cache/matplotlib MPLBACKEND=Agg python3 -c 'import matplotlib.pyplot'
