# shellcheck shell=bash
# A real etcd and nodes in a temporary folder, on a part of loopback's addresses of their own.
# Source it after packages.sh, with the program's path in $nvmerail.
# shellcheck disable=SC2154

net=127.$((1 + RANDOM % 250)).$((RANDOM % 250))
declare -A running=()

stop() {
    local name
    for name in "$@"; do
        { kill "${running[$name]}" && wait "${running[$name]}"; } 2>/dev/null || true
        unset "running[$name]"
    done
}

# Takes a name, what its log says once it is ready, and the command.
start() {
    : >"$1.log"
    timeout --kill-after 15 3600 "${@:3}" >"$1.out" 2>"$1.log" &
    running[$1]=$!
    until grep -q "$2" "$1.log"; do
        kill -0 "${running[$1]}" 2>/dev/null || die "$1 did not start: $(<"$1.log")"
        sleep 0.05
    done
}

# Takes a name, and waits for that command to succeed.
finish() {
    wait "${running[$1]}" || die "$1 failed: $(<"$1.log")"
    unset "running[$1]"
}

start_node() { start "$1" 'ready after' "$nvmerail" serve -c "$1/node.toml"; }

# Takes the folder to work below. All of it is gone when the script ends.
make_cluster() {
    local peer=http://$net.1:2380
    work=$(realpath "$(mktemp -d "$1/nvmerail-cluster.XXXXXX")")
    trap 'stop "${!running[@]}"; rm -rf "$work"' EXIT
    cd "$work" || exit
    unset NVMERAIL_TOKEN_FILE NVMERAIL_NICS
    export NVMERAIL_ETCD=http://$net.1:2379 NVMERAIL_SERVER=tcp://$net.1:7400
    start etcd 'client requests' etcd --data-dir etcd --initial-cluster "default=$peer" \
        --listen-client-urls "$NVMERAIL_ETCD" --advertise-client-urls "$NVMERAIL_ETCD" \
        --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer"
    "$nvmerail" cluster init >/dev/null
}

# Takes its number, and further options of `init`.
make_node() {
    "$nvmerail" init "node-$1" --etcd "$NVMERAIL_ETCD" --node "node-$1" --listen "tcp://$net.$1:7400" "${@:2}" >/dev/null
}
