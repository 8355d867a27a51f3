#!/usr/bin/env bash
# Checks the files in deploy/ and scripts/try-cluster.sh, in a network that has no way out.
#
# Usage: tests/deployed.sh [image] [kubernetes] [nomad] [try]
#
#   image       builds the Dockerfile with cryobox, and runs a sandbox in a container of it
#   kubernetes  that, and then gives the manifests to an API server and runs their pod with runc
#   nomad       runs the job on two clients, through an update and a drain
#   try         runs the script, follows its instructions, and stops it
#
# The default is all of them. CRYOBOX names the program. scripts/test.sh runs this once runsc and the
# base image's tarball are there.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../scripts/lib.sh"
# shellcheck source=scripts/servers.sh
source "$REPO/scripts/servers.sh"

# The addresses are from a range for documentation.
NETWORK=192.0.2
SERVERS=$NETWORK.100
PUBLIC_HOST=cryobox.example.com
DEBIAN=$TARGET/deployed-debian.tar
CHECKS=(image kubernetes nomad try)

install_tools() {
    has micromamba || die "this test needs micromamba; install it"
    ensure_packages jq mmdebstrap openssl umoci
    ensure_servers
    [[ -x $TARGET/nomad/bin/nomad ]] || micromamba create -qy -p "$TARGET/nomad" -c conda-forge 'nomad>=1.11'
    [[ -x $TARGET/kubernetes/bin/kubectl ]] ||
        micromamba create -qy -p "$TARGET/kubernetes" -c conda-forge etcd kubernetes-client kubernetes-server
    # It is unpacked rather than installed, since the package conflicts with Docker's own.
    [[ -x $TARGET/runc/usr/sbin/runc ]] || (
        mkdir -p "$TARGET/runc" && cd "$TARGET/runc"
        apt_update
        apt-get download -qq -o APT::Sandbox::User=root runc
        dpkg-deb --extract runc_*.deb .
    )
    [[ $DEBIAN -nt $REPO/deploy/Dockerfile ]] || build_debian
    "$REPO/scripts/fetch-images.sh" --no-import base
}

# Stands in for the Dockerfile's base. Its apt has already downloaded what the build will ask for.
build_debian() {
    local mirror packages
    say "Building a minimal Debian"
    mirror=$(host_mirror Debian)
    packages=$(sed -n '/apt-get install/{n;s/\\//p}' "$REPO/deploy/Dockerfile")
    # shellcheck disable=SC2016 # The hook's shell expands it.
    as_root mmdebstrap --quiet --mode=root --format=tar --variant=apt --skip=cleanup/apt \
        --customize-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install -qq --download-only '"$packages" \
        trixie - ${mirror:+"deb $mirror trixie main"} </dev/null >"$DEBIAN.partial"
    mv "$DEBIAN.partial" "$DEBIAN"
}

# Usage: expect WHAT WANTED FOUND
expect() {
    [[ $3 == "$2" ]] || die "$1: wanted '$2', and found '$3'"
    echo "ok: $1"
}

# Usage: prints WANTED COMMAND...
prints() { [[ $("${@:2}") == "$1" ]]; }

# Gives a host the address $NETWORK.NUMBER, in a network namespace of that number.
add_network() {
    ip netns add "$1"
    ip link add "host$1" type veth peer name uplink netns "$1"
    ip link set "host$1" master hub up
    ip -n "$1" address add "$NETWORK.$1/24" dev uplink
    ip -n "$1" link set uplink up
    ip -n "$1" link set lo up
}

# Usage: call NUMBER TOOL JSON. Calls a host as a load balancer would, and prints the result.
call() {
    jq -n --arg name "$2" --argjson arguments "$3" \
        '{jsonrpc: "2.0", id: 1, method: "tools/call", params: {$name, $arguments}}' |
        request --json @- -H "Host: $public_host" -H "Authorization: Bearer $token" \
            -H 'Accept: application/json, text/event-stream' "http://$NETWORK.$1:8750/mcp" |
        sed -n 's/^\(data: \)\?{/{/p' |
        jq 'select(.id == 1) | if .result and (.result.isError | not) then .result.structuredContent else error end'
}

