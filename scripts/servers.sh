# shellcheck shell=bash
# A throw-away PostgreSQL and S3 server for a cluster on one machine, and the means to remove all of
# it again. Source lib.sh first. All but the functions that install need root.

MOTO=$TARGET/moto
STARTED=()

# The package starts a server of its own, which nobody has asked for. One whose settings were there
# before is somebody's, with its data.
ensure_postgres() {
    ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || return 0
    local before folder
    before=$(compgen -G '/etc/postgresql/*/main'; compgen -G '/var/lib/postgresql/*/main') || true
    ensure_packages postgresql
    [[ -z $before ]] || return 0
    for folder in $(compgen -G '/etc/postgresql/*/main'); do
        as_root pg_dropcluster --stop "$(basename "${folder%/main}")" main
    done
}

ensure_servers() {
    local wanted
    ensure_packages curl iproute2 python3-venv
    ensure_postgres
    wanted=$(grep -iE '^(moto|flask)' "$REPO/tests/clients/requirements.txt")
    [[ ! -f $MOTO/installed || $(<"$MOTO/installed") != "$wanted" ]] || return 0
    say "Installing Moto, an S3 server"
    /usr/bin/python3 -m venv --clear "$MOTO"
    xargs "$MOTO/bin/pip" install -q --no-compile <<<"$wanted"
    echo "$wanted" >"$MOTO/installed"
}

# Usage: start LOG COMMAND... It gets a session of its own, so that Ctrl-C reaches only the script,
# which can then stop things in order.
start() {
    setsid "${@:2}" </dev/null >>"$1" 2>&1 &
    STARTED+=($!)
}

# Usage: await WHAT LOG COMMAND... Tries the command until it succeeds, for up to five minutes. It
# gives up at once if the process that was started last has ended.
await() {
    local deadline=$((SECONDS + 300))
    until "${@:3}" >/dev/null 2>&1; do
        if ((SECONDS > deadline)) || ! is_running "${STARTED[-1]}"; then
            die "gave up waiting for $1; $2 ends with:"$'\n'"$(tail -n 20 "$2")"
        fi
        sleep 0.3
    done
}

# Only our own children count, since the id of one that has ended may be another's by now.
is_running() { jobs -pr | grep -x "$1" >/dev/null; }

# Usage: stop SIGNAL PID... Those that take more than a minute are killed.
stop() {
    local pid deadline=$((SECONDS + 60))
    for pid in "${@:2}"; do ! is_running "$pid" || kill "-$1" "$pid" || true; done
    for pid in "${@:2}"; do
        while is_running "$pid" && ((SECONDS < deadline)); do sleep 0.2; done
        ! is_running "$pid" || kill -KILL "$pid" || true
        wait "$pid" 2>/dev/null || true
    done
}

request() { curl -fsS --noproxy '*' --max-time 120 "$@"; }

# Usage: start_postgres FOLDER ADDRESS PORT. Sets DATABASE, and exports its password.
start_postgres() {
    local programs data=$1/postgres
    local as_nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups env -C / LC_ALL=C)
    programs=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
    PGPASSWORD=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    export PGPASSWORD DATABASE=postgres://cryobox@$2:$3/postgres
    install -d -m 700 -o 65534 "$data"
    echo "$PGPASSWORD" >"$data/password"
    "${as_nobody[@]}" "$programs/initdb" --no-sync --encoding UTF8 --auth scram-sha-256 \
        --username cryobox --pwfile "$data/password" "$data/data" >/dev/null
    echo 'host all all samenet scram-sha-256' >"$data/data/pg_hba.conf"
    start "$data.log" "${as_nobody[@]}" "$programs/postgres" -D "$data/data" -h "$2" -p "$3" -k ''
    await PostgreSQL "$data.log" "$programs/pg_isready" -h "$2" -p "$3"
}

# Usage: start_s3 FOLDER ADDRESS PORT. Sets BUCKET, and exports the variables that lead to it.
start_s3() {
    unset "${!AWS_@}"
    export AWS_ACCESS_KEY_ID=cryobox AWS_SECRET_ACCESS_KEY=not-a-secret AWS_REGION=us-east-1
    export AWS_ENDPOINT_URL=http://$2:$3 BUCKET=s3://cryobox/cluster NO_PROXY=$2 no_proxy=$2
    start "$1/s3.log" "$MOTO/bin/moto_server" -H "$2" -p "$3"
    await "the S3 server" "$1/s3.log" request -X PUT "$AWS_ENDPOINT_URL/cryobox"
}

# Usage: remove_cgroups NAME. Kills whatever is in the cgroups of that name, and removes them.
remove_cgroups() {
    local folder
    find /sys/fs/cgroup -depth -type d \( -name "$1" -o -path "*/$1/*" \) 2>/dev/null |
        while read -r folder; do
            for _ in {1..50}; do
                ! rmdir "$folder" 2>/dev/null && [[ -d $folder ]] || break
                grep -vx 0 "$folder/cgroup.procs" | xargs -r kill -KILL 2>/dev/null || true
                sleep 0.1
            done
        done || true
}

# Usage: remove_sandboxes STATE_FOLDER. Those of a daemon that was killed are still running.
remove_sandboxes() {
    local name
    name=$(grep -soE 'cryobox-[0-9a-f]{12}' "$1/live/cgroup.json" | sed -n 1p) || return 0
    remove_cgroups "$name"
}

# Removes a folder, and first whatever is mounted in it.
remove_folder() {
    findmnt -rno TARGET | awk -v top="$1/" 'index($0, top) == 1' | sort -r | xargs -r umount --lazy
    rm -rf --one-file-system "$1"
}
