# shellcheck shell=bash
# One run of nvmerail or of a peer, for scripts/bench-peers. Source it.
# Each runs in the current folder, and leaves in "figures" a JSON object with some of: gib (a second),
# ops (a second), p50 (in microseconds) and cpu (microseconds for each operation).
# shellcheck disable=SC2154 # the script sets nvmerail, loop_bench, bare_bench, seconds, server_cpu and client_cpu

MIB=1048576
# The drive file, and the part of it that the values fill and the peers use.
DRIVE_MIB=2048 USED_MIB=1750 METADATA_MIB=120
server=''

limited() { timeout --kill-after 5 "${limit:-$((seconds + 120))}" "$@"; }

# Takes what its log says once it is ready, and its command.
start_server() {
    truncate -s 0 server.log status
    timeout --kill-after 5 $((seconds + 240)) "${@:2}" >status 2>server.log &
    server=$!
    until grep -qs "$1" server.log status; do
        kill -0 "$server" 2>/dev/null || die "$2 did not start: $(cat server.log status)"
        sleep 0.05
    done
}

stop_server() {
    [ -n "$server" ] || return 0
    kill "$server" 2>/dev/null || true
    wait "$server" || true
    server=''
}

free_port() {
    local port
    while port=$((20000 + RANDOM % 10000)) && grep -qi ":$(printf %04x $port) " /proc/net/tcp; do :; done
    echo "$port"
}

make_drive() {
    limited "$nvmerail" init . --drives 1 --size ${DRIVE_MIB}MiB --max-keys 450000 \
        --listen tcp://127.0.0.1:0 --listen redis://127.0.0.1:0 >/dev/null
    sed -i "s/^workers.*/cpus = [$server_cpu]/; s/^pages.*/pages = \"2m\"/; s/^backend.*/backend = \"uring\"/" node.toml
    printf '[uring]\nfixed_buffers = true\n' >>node.toml
}

# Takes their size. A value over 64 KiB has a header page for each MiB.
count_of_values() { echo $((USED_MIB * MIB / ($1 > 65536 ? $1 + 4096 * (($1 + MIB - 1) / MIB) : $1))); }

# Takes the client's CPUs, the operation, the size, the depth and further options.
bench() {
    limited taskset -c "$1" "$nvmerail" bench --json --op "$2" --size "$3" --depth "$4" --time "$seconds" \
        --keys "$(count_of_values "$3")" "${@:5}" 2>log >report || die "bench failed: $(<log)"
    jq '.runs[0] | {gib: .gib_per_s, ops: .ops_per_s, p50: .latency_us.p50, cpu: .busy_cpu_us_per_op}' report >figures
}

nvmerail_local() { bench "$client_cpu,$server_cpu" "$@" --local -c node.toml; }

nvmerail_tcp() {
    start_server '^}' "$nvmerail" serve --json -c node.toml
    bench "$client_cpu" "$@" --server "$(jq -r '.shards[0].listen[0]' status)"
    stop_server
}

# Takes the size, the depth and further options.
bare() {
    limited taskset -c "$server_cpu" "$bare_bench" drive-0.img --size "$1" --depth "$2" --seconds "$seconds" "${@:3}" >figures
}

# Takes their share of the operations in percent, the size and further options.
bare_puts() {
    bare "$2" 32 --put-percent "$1" "${@:3}"
    format_again
}

# Takes the name of the variable that has the program's path.
the_loop() { TMPDIR=$PWD limited taskset -c "$client_cpu,$server_cpu" "${!1}" loop 1 >figures; }

# Takes the direction, and further options.
run_fio() {
    limited taskset -c "$server_cpu" fio --name peer --filename drive-0.img --offset ${METADATA_MIB}m \
        --size ${USED_MIB}m --rw "rand$1" --bs 1028k --blockalign 4k --norandommap --direct 1 \
        --iodepth 32 --iomem mmaphuge --hugepage-size 2m --time_based \
        --ramp_time 300ms --runtime "$seconds" --output-format json "${@:2}" >report
    jq '.jobs[0] | {gib: ((.read.bw_bytes + .write.bw_bytes) / 1073741824),
        cpu: ((.usr_cpu + .sys_cpu) * 10000 / (.read.iops + .write.iops))}' report >figures
}

fio_reads_and_a_crc() {
    run_fio read --readonly --ioengine io_uring --fixedbufs --registerfiles
    limited taskset -c "$server_cpu" "$loop_bench" memory 1 | jq -s add figures - >report
    mv report figures
}

# Not through io_uring: with fixed buffers, fio 3.33 builds syncs that the kernel refuses, and does not notice.
fio_writes() {
    run_fio write --ioengine libaio --fdatasync 32
    format_again
}

fio_mixed() {
    run_fio rw --rwmixread 75 --ioengine libaio --fdatasync 32
    format_again
}

