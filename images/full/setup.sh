#!/bin/sh
# Runs inside the new root, after the recipes that it includes.
set -eu

# matplotlib takes a missing glyph from the next family that is listed.
echo 'font.family: DejaVu Sans, Noto Sans CJK JP' > /var/cache/matplotlib/matplotlibrc

# The python image's list of fonts lacks those that were installed since.
rm /var/cache/matplotlib/fontlist-*.json
MPLCONFIGDIR=/var/cache/matplotlib MPLBACKEND=Agg python3 -c 'import matplotlib.pyplot'
