#!/bin/sh
# Runs inside the new root, after the recipes that it includes.
set -eu

# Go ships its standard library as source, so a first program would otherwise compile all of it.
echo 'GOCACHE=/var/cache/go' >> "$(HOME=/tmp go env GOROOT)/go.env"
HOME=/tmp go build std
rm -rf /tmp/.config
