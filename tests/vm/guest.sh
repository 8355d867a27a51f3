#!/usr/bin/env bash
# Runs as root in the guest of scripts/test-vm.sh, once for each boot.
#
# alice uses the service. bob is not in its group, and so has a daemon of his own. With
# --debian-runsc, the set-up keeps whichever runsc the host has passed on.
# shellcheck disable=SC2016 # The sandbox expands these.
set -euo pipefail
shopt -s inherit_errexit

step() { echo "[$(cut -d. -f1 /proc/uptime) s] $*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

report_and_power_off() {
    journalctl --no-pager --boot --lines 40 --unit cryobox --unit 'user@*'
    tail -n 30 /home/bob/.local/state/cryobox/daemon.log || true
    systemctl poweroff --force --force
}

# With no more of an environment than an MCP client passes on.
as() {
    local user=$1
    shift
    setpriv --reuid "$user" --regid "$user" --init-groups --reset-env -- "$@"
}

expect() { [[ $2 == "$1" ]] || fail "expected '$1', got '$2'"; }

eventually() {
    for _ in {1..240}; do
        "$@" && return
        sleep 0.5
    done
    fail "it never came true that: $*"
}

# Usage: call USER TOOL FILTER [ARGUMENTS], on the user's sandbox that BOX names.
call() {
    as "$1" cryobox call "$2" "$(jq -c --arg id "${BOX:-box}" '. + {sandbox_id: $id}' <<<"${4:-"{}"}")" | jq -r "$3"
}

run() { call "$1" runCommand "$2" "$(jq -cn --arg cmd "$3" '{cmd: $cmd, wait: 300}')"; }

check_variable() {
    expect $'42\nnull' "$(call "$1" runCode '(.stdout | rtrimstr("\n")), .rolled_back_to' '{"language": "bash", "code": "echo $k"}')"
}

cgroup_of() {
    local id instance
    id=$(call "$1" listSandboxes '.sandboxes[0].sandbox_id')
    journalctl --sync
    instance=$(cat "/home/$1/.local/state/cryobox/daemon.log" 2>/dev/null || journalctl --unit cryobox --output cat)
    instance=$(sed -n "/$id/s/.*instance=\"\(.*\)\"/\1/p" <<<"$instance" | tail -n 1)
    find /sys/fs/cgroup -type d -name "$instance"
}

has_current_runsc() { [[ $(runsc flags 2>&1) == *'size={size}'* ]]; }

has_host_storage() { [[ -e /var/lib/cryobox/private/disks/pool.btrfs ]]; }

no_sandbox_runs() { [[ -z $(find /sys/fs/cgroup -type d -name 'sbx-*' -path "*$1*") ]]; }

create() {
    local new='{"sandbox_name": "box", "cpus": 1, "memory_mb": 256, "disk_mb": 64}'
    as "$1" cryobox call createSandbox "$new" | jq -r '.notes // [] | join(" ")'
    call "$1" runCode empty '{"language": "bash", "code": "k=42"}'
}

check_limits() {
    local cgroup
    cgroup=$(cgroup_of "$1")
    step "$1's sandbox is in $cgroup"
    expect '100000 100000' "$(<"$cgroup/cpu.max")"
    expect $(((256 + 2304) << 20)) "$(<"$cgroup/memory.max")"
    expect 8192 "$(<"$cgroup/pids.max")"
    expect 256 "$(run "$1" .stdout "free -m | awk '/Mem/ {print \$2}'")"
    expect out_of_memory "$(run "$1" .status 'dd if=/dev/zero of=/dev/null bs=600M count=99')"
    run "$1" empty 'for _ in 1 2 3; do timeout 3 sh -c "while :; do :; done" & done; wait'
    (($(awk '/nr_throttled/ {print $2}' "$cgroup/cpu.stat") > 0)) || fail "the CPU limit never held it back"
    check_variable "$1"
}

# Not zeros, whose blocks an autosave in the middle would free.
check_disk_limit() {
    local run
    run=$(run "$1" . 'yes | head -c 100M > big; rm big')
    [[ $run == *'No space left'* || $run == *'quota exceeded'* ]] || fail "no disk limit: $run"
}

# The service's own confinement must let it close a sandbox's disk.
check_full_host() {
    ! has_host_storage || return 0
    fallocate -l $(($(df --output=avail -m /var/lib/cryobox | tail -n 1) - 20))M /var/lib/filler
    sleep 5
    [[ $(run "$1" .stderr 'head -c 1M /dev/zero > big; rm big') == *'No space left'* ]] || fail "no guard"
    rm /var/lib/filler
}

# The guest has no way out, so a denial and an exposed port stand for the rest.
check_network() {
    local port
    [[ $(run "$1" '.notes | join(" ")' 'curl -s 198.51.100.1') == *'not a public address'* ]] || fail "no gateway"
    run "$1" empty 'git init -q --bare r && git daemon --export-all --base-path=. --detach'
    port=$(call "$1" exposePort .host_port '{"port": 9418}')
    greets() { as "$1" bash -c "exec 3<>/dev/tcp/127.0.0.1/$port; printf '0017git-upload-pack /r\\0' >&3; read -rn 4 -u 3"; }
    eventually greets "$1"
    run "$1" empty 'pkill git'
}

# Sandboxes lie under their own unit, and not under the daemon's.
check_unit_memory() {
    systemctl set-property --runtime cryobox MemoryMax=2G
    systemctl set-property --runtime cryobox-sandboxes MemoryMax=3G
    sleep 3
    [[ $(cryobox call createSandbox '{"memory_mb": 4000}' 2>&1) == *'at most 3072'* ]] || fail "the unit's limit does not count"
    systemctl set-property --runtime cryobox MemoryMax=infinity
    systemctl set-property --runtime cryobox-sandboxes MemoryMax=infinity
}

# A privileged container sees its own cgroup as the root, with processes in it, and a copy of /dev.
check_container() (
    top=/sys/fs/cgroup/system.slice/container.service
    export CRYOBOX_STATE_DIR=/var/tmp/container
    step "Running in a container"
    systemd-run --quiet --unit container --property Delegate=yes --property MemoryMax=2G \
        --setenv CRYOBOX_STATE_DIR=$CRYOBOX_STATE_DIR unshare --mount --cgroup sh -ec '
        umount --lazy /sys/fs/cgroup
        mount -t cgroup2 none /sys/fs/cgroup
        mount -t tmpfs none /media
        cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/loop-control /media
        mount --move /media /dev
        cryobox serve &
        exec sleep infinity'
    eventually test -S $CRYOBOX_STATE_DIR/control.sock
    cryobox image import base /mnt/cache/base.tar.gz
    expect 1524 "$(cryobox call createSandbox '{"sandbox_name": "box", "image": "base"}' | jq .memory_mb)"
    expect 42 "$(cryobox call runCommand '{"sandbox_id": "box", "cmd": "expr 6 \\* 7", "wait": 300}' | jq -r .stdout)"
    [[ $(cryobox call createSandbox '{"memory_mb": 2049}' 2>&1) == *'at most 2048'* ]] || fail "the container's limit does not count"
    expect $(((2048 - 204) << 20)) "$(cat $top/cryobox-*/memory.max)"
    expect '' "$(<$top/cgroup.procs)"
    cryobox call killSandbox '{"sandbox_id": "box"}' >/dev/null
    cryobox stop
    systemctl stop container
    rm -rf $CRYOBOX_STATE_DIR
)

# Leaves a sandbox with a file and a variable, and asks for no save. Prints a time after both.
work_unsaved() {
    local cell='{"language": "bash", "code": "k=43; echo kept > f; sleep 1; date +%s", "wait": 300}'
    expect null "$(as "$1" cryobox call createSandbox '{"sandbox_name": "fresh", "memory_mb": 256}' | jq .expires_at)"
    BOX=fresh call "$1" runCode .stdout "$cell"
}

# Overwrites three files in turn, without end. At any one moment, each has the round of the one
# before it or the round before that, which is also what a database relies on.
start_writer() {
    local loop='while ((++n)); do for f in a b c; do printf "%9s %s\n" $n $EPOCHSECONDS 1<>$f; done; done'
    as alice cryobox create --name writer --memory 256 --cpus 0.3 >/dev/null
    BOX=writer call alice runCommand empty "$(jq -cn --arg cmd "$loop" '{cmd: $cmd, background: true}')"
}

check_writer() {
    local files a written b c
    files=$(BOX=writer run alice .stdout 'cat a b c' | xargs)
    read -r a written b _ c _ <<<"$files"
    step "The files have rounds $a, $b and $c, from $(($(</root/cut) - written)) s before the cut"
    ((a >= b && b >= c && a - c <= 1)) || fail "the disk is not as it was at one moment"
    (($(</root/cut) - written <= 30)) || fail "the disk is too old"
}

is_saved_since() { (($(BOX=fresh call "$1" listSandboxes '.sandboxes[0].saved_at // 0') >= $2)); }

log_in() {
    systemd-run --quiet --collect --unit "login-$1" runuser --login "$1" --command 'sleep infinity'
    eventually systemctl is-active --quiet "user@$(id -u "$1")"
}

check_service() {
    local sentry file notes
    step "Installing the service, twice"
    CRYOBOX=/mnt/cryobox /mnt/scripts/install.sh --debian-runsc --user alice base
    notes=$(create alice)
    expect '' "$notes"
    CRYOBOX=/mnt/cryobox /mnt/scripts/install.sh --debian-runsc --user alice
    ! has_current_runsc || has_host_storage || fail "the service has no host storage"
    check_variable alice
    check_limits alice
    check_disk_limit alice
    check_full_host alice
    check_network alice
    check_unit_memory
    [[ $(cgroup_of alice) == */cryobox-sandboxes.service/* ]] || fail "the sandbox is outside its unit"

    step "A member of the group gets her downloads, and nothing else"
    run alice empty 'echo hers > f'
    file=$(call alice downloadSandboxFiles '.files[0].host_path' '{"path": "f"}')
    expect hers "$(as alice cat "$file")"
    if as bob cat "$file" || as alice ls /var/lib/cryobox/private || as alice cryobox stop; then
        fail "that should have been refused"
    fi

    step "Killing the daemon"
    sentry=$(head -n 1 "$(cgroup_of alice)/cgroup.procs")
    kill -9 "$(</run/cryobox/daemon.pid)"
    check_variable alice
    expect "$sentry" "$(head -n 1 "$(cgroup_of alice)/cgroup.procs")"

    step "Restarting the service"
    systemctl restart cryobox
    expect hibernated "$(call alice listSandboxes '.sandboxes[0].state')"
    check_variable alice

    step "Root's commands start the service rather than a daemon of their own"
    cryobox stop
    cryobox image ls
    expect "$(systemctl show --value --property MainPID cryobox)" "$(</run/cryobox/daemon.pid)"
    check_variable alice
}

check_rootless() {
    local notes
    step "Setting up without root"
    log_in bob
    install -d -o bob /home/bob/.cache /home/bob/.cache/cryobox
    install -o bob /mnt/cache/* /home/bob/.cache/cryobox
    as bob cryobox setup --debian-runsc base
    notes=$(create bob)
    [[ $(cgroup_of bob) == */user@*.service/* ]] || fail "the sandbox is not under the user's systemd"
    check_limits bob
    if has_current_runsc; then
        expect '' "$notes"
        check_disk_limit bob
    else
        expect 'disk_mb is not enforced' "${notes%%,*}"
    fi

    step "Killing the user's daemon"
    kill -9 "$(</home/bob/.local/state/cryobox/daemon.pid)"
    check_variable bob
    check_limits bob
    check_network bob

    step "Logging out"
    loginctl terminate-user bob
    eventually no_sandbox_runs user@
    eventually test ! -e "/run/user/$(id -u bob)"
    systemctl stop login-bob || true
    log_in bob
    check_variable bob
}

first_boot() {
    cp -r /mnt/bin/. /usr/local/bin
    mkdir -p /root/.cache && cp -r /mnt/cache /root/.cache/cryobox
    useradd --create-home alice
    useradd --create-home bob
    check_service
    check_rootless
    check_container
    step "Rebooting"
    trap - EXIT
    systemctl reboot
}

second_boot() {
    local alices bobs
    log_in bob
    check_variable alice
    check_variable bob
    ! has_host_storage || start_writer
    alices=$(work_unsaved alice)
    bobs=$(work_unsaved bob)
    # A real machine has saved by then. The emulator may need longer.
    sleep 10
    eventually is_saved_since alice "$alices"
    eventually is_saved_since bob "$bobs"
    step "Cutting the power, $(($(date +%s) - bobs)) s after the last call"
    date +%s >/root/cut && sync /root/cut /root
    echo b >/proc/sysrq-trigger
}

third_boot() {
    local user
    log_in bob
    for user in alice bob; do
        expect $'43\nkept' "$(BOX=fresh call "$user" runCode .stdout '{"language": "bash", "code": "echo $k; cat f", "wait": 300}')"
    done
    ! has_host_storage || check_writer
    as bob cryobox stop
    expect $'42\n\ntrue' "$(call alice runCode '.stdout, .state_lost' '{"language": "bash", "code": "echo $k"}')"
    step "Uninstalling"
    /mnt/scripts/install.sh --uninstall --purge
    no_sandbox_runs '' || fail "a cgroup is left"
    for path in /usr/local/bin/cryobox /var/lib/cryobox /run/cryobox /etc/cryobox /etc/systemd/system/cryobox*; do
        [[ ! -e $path ]] || fail "$path is left"
    done
    echo "ALL PASSED"
    trap - EXIT
    systemctl poweroff
}

export TERM=dumb
trap report_and_power_off EXIT
cd /
echo >>/root/boots && sync
step "$(systemctl --version | head -n 1), Linux $(uname -r)"
case $(wc -l </root/boots) in
    1) first_boot ;;
    2) second_boot ;;
    *) third_boot ;;
esac
