#!/usr/bin/env bash
# Runs a cluster of three hosts on this machine, until Ctrl-C. Nothing of it is kept.
#
# Usage: scripts/try-cluster.sh [--debian-runsc] [--port PORT] [IMAGE]
#
#   --debian-runsc  keep the runsc that is installed, or take Debian's, rather than gVisor's release
#   --port PORT     the first of the eight ports of 127.0.0.1 that it takes (default: 8761)
#   IMAGE           a folder of images/ (default: python)
#
# Installs gVisor, PostgreSQL and an S3 server if they are missing, and builds the image. It builds
# cryobox too, unless CRYOBOX names the program. Run it as root, or as a user who may use sudo.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/servers.sh
source "$REPO/scripts/servers.sh"

HOSTS=(a b c)

arguments=("$@") runsc=upstream port=8761 image=python daemons=()
while (($#)); do
    case $1 in
        --debian-runsc) runsc=debian ;;
        --port)
            port=${2-}
            [[ $port =~ ^[1-9][0-9]{3,4}$ ]] || port=0
            ((port >= 1024 && port <= 65528)) || die "--port takes a number from 1024 to 65528"
            shift
            ;;
        -h | --help) usage ;;
        -*) die "unknown option '$1'; see --help" ;;
        *) image=$1 ;;
    esac
    shift
done
[[ $image =~ ^[a-z0-9-]+$ && -d $REPO/images/$image ]] || die "there is no recipe '$image' in images/"

set_up() {
    # An installed program may be older than the checkout, and know nothing of clusters.
    [[ -n ${CRYOBOX-} ]] || build release
    CRYOBOX=$(command -v "$CRYOBOX") || die "CRYOBOX names no program; correct it, or unset it"
    CRYOBOX=$(realpath "$CRYOBOX")
    ensure_runsc "$runsc"
    ensure_servers
    "$REPO/scripts/fetch-images.sh" --no-import "$image"
    warn_of_runsc
}

# Usage: start_host INDEX
start_host() {
    local name=${HOSTS[$1]} http=127.0.0.1:$((port + $1))
    cat >"$work/$name.toml" <<TOML
default_image = "$image"

[http]
listen = "$http"

[cluster]
database = "$DATABASE"
bucket = "$BUCKET"
address = "127.0.0.1:$((port + 3 + $1))"
name = "$name"
lease_seconds = 10
TOML
    start "$work/$name.log" "$CRYOBOX" --state-dir "$work/$name" --config "$work/$name.toml" serve
    daemons+=($!)
    await "host $name" "$work/$name.log" request "http://$http/readyz"
}

clean_up() {
    local name
    # The terminal may be gone, and no step may keep the next from running.
    trap '' INT TERM HUP PIPE
    set +e
    say "Stopping the cluster"
    stop TERM "${daemons[@]}" 2>/dev/null
    stop INT "${STARTED[@]:0:1}"
    stop TERM "${STARTED[@]}"
    for name in "${HOSTS[@]}"; do remove_sandboxes "$work/$name"; done
    remove_folder "$work"
}

explain() {
    local index sudo=${SUDO_USER:+sudo }
    say "The cluster is ready. Ctrl-C stops it, and removes all that it holds."
    echo
    for index in "${!HOSTS[@]}"; do
        echo "Host ${HOSTS[index]}: http://127.0.0.1:$((port + index))/mcp, process ${daemons[index]}, log $work/${HOSTS[index]}.log"
    done
    cat <<TEXT
Token: $1

An MCP client can use any of them, with the header "Authorization: Bearer TOKEN". Or try this in
another terminal:

    on() { $sudo${CRYOBOX@Q} --state-dir "$work/\$1" "\${@:2}"; }
    on a host ls
    on a create --name demo
    on b call runCode '{"sandbox_id": "demo", "language": "bash", "code": "x=6"}'
    on a ls
    on a host drain HOST    # the one that has the sandbox
    on c call runCode '{"sandbox_id": "demo", "language": "bash", "code": "expr \$x + 1"}'

To see a host fail, run: ${sudo}kill -KILL PROCESS
TEXT
}

# What is built and downloaded stays the user's, and only the rest runs as root.
[[ -n ${CRYOBOX_IS_SET_UP-} ]] || set_up
if ((EUID != 0)); then
    as_root env CRYOBOX_IS_SET_UP=1 CRYOBOX="$CRYOBOX" CARGO_TARGET_DIR="$TARGET" \
        CRYOBOX_IMAGE_CACHE="$IMAGE_CACHE" "$0" "${arguments[@]}"
    exit
fi

[[ -z $(ss -Hltn "sport >= :$port and sport <= :$((port + 7))") ]] ||
    die "a port from $port to $((port + 7)) is in use; choose others with --port"
unset CRYOBOX_CONFIG CRYOBOX_CGROUP
work=$(mktemp -d /var/tmp/cryobox-cluster-XXXXXX)
trap clean_up EXIT
trap 'exit 0' INT TERM HUP
chmod 755 "$work"

say "Starting PostgreSQL, an S3 server and three hosts in $work"
start_postgres "$work" 127.0.0.1 $((port + 6))
start_s3 "$work" 127.0.0.1 $((port + 7))
for index in "${!HOSTS[@]}"; do start_host "$index"; done

say "Importing the $image image"
"$CRYOBOX" --state-dir "$work/a" image import "$image" "$IMAGE_CACHE/$image.tar.gz" >&2
token=$("$CRYOBOX" --state-dir "$work/a" token create try)
explain "$token"
wait "${daemons[@]}" 2>/dev/null || true