run_code() {
    call "$1" runCode "$(jq -n --arg code "$2" '{sandbox_id: "demo", language: "bash", $code}')" | jq -r .stdout
}

# The sandbox gets a variable and a process, neither of which is in any file.
create_sandbox() {
    call "$1" createSandbox '{"sandbox_name": "demo", "image": "base"}' >/dev/null
    run_code "$1" 'count=0; sleep 1d >/dev/null 2>&1 & sleeper=$!' >/dev/null
    count=0
}

# Usage: expect_memory WHEN NUMBER. The count changes each time, so an older save would not pass.
expect_memory() {
    # shellcheck disable=SC2016 # The sandbox's shell expands these.
    expect "the sandbox has its variable and its process $1" $((++count)) \
        "$(run_code "$2" 'kill -0 $sleeper && echo $((++count))')"
}

holder() { call "$1" listSandboxes '{"sandbox_id": "demo"}' | jq -r '.sandboxes[0].host'; }

is_ready() { request --max-time 2 "http://$NETWORK.$1:8750/readyz"; }

# Usage: make_bundle NUMBER FILTER [JQ_OPTION...]. Describes a privileged container of the image.
make_bundle() {
    mkdir -p "$work/pod$1/upper" "$work/pod$1/work" "$work/pod$1/rootfs" "$work/pod$1/state"
    mount -t overlay -o "lowerdir=$work/../image/bundle/rootfs,upperdir=$work/pod$1/upper,workdir=$work/pod$1/work" \
        overlay "$work/pod$1/rootfs"
    jq --arg number "$1" --arg state "$work/pod$1/state" --arg cgroup "/$cgroup/pod$1" "${@:3}" \
        --arg capabilities "$(setpriv --dump | sed -n 's/^Capability bounding set: //p')" '
        ($capabilities | ascii_upcase | split(",") | map("CAP_" + .)) as $all
        | .process += {terminal: false, noNewPrivileges: false, rlimits: [],
            capabilities: {bounding: $all, effective: $all, permitted: $all}}
        | .linux += {maskedPaths: [], readonlyPaths: [], cgroupsPath: $cgroup,
            devices: [{path: "/dev/loop-control", type: "c", major: 10, minor: 237}],
            resources: {devices: [{allow: true, access: "rwm"}]}}
        | (.linux.namespaces[] | select(.type == "network")).path = "/run/netns/" + $number
        | (.mounts[] | select(.destination | startswith("/sys"))).options -= ["ro"]
        | (.mounts[] | select(.destination == "/var/lib/cryobox")) += {type: "bind", source: $state, options: ["bind"]}
        | '"$2" "$work/../image/bundle/config.json" >"$work/pod$1/config.json"
}

start_container() { start "$work/pod$1.log" runc run --bundle "$work/pod$1" "pod$1"; }

inside() { runc exec "pod$1" cryobox "${@:2}"; }

stop_container() {
    runc kill "pod$1" TERM
    wait "$2" || die "the daemon failed as it stopped: $(tail -n 20 "$work/pod$1.log")"
}

import_base() { inside "$1" image import base /var/lib/cryobox/base.tar.gz; }