format_again() {
    limited "$nvmerail" format -c node.toml --destroy drive-0.img >/dev/null 2>log || die "format failed: $(<log)"
}

# These two take the size, random or sequential, read or write, the depth, and the file, all of which they use.
nvmerail_raw() {
    printf 'time = %s\nwarm_up = "300ms"\n[[workload]]\nsize = "%s"\npattern = "%s"\nread_percent = %s\ndepth = %s\n' \
        "$seconds" "$1" "$2" "$([ "$3" = read ] && echo 100 || echo 0)" "$4" >profile.toml
    # With no limits the verdict is "incomplete", and so the exit status 1.
    limited taskset -c "$server_cpu" "$nvmerail" qualify "$5" --json --profile profile.toml --pages 2m \
        --backend uring --destroy "$5" --out qualified 2>log >report || true
    jq -e 'select(.finished).drives[0].measurements[0] | {ops: .ops_per_s, p50: .latency_us.p50}' report >figures ||
        die "qualify failed: $(<log)"
}

# As qualify does, it polls, reaps and submits 8 at a time, and changes a little of each sector that it writes again.
fio_raw() {
    local batch=$(($4 < 8 ? $4 : 8))
    limited taskset -c "$server_cpu" fio --name peer --filename "$5" --bs "$1" --iodepth "$4" \
        --rw "$([ "$2" = random ] && echo "rand$3" || echo "$3")" --norandommap --direct 1 --scramble_buffers 1 \
        --ioengine io_uring --fixedbufs --registerfiles --iomem mmaphuge --hugepage-size 2m \
        --iodepth_batch_submit "$batch" --iodepth_batch_complete_min 0 --iodepth_batch_complete_max 8 \
        --lat_percentiles 1 --time_based --ramp_time 300ms --runtime "$seconds" --output-format json >report
    # qualify also ends with a flush. Without one, the next contender would share the disk with these writes.
    sync --data "$5"
    jq ".jobs[0].$3 | {ops: .iops, p50: (.lat_ns.percentile[\"50.000000\"] / 1000)}" report >figures
}

# Takes the size and the depth. Leaves the commands of a target and of its initiator in two arrays.
prepare_spdk() {
    local port nqn=nqn.2026-01.example:peer memory=(--no-pci --huge-unlink --mem-size 512)
    port=$(free_port)
    jq -n --arg file "$PWD/drive-0.img" --arg port "$port" --arg nqn $nqn '{subsystems: [
        {subsystem: "bdev", config: [
            {method: "bdev_aio_create", params: {name: "drive", filename: $file, block_size: 4096, readonly: true}}]},
        {subsystem: "nvmf", config: [
            {method: "nvmf_create_transport", params: {trtype: "TCP"}},
            {method: "nvmf_create_subsystem", params: {nqn: $nqn, allow_any_host: true}},
            {method: "nvmf_subsystem_add_ns", params: {nqn: $nqn, namespace: {bdev_name: "drive"}}},
            {method: "nvmf_subsystem_add_listener", params: {nqn: $nqn,
                listen_address: {trtype: "TCP", adrfam: "IPv4", traddr: "127.0.0.1", trsvcid: $port}}}]}]}' >target.json
    spdk_target=(nvmf_tgt --cpumask "[$server_cpu]" "${memory[@]}" --rpc-socket "$PWD/rpc" --json target.json)
    spdk_initiator=(spdk_nvme_perf --core-mask "[$client_cpu]" --hugemem-size 256 --io-size "$1" --io-depth "$2"
        --io-pattern randread --enable-tcp-ddgst --enable-sw-latency-tracking
        --transport "trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:$port subnqn:$nqn")
}

# Takes the size and the depth.
spdk_tcp() {
    prepare_spdk "$@"
    start_server "Listening on" "${spdk_target[@]}"
    limited "${spdk_initiator[@]}" --warmup-time 1 --time "$seconds" &>report || die "spdk_nvme_perf failed: $(<report)"
    stop_server
    awk '$1 == "Total" { ops = $3; gib = $4 / 1024 } $1 == "50.00000%" { p50 = $3 + 0 }
        END { if (!ops || !p50) exit 1; printf "{\"ops\": %f, \"gib\": %f, \"p50\": %f}\n", ops, gib, p50 }' report >figures ||
        die "spdk_nvme_perf gave no figures: $(<report)"
}

redis_sets() {
    local port requests=3000
    port=$(free_port)
    mkdir -p redis
    start_server "Ready to accept" taskset -c "$server_cpu" redis-server --bind 127.0.0.1 --port "$port" --dir redis \
        --save '' --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0
    # It takes a count and no time, so a warm-up finds the count.
    for _ in warm-up measurement; do
        limited taskset -c "$client_cpu" redis-benchmark -h 127.0.0.1 -p "$port" -t set -d 4096 -c 32 -r $((USED_MIB * MIB / 4096)) \
            -n "$requests" --csv | awk -F '"' '$2 == "SET" { printf "{\"ops\": %f}\n", $4 }' >figures
        requests=$(jq ".ops * $seconds | ceil" figures)
    done
    stop_server
    rm -r redis
}

