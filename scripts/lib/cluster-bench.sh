# shellcheck shell=bash
# What the benchmarks of two nodes share. Source it after cluster.sh, with the script's arguments.
# shellcheck disable=SC2154,SC2034

rounds=${1:-9} parent=${2:-/var/tmp}
[[ $rounds =~ ^[1-9][0-9]*$ && -d $parent ]] || DIE_STATUS=2 die "usage: scripts/${0##*/} [ROUNDS [FOLDER with 16 GiB free on a disk]]"
provide cc jq
require_rust
{ is_met jq && provide_unpacked "$root/target/etcd" etcd etcd-server; } || die "the benchmark needs jq and etcd"
built=$(cargo build --manifest-path "$root/Cargo.toml" --release --locked --bin nvmerail --bench bare --message-format json-render-diagnostics)
nvmerail=$(jq -r 'select(.executable and .target.name == "nvmerail").executable' <<<"$built")
bare=$(jq -r 'select(.executable and .target.name == "bare").executable' <<<"$built")

choose_cpus

BENCH=("$nvmerail" bench --json --depth 32 --time 3s)

quietly() { "$@" &>said || die "$(<said)"; }

# Takes a line to put at the top of their configs.
restart_nodes() {
    for node in node-1 node-2; do
        [ -z "${running[$node]:-}" ] || stop $node
        { echo "$1" && cat $node/plain.toml; } >$node/node.toml
        start_node $node
    done
}

# Takes how many keys all nodes are to hold together. They delete their old copies after a move has ended.
settle() {
    until "$nvmerail" cluster status --json | jq -e ".moves == [] and .problems == [] and ([.shards[].keys] | add) == $1" >/dev/null; do sleep 0.2; done
}

rate_in() { jq '.runs[0].ops_per_s' "$1"; }

# Takes a row's name, and an expression.
record() { jq -n "$2" >>"$1.row"; }

# Takes a node, and prints an expression for the MiB that it has copied in a second, as it has logged them.
learning_rate() { sed -n 's|.*no slot is left to take.* bytes=\([0-9]*\) seconds=\([0-9.]*\).*|\1 / 1048576 / \2|p' "$1.log"; }

bare_copy_rate() {
    timeout 60 taskset -c "$server_cpu" "$bare" from.img --copy-to to.img --client-cpu "$client_cpu" --size 1048576 --depth 64 --seconds 3 | jq .ops
}

make_two_nodes() {
    make_cluster "$parent"
    for number in 1 2; do make_node $number --drives 1 --size 6GiB; done
    # Each would otherwise choose the same core.
    sed "s/^workers.*/cpus = [$server_cpu]/" node-1/node.toml >node-1/plain.toml
    sed "s/^workers.*/cpus = [$client_cpu]/" node-2/node.toml >node-2/plain.toml
    for file in from.img to.img; do dd if=/dev/urandom of=$file bs=4M count=512 iflag=fullblock oflag=direct status=none; done
}

# Takes how many, each of 1 MiB.
store_values() {
    mkdir values
    head -c 1M /dev/urandom >values/1
    for ((number = 2; number <= $1; number++)); do ln values/1 values/$number; done
    quietly "$nvmerail" put -r values v/
}

# Takes a row's name, and its words.
show() { jq -rs --arg name "$2" 'sort | map(. * 100 | round / 100) | "\($name): \(.[length / 2 | floor]) (\(first) to \(last))"' "$1.row"; }