check_image() {
    local builder=("$CRYOBOX" --state-dir "$work/builder" --config "$work/builder.toml")
    mkdir -p "$work/context/gvisor-bin"
    cp "$CRYOBOX" "$work/context/cryobox"
    cp "$CRYOBOX_RUNSC" "$work/context/runsc"
    [[ ! -d ${CRYOBOX_RUNSC%/*}/gvisor-bin ]] || cp -r "${CRYOBOX_RUNSC%/*}/gvisor-bin" "$work/context"
    printf 'pool_size = 0\ntemplates = false\n' >"$work/builder.toml"
    start "$work/builder.log" "${builder[@]}" serve
    await "the daemon" "$work/builder.log" test -S "$work/builder/control.sock"
    "${builder[@]}" image import debian "$DEBIAN"
    "${builder[@]}" image build -t cryobox --network none --build-arg BASE=debian \
        -f "$REPO/deploy/Dockerfile" "$work/context"
    mkdir "$work/layout"
    "${builder[@]}" image save cryobox | tar -x -C "$work/layout"
    stop TERM "${STARTED[-1]}"
    umoci unpack --image "$work/layout:$(umoci ls --layout "$work/layout")" "$work/bundle"

    add_network 1
    make_bundle 1 .
    cp "$IMAGE_CACHE/base.tar.gz" "$work/pod1/state"
    start_container 1
    await "the container" "$work/pod1.log" runc exec pod1 test -S /run/cryobox/control.sock
    import_base 1
    expect "the image's own command runs a sandbox" 42 "$(inside 1 run --image base -l bash -c 'expr 6 \* 7')"
    stop_container 1 "${STARTED[-1]}"
}

start_api_server() {
    local secret
    secret=$(openssl rand -hex 16)
    echo "$secret,admin,admin,system:masters" >"$work/tokens.csv"
    openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
    start "$work/etcd.log" etcd --data-dir "$work/etcd" --unsafe-no-fsync
    start "$work/api.log" kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$work/certificates" \
        --bind-address 127.0.0.1 --advertise-address $SERVERS --service-cluster-ip-range 198.51.100.0/24 \
        --token-auth-file "$work/tokens.csv" --authorization-mode RBAC --allow-privileged \
        --service-account-issuer https://example.com --service-account-key-file "$work/accounts.key" \
        --service-account-signing-key-file "$work/accounts.key"
    export KUBECONFIG=$work/kubeconfig KUBECACHEDIR=$work/cache
    jq -n --arg token "$secret" --arg authority "$work/certificates/apiserver.crt" '{
        apiVersion: "v1", kind: "Config", "current-context": "test",
        clusters: [{name: "test", cluster: {server: "https://127.0.0.1:6443", "certificate-authority": $authority}}],
        users: [{name: "test", user: {$token}}],
        contexts: [{name: "test", context: {cluster: "test", user: "test", namespace: "cryobox"}}]
    }' >"$KUBECONFIG"
    await "the API server" "$work/api.log" kubectl get --raw /readyz
}

apply() { kubectl apply --server-side --validate=strict --warnings-as-errors "$@"; }

# Usage: make_pod NUMBER. Does what a kubelet would with the objects that the API server holds.
make_pod() {
    # shellcheck disable=SC2016 # These are jq's variables.
    make_bundle "$1" '
        $pod.containers[0] as $it
        | {"status.podIP": $address, "spec.nodeName": ("node" + $number)} as $fields
        | .process.args = $it.command
        | .process.env += [$it.env[] | .name + "=" + $fields[.valueFrom.fieldRef.fieldPath]]
        | .process.env += [$secret.data | to_entries[] | .key + "=" + (.value | @base64d)]
        | .linux.resources.memory.limit = ($it.resources.limits.memory | rtrimstr("Gi") | tonumber * 1073741824)
        | (.mounts[] | select(.source == $state)).destination = ($it.volumeMounts[] | select(.name == "state").mountPath)
        | .mounts += [$it.volumeMounts[] | select(.name == "config")
            | {destination: .mountPath, type: "bind", source: $config, options: ["bind", "ro"]}]' \
        --arg address "$NETWORK.$1" --arg config "$work/config" --argjson pod "$pod" \
        --argjson secret "$(kubectl get secret -o json "$(jq -r '.containers[0].envFrom[0].secretRef.name' <<<"$pod")")"
}

check_kubernetes() {
    local pod number path from to pods=() manifests=$REPO/deploy/kubernetes.yaml
    start_api_server
    apply -f "$manifests"
    expect "the API server refuses a misspelt field" 1 \
        "$(sed s/readinessProbe/readyProbe/ "$manifests" | apply --dry-run=server -f - 2>&1 | grep -c 'readyProbe.*not declared')"
    pod=$(kubectl get daemonset cryobox -o json | jq .spec.template.spec)
    kubectl create serviceaccount default
    jq '{apiVersion: "v1", kind: "Pod", metadata: {name: "cryobox"}, spec: .}' <<<"$pod" | apply --dry-run=server -f -

    start_postgres "$work" $SERVERS 5432
    start_s3 "$work" $SERVERS 9000
    env | grep -E '^(PGPASSWORD|AWS_)' | kubectl create secret generic cryobox --from-env-file /dev/stdin
    mkdir "$work/config"
    kubectl get configmap cryobox -o json | jq -r '.data["config.toml"]' |
        sed "s|^database = .*|database = '$DATABASE'|; s|^bucket = .*|bucket = '$BUCKET'|" >"$work/config/config.toml"
    public_host=cryobox.cryobox.svc:8750
    for number in 2 3; do
        add_network $number
        make_pod $number
        start_container $number
        pods[number]=$!
        await "the pod" "$work/pod$number.log" is_ready $number
    done
    for path in $(jq -r '.containers[0] | (.startupProbe, .livenessProbe, .readinessProbe).httpGet.path' <<<"$pod"); do
        expect "a probe of $path passes" 200 "$(request -o /dev/null -w '%{http_code}' "http://$NETWORK.2:8750$path")"
    done
    expect "the hosts have their nodes' names and their pods' limit" "node2 8192 node3 8192" \
        "$(inside 2 host ls --json | jq -r 'map(.name, .memory_mb) | join(" ")')"
    cp "$IMAGE_CACHE/base.tar.gz" "$work/pod2/state"
    import_base 2
    token=$(inside 3 token create test)
    create_sandbox 2
    from=$(holder 2) && from=${from#node} to=$((5 - from))
    stop_container "$from" "${pods[from]}"
    expect "the sandbox has left the pod that stopped" "node$to" "$(holder $to)"
    expect_memory "on the other pod" $to

    # The pod that replaces it has another address, and only the state folder of the old one.
    umount "$work/pod$from/rootfs"
    add_network 4
    mkdir "$work/pod4"
    mv "$work/pod$from/state" "$work/pod4"
    make_pod 4
    sed -i "s/=node4/=node$from/" "$work/pod4/config.json"
    start_container 4
    pods[4]=$!
    await "the new pod" "$work/pod4.log" is_ready 4
    expect "the new pod is the same host" "ready ready" "$(inside 4 host ls --json | jq -r 'map(.state) | join(" ")')"
    stop_container $to "${pods[to]}"
    expect_memory "after both pods have stopped" 4
    inside 4 token rm test --kill
    stop_container 4 "${pods[4]}"
}

# Usage: start_nomad NAME ADDRESS SETTINGS [COMMAND...]. It looks for no cloud, Consul or Docker.
start_nomad() {
    cat >"$work/$1.hcl" <<HCL
name                 = "$1"
data_dir             = "$work/$1"
bind_addr            = "$2"
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
$3
HCL
    start "$work/$1.log" env -i PATH="$PATH" "${@:4}" nomad agent -config "$work/$1.hcl"
}

start_nomad_client() {
    add_network "$1"
    start_nomad "node$1" "$NETWORK.$1" "
client {
  enabled           = true
  servers           = [\"$SERVERS\"]
  network_interface = \"uplink\"
  cpu_total_compute = 4000
  max_kill_timeout  = \"30m\"
  meta {
    cryobox_state_dir = \"$work/state$1\"
  }
  options = {
    \"driver.allowlist\"     = \"raw_exec\"
    \"fingerprint.denylist\" = \"env_aws,env_azure,env_digitalocean,env_gce,consul,vault\"
  }
}
plugin \"raw_exec\" {
  config {
    enabled = true
  }
}" nsenter --net="/run/netns/$1"
}

ask_nomad() { request "$NOMAD_ADDR/v1/$1" | jq -r "$2"; }

# Waits for the deployment, which succeeds only once every allocation has passed its checks.
run_job() {
    timeout 600 nomad job run -var database="$DATABASE" -var bucket="$BUCKET" -var runsc="$CRYOBOX_RUNSC" \
        -var public_url="https://$PUBLIC_HOST" -var memory_mb=4096 -var program="$1" -var settings='pool_size = 0' \
        -var http_settings='allowed_origins = []' -var cluster_settings='lease_seconds = 40' \
        "$REPO/deploy/cryobox.nomad.hcl" >>"$work/job.log" || die "the job failed: $(tail -n 30 "$work/job.log")"
    expect "the deployment succeeds" successful "$(ask_nomad job/cryobox/deployment .Status)"
}

on_node() {
    local allocation
    allocation=$(ask_nomad job/cryobox/allocations ".[] | select(.NodeName == \"node$1\" and .ClientStatus == \"running\").ID")
    nomad alloc exec -i=false -t=false "$allocation" "$CRYOBOX" "${@:2}"
}

check_nomad() {
    local from to node secrets
    # Nomad's clients all use the same cgroups, so ours could disturb another.
    [[ -z $(find /sys/fs/cgroup -name nomad -o -name nomad.slice) ]] ||
        die "this machine has Nomad's cgroups; run this on one without a Nomad client"
    touch "$work/owns-cgroups"
    nomad fmt -check "$REPO/deploy/cryobox.nomad.hcl"
    start_postgres "$work" $SERVERS 5432
    start_s3 "$work" $SERVERS 9000
    export NOMAD_ADDR=http://$SERVERS:4646 NOMAD_CLI_SHOW_HINTS=false
    start_nomad server $SERVERS $'server {\n  enabled = true\n  bootstrap_expect = 1\n}'
    # A client that comes before the server has its keys waits long to try again.
    mapfile -t secrets < <(env | grep -E '^(PGPASSWORD|AWS_)')
    await "Nomad's server" "$work/server.log" nomad var put nomad/jobs/cryobox "${secrets[@]}"
    start_nomad_client 5
    start_nomad_client 6
    await "Nomad's clients" "$work/node6.log" prints 2 ask_nomad nodes 'map(select(.Status == "ready")) | length'
    public_host=$PUBLIC_HOST

    run_job "$CRYOBOX"
    expect "both hosts are in the service" 2 "$(ask_nomad service/cryobox length)"
    expect "both hosts are ready" "node5 ready node6 ready" "$(on_node 5 host ls --json | jq -r 'map(.name, .state) | join(" ")')"
    on_node 5 image import base "$IMAGE_CACHE/base.tar.gz"
    token=$(on_node 6 token create test)
    create_sandbox 5
    expect_memory "at first" 6

    cp "$CRYOBOX" "$work/cryobox-next"
    run_job "$work/cryobox-next"
    expect "the update has replaced both allocations" "0 complete,0 complete,1 running,1 running" \
        "$(ask_nomad job/cryobox/allocations 'map("\(.JobVersion) \(.ClientStatus)") | sort | join(",")')"
    # shellcheck disable=SC2016 # This is jq's variable.
    expect "one host was back before the other stopped" true "$(ask_nomad job/cryobox/allocations '
        def times($type): [.TaskStates.daemon.Events[] | select(.Type == $type).Time];
        (map(select(.JobVersion == 1) | times("Started")[]) | min) < (map(times("Killing")[]) | max)')"
    expect_memory "after the update" 5

    from=$(holder 5) && from=${from#node} to=$((11 - from))
    node=$(ask_nomad nodes ".[] | select(.Name == \"node$from\").ID")
    timeout 600 nomad node drain -enable -yes "$node"
    await "the drain" "$work/node$from.log" prints 1 ask_nomad job/cryobox/allocations 'map(select(.ClientStatus == "running")) | length'
    expect "the sandbox has left the drained node" "node$to" "$(holder $to)"
    expect_memory "after the drain" $to

    # Hibernation saves it, so the crash loses nothing.
    call $to updateSandbox '{"sandbox_id": "demo", "hibernate": true}' >/dev/null
    run_code $to true >/dev/null
    kill -KILL "$(<"$work/state$to/daemon.pid")"
    await "a restart" "$work/node$to.log" prints 1 ask_nomad job/cryobox/allocations 'map(.TaskStates.daemon.Restarts) | add'
    await "the new daemon" "$work/node$to.log" is_ready $to
    expect_memory "after a crash of the daemon" $to

    nomad job stop -detach cryobox
    await "the job's end" "$work/node$to.log" prints complete ask_nomad job/cryobox/allocations 'map(.ClientStatus) | unique[]'
    expect "no daemon was killed as it stopped" "0 0 0 0" "$(ask_nomad job/cryobox/allocations \
        'map(.TaskStates.daemon.Events | map(select(.Type == "Terminated")) | last | .ExitCode + .Signal) | join(" ")')"
}

check_try() {
    local script folder from processes victim
    processes=$(pgrep -c .)
    # A job in the background would otherwise ignore Ctrl-C.
    start "$work/try.log" env --default-signal=INT "$REPO/scripts/try-cluster.sh" base
    script=$!
    await "the script" "$work/try.log" grep 'To see a host fail' "$work/try.log"
    folder=$(sed -n 's/^==> Starting .* in //p' "$work/try.log")
    expect "its token works" 200 "$(request -o /dev/null -w '%{http_code}' http://127.0.0.1:8763/metrics \
        -H "Authorization: Bearer $(sed -n 's/^Token: //p' "$work/try.log")")"
    eval "$(grep '^    on() ' "$work/try.log")"
    eval "$(grep '^    on ' "$work/try.log" | sed /drain/Q)"
    from=$(on a ls --json | jq -r '.. | .host? // empty')
    expect "its example keeps a variable through a drain" 7 \
        "$(eval "$(grep '^    on ' "$work/try.log" | sed -n "/drain/,\${s/HOST/$from/;p}")" | sed 1d | jq -r .stdout)"

    # A host that is killed leaves its sandbox running.
    from=$(on a ls --json | jq -r '.. | .host? // empty')
    victim=$(sed -n "s/^Host $from: .* process \([0-9]*\),.*/\1/p" "$work/try.log")
    kill -KILL "$victim"
    kill -INT -- "-$script"
    wait "$script" || die "the script failed as it stopped: $(tail -n 20 "$work/try.log")"
    [[ ! -e $folder ]] || die "the script has left $folder"
    await_count "$processes"
}

await_count() {
    for _ in {1..20}; do
        (($(pgrep -c .) > $1)) || break
        sleep 0.5
    done
    expect "it leaves no process" "$1" "$(pgrep -c .)"
}

# Runs one check as the first process of its own namespaces, so that all that it starts ends with it.
isolated() {
    work=$1/$2 cgroup=${1##*/}
    PATH=$TARGET/nomad/bin:$TARGET/kubernetes/bin:$TARGET/runc/usr/sbin:$PATH
    unset CRYOBOX_STATE_DIR CRYOBOX_CONFIG http_proxy https_proxy HTTP_PROXY HTTPS_PROXY "${!NOMAD_@}"
    mkdir -m 755 "$work"
    mount -t tmpfs -o mode=755 none /run
    ip link set lo up
    ip link add hub type bridge
    ip address add $SERVERS/24 dev hub
    ip link set hub up
    "check_$2"
}

clean_up() {
    local file
    trap '' INT TERM
    while read -r file; do remove_sandboxes "${file%/live/*}"; done < <(find "$top" -maxdepth 4 -name cgroup.json)
    remove_cgroups "${top##*/}"
    [[ ! -f $top/nomad/owns-cgroups ]] || { remove_cgroups nomad && remove_cgroups nomad.slice; }
    remove_folder "$top"
}

case ${1-} in
    -h | --help) usage ;;
    --isolated) isolated "${@:2}" ;;
    --as-root)
        top=$(mktemp -d /var/tmp/cryobox-deployed-XXXXXX)
        trap clean_up EXIT
        chmod 755 "$top"
        for check in "${@:2}"; do
            say "Checking: $check"
            unshare --net --pid --mount-proc --kill-child "$0" --isolated "$top" "$check"
        done
        ;;
    *)
        checks=()
        for check in "$@"; do [[ " ${CHECKS[*]} " == *" $check "* ]] || die "there is no check '$check'; see --help"; done
        for check in "${CHECKS[@]}"; do
            [[ $# != 0 && " ${*/kubernetes/image kubernetes} " != *" $check "* ]] || checks+=("$check")
        done
        find_program
        install_tools
        as_root env CRYOBOX="$(realpath "$CRYOBOX")" CARGO_TARGET_DIR="$TARGET" CRYOBOX_IMAGE_CACHE="$IMAGE_CACHE" \
            CRYOBOX_RUNSC="$(realpath "$(command -v "${CRYOBOX_RUNSC:-runsc}")")" "$0" --as-root "${checks[@]}"
        ;;
esac
