# shellcheck shell=bash
# All rounds of one comparison of reads from Python, in slices, for scripts/bench-peers. Source it after alternate.sh.
# Each takes the size and the length of a batch, and leaves its rounds in "results".
# shellcheck disable=SC2154 # as in alternate.sh

export PYTHONPATH=$root/python/benches:$root/python/tests/engines PYTHONDONTWRITEBYTECODE=1 LMCACHE_TRACK_USAGE=false

# Also takes the sides besides the ceiling.
run_loads() {
    launch_ceiling "$MIB" $(($1 * $2 / MIB)) --batches
    kill -STOP -- "-$group"
    limit=$((8 * seconds * rounds + 240)) limited taskset -c "$client_cpu" "$engines/bin/python" -m loads --size "$1" --batch "$2" \
        --values "$(count_of_values "$1")" --rounds "$rounds" --seconds "$seconds" --out results "${@:3}" "bare=stopped=$group" &>log ||
        die "the reads from Python failed: $(tail log)"
    for group in "${launched[@]}"; do
        kill -0 "$group" 2>/dev/null || die "a program ended early: $(tail ./*.log)"
    done
    end_launched
    format_again
}

loads_of_the_client() {
    local url bench master_port
    # `bench` needs room for values of its own.
    mkdir second
    (cd second && make_drive)
    launch_node second second/node.toml
    launch_bench "$1" "$2" 10000
    bench=${launched[0]},$group
    kill -STOP -- "-${launched[0]}" "-$group"

    master_port=$(free_port)
    launch master taskset -c "$server_cpu" "$engines/bin/mooncake_master" --rpc_port "$master_port"
    await master grep -qs 'service_ready=' master.log
    launch segment taskset -c "$server_cpu" "$engines/bin/python" -uc \
        "import loads, signal; store = loads.join_mooncake('127.0.0.1:$master_port', 3 << 30); print('joined'); signal.pause()"
    await segment grep -qs joined segment.out

    launch_node node node.toml
    run_loads "$@" "ours=nvmerail=$url" "peer=stopped=$bench" "mooncake=mooncake=127.0.0.1:$master_port"
    rm -r second
}

loads_of_lmcache() {
    local url port
    port=$(free_port)
    launch redis taskset -c "$server_cpu" redis-server --bind 127.0.0.1 --port "$port" --save ''
    await redis grep -qs 'Ready to accept' redis.out
    launch_node node node.toml
    run_loads "$@" "ours=lmcache=$url" "peer=lmcache=redis://127.0.0.1:$port"
}
