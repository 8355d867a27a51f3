#!/usr/bin/env bash
# Runs on the host, with the new root as its argument. Debian's Node is past its end of life, so
# this takes Node's own release or, where that is unreachable, conda-forge's build of it.
set -euo pipefail

MAJOR=24
TYPESCRIPT=5.9
root=$1
releases=${NODE_URL:-https://nodejs.org/dist/latest-v$MAJOR.x}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if curl -fsSL --connect-timeout 10 -o "$work/sums" "$releases/SHASUMS256.txt"; then
    architecture=$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/')
    read -r sum file < <(grep -- "-linux-$architecture.tar.gz$" "$work/sums")
    curl -fsSL -o "$work/node.tar.gz" "$releases/$file"
    echo "$sum  $work/node.tar.gz" | sha256sum --check --quiet
    mkdir "$root/opt/node"
    tar -xzf "$work/node.tar.gz" -C "$root/opt/node" --strip-components=1 --no-same-owner
elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --root-prefix "$work" --always-copy --override-channels -c conda-forge \
        --prefix "$root/opt/node" --relocate-prefix /opt/node "nodejs=$MAJOR"
else
    echo "error: $releases is unreachable; set NODE_URL to a mirror, or install micromamba" >&2
    exit 1
fi

ln -s /opt/node/bin/{node,npm,npx} "$root/usr/local/bin/"
mkdir -p "$root/opt/node/etc"
printf 'prefix=/usr/local\nfund=false\naudit=false\nupdate-notifier=false\n' >"$root/opt/node/lib/node_modules/npm/npmrc"
# Native modules build with the headers that came with Node. npm warns of this setting in an npmrc.
sed -i "/^process.title/a process.env.npm_config_nodedir ??= '/opt/node'" \
    "$root/opt/node/lib/node_modules/npm/node_modules/node-gyp/bin/node-gyp.js"
# From here, so that the host's mirror and certificates apply.
"$root/opt/node/bin/node" "$root/opt/node/lib/node_modules/npm/bin/npm-cli.js" \
    install --global --silent --ignore-scripts --cache "$work/npm" --prefix "$root/usr/local" "typescript@$TYPESCRIPT"
