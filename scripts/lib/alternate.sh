# shellcheck shell=bash
# One round of GETs over TCP in which nvmerail, nvmf_tgt and the ceiling all run, but only one at a time, for a tenth
# of a second. A virtual disk's speed drifts by tens of percent within seconds, and this gives each the same share of that.
# Source it after contenders.sh.
# shellcheck disable=SC2154 # as in contenders.sh, which also sets the commands of SPDK

SLICES_PER_SECOND=10
# Each is the `timeout` of a program, and so the leader of that program's process group.
launched=()

# Takes the name of its log, and the command. Leaves its process group in $group.
launch() {
    # Or what the last round wrote could be read before the child has emptied them.
    rm -f "$1.out" "$1.log"
    timeout --kill-after 5 $((8 * seconds * rounds + 240)) "${@:2}" >"$1.out" 2>"$1.log" &
    group=$!
    launched+=("$group")
}

# Takes the name of the last program's log, and a command that succeeds once that program is ready.
await() {
    until "${@:2}"; do
        kill -0 "$group" 2>/dev/null || die "$1 did not start: $(cat "$1.log" "$1.out")"
        sleep 0.05
    done
}

end_launched() {
    local each
    for each in "${launched[@]}"; do
        { kill -CONT -- "-$each" && kill "$each" && wait "$each"; } 2>/dev/null || true
    done
    launched=()
}

# Takes a process group. Prints the file in which the kernel counts its program's I/O.
io_file() { echo "/proc/$(tr -d ' ' <"/proc/$1/task/$1/children")/io"; }

# Takes such a file, and leaves the bytes that were read from drives in $read_bytes. It starts no process.
count_reads() { { read -r; read -r; read -r; read -r; read -r _ read_bytes; } <"$1"; }

is_reading() { count_reads "$1" && [ "$read_bytes" -gt $((64 * MIB)) ]; }

# Takes the size, the depth and further options. Returns once it is reading.
launch_ceiling() {
    launch bare taskset -c "$server_cpu" "$bare_bench" drive-0.img --size "$1" --depth "$2" --seconds 10000 \
        --client-cpu "$client_cpu" "${@:3}"
    await bare grep -qs . "/proc/$group/task/$group/children"
    await bare is_reading "$(io_file "$group")"
}

# Takes the name of its log, and its config. Leaves its address in $url.
launch_node() {
    launch "$1" "$nvmerail" serve --json -c "$2"
    await "$1" grep -qs '^}' "$1.out"
    url=$(jq -r '.shards[0].listen[0]' "$1.out")
}

# Takes the size, the depth and the time. Returns once it is reading from $url.
launch_bench() {
    launch bench taskset -c "$client_cpu" "$nvmerail" bench --json --op get --size "$1" --depth "$2" \
        --keys "$(count_of_values "$1")" --time "$3" --server "$url"
    await bench grep -qs ' at depth ' bench.log
}

# Takes the size. Leaves the figures of each in "side-0" to "side-2".
alternate_tcp_gets() {
    local groups=() files=() bytes=(0 0 0) micros=(0 0 0) shares=(1 1 1) url client initiator slice side began before
    launch_node node node.toml
    files+=("$(io_file "$group")")
    # Its clock runs on while it is stopped. It must outlast the slices, and then says whether every read was right.
    launch_bench "$1" 32 $((4 * seconds + 5))
    groups+=("-${launched[0]} -$group") client=$group
    signal_side STOP 0

    prepare_spdk "$1" 32
    launch target "${spdk_target[@]}"
    await target grep -qs 'Listening on' target.log target.out
    files+=("$(io_file "$group")")
    launch initiator "${spdk_initiator[@]}" --time 1000
    await initiator is_reading "${files[1]}"
    groups+=("-${launched[2]} -$group") initiator=$group
    signal_side STOP 1

    launch_ceiling "$1" 32
    files+=("$(io_file "$group")") groups+=("-$group")
    signal_side STOP 2

    for ((slice = 0; slice < 3 * SLICES_PER_SECOND * seconds; slice++)); do
        # The order turns round, so that each follows each other one equally often.
        side=$((slice / 3 % 2 ? (3 - slice % 3) % 3 : slice % 3))
        signal_side CONT $side
        sleep 0.02
        count_reads "${files[side]}"
        before=$read_bytes began=${EPOCHREALTIME/./}
        sleep 0.1
        count_reads "${files[side]}"
        bytes[side]=$((bytes[side] + read_bytes - before)) micros[side]=$((micros[side] + ${EPOCHREALTIME/./} - began))
        signal_side STOP $side
    done

    ! grep -qs 'removing them' bench.log || die "bench ended before the last slice, since the others were slow to start"
    kill -0 "$group" 2>/dev/null || die "the ceiling ended early: $(<bare.log)"
    { kill -0 "$initiator" && ! grep -i -e error -e failed initiator.log; } 2>/dev/null || die "spdk_nvme_perf failed: $(<initiator.log)"
    signal_side CONT 0
    wait "$client" || die "bench failed: $(<bench.log)"
    # Header pages, and what the scrub has read, are not payload.
    shares[0]=$(limited "$nvmerail" status --json --server "$url" | jq '.shards[0] | .workers[0].bytes_out / .drives[0].read_bytes')
    shares[2]=$(jq -n "$1 / ($1 + if $1 > 65536 then 4096 else 0 end)")
    end_launched
    for side in 0 1 2; do
        jq -n "${bytes[side]} * ${shares[side]} / ${micros[side]} * 1e6 | {gib: (. / 1073741824), ops: (. / $1)}" >"side-$side"
    done
}

# Takes the signal and the side.
# shellcheck disable=SC2086 # a side has several groups
signal_side() { kill "-$1" -- ${groups[$2]}; }