# Takes the port. It stores every key that it will pick from, since a miss would count as a GET.
large_gets() {
    local keys=$((USED_MIB * MIB / (MIB + 4096))) requests=1000 key misses
    head -c $MIB /dev/urandom >value
    for ((key = 0; key < keys; key++)); do
        # shellcheck disable=SC2016 # the dollar signs are the protocol's
        printf '*3\r\n$3\r\nSET\r\n$16\r\nkey:%012d\r\n$%d\r\n' "$key" $MIB && cat value && printf '\r\n'
    done | limited redis-cli -h 127.0.0.1 -p "$1" --pipe >log || die "redis-cli failed: $(<log)"
    for _ in warm-up measurement; do
        limited taskset -c "$client_cpu" redis-benchmark -h 127.0.0.1 -p "$1" -t get -c 32 -r "$keys" -n "$requests" --csv |
            awk -F '"' '$2 == "GET" { printf "{\"ops\": %f, \"gib\": %f}\n", $4, $4 / 1024 }' >figures
        requests=$(jq ".ops * $seconds | ceil" figures)
    done
    misses=$(limited redis-cli -h 127.0.0.1 -p "$1" info stats | grep keyspace_misses)
    [ "${misses%$'\r'}" = keyspace_misses:0 ] || die "redis-benchmark asked for keys that were not there: $misses"
}

nvmerail_redis_gets() {
    start_server '^}' "$nvmerail" serve --json -c node.toml
    large_gets "$(jq -r '.shards[0].listen[1] | sub(".*:"; "")' status)"
    stop_server
    format_again
}

redis_gets() {
    local port
    port=$(free_port)
    start_server "Ready to accept" taskset -c "$server_cpu" redis-server --bind 127.0.0.1 --port "$port" --save ''
    large_gets "$port"
    stop_server
}

# Takes the program, the number of drives, the page size, and a sed command for the config.
start_second_node() {
    rm -rf second
    limited "$1" init second --drives "$2" --size $((DRIVE_MIB / $2))MiB --max-keys 100000 \
        --listen tcp://127.0.0.1:0 --listen redis://127.0.0.1:0 >/dev/null
    sed -i "s/^workers.*/cpus = [$server_cpu]/; s/^pages.*/pages = \"$3\"/; s/^backend.*/backend = \"uring\"/; $4" second/node.toml
    start_server '^}' "$1" serve --json -c second/node.toml
}

# Takes the number of drives, the size, and whether writes keep their order. One connection sends 32 at a time.
pipelined_sets() {
    local requests=320
    start_second_node "$nvmerail" "$1" 2m "/^\[redis]/a ordered_writes = $3"
    for _ in warm-up measurement; do
        limited taskset -c "$client_cpu" redis-benchmark -h 127.0.0.1 -p "$(jq -r '.shards[0].listen[1] | sub(".*:"; "")' status)" \
            -t set -d "$2" -c 1 -P 32 -r 1000 -n "$requests" --csv | awk -F '"' '$2 == "SET" { printf "{\"ops\": %f}\n", $4 }' >figures
        # Whole batches, since redis-benchmark may abort when it has had more replies than it was told to get.
        requests=$(jq "(.ops * $seconds / 32 | ceil) * 32" figures)
    done
    stop_server
}

# Takes the page size, the name of the variable that has the program's path, and perhaps a limit on writes beside reads.
gets_beside_a_writer() {
    local program=${!2} url load writer
    start_second_node "$program" 1 "$1" "${3:+/^pages/a writes_beside_reads = \"$3\"}"
    url=$(jq -r '.shards[0].listen[0]' status) load=(taskset -c "$client_cpu" "$program" bench --json --server "$url")
    limited "${load[@]}" --op put --size 64MiB --depth 16 --keys 8 --time $((seconds + 1)) >writes 2>writer.log &
    writer=$!
    # It first stores each of its keys.
    until [ "$("$program" status --json --server "$url" | jq '.shards[0].workers[0].puts')" -gt 16 ]; do
        kill -0 $writer 2>/dev/null || die "bench failed: $(<writer.log)"
        sleep 0.05
    done
    # The two share a core. Without a priority, the reader would mostly measure the writer's time slice.
    limited chrt --fifo 1 "${load[@]}" --op get --size 4KiB --rate 400 --keys 16 --time "$seconds" >reads 2>log ||
        die "bench failed: $(<log)"
    wait $writer || die "bench failed: $(<writer.log)"
    jq -s '(.[0].runs[0].latency_us | {p50, p99}) + {gib: .[1].runs[0].gib_per_s}' reads writes >figures
    stop_server
}
