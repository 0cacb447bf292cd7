# shellcheck shell=bash
# Finding and installing the system packages that the scripts need. Source it.

PATH=$PATH:/usr/sbin:/sbin:$HOME/.cargo/bin

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit "${DIE_STATUS:-1}"
}

have() { command -v "$1" >/dev/null; }

have_library() { ldconfig -p | grep "$1" >/dev/null; }

static_busybox() {
    local path
    for path in $(type -ap busybox busybox.static); do
        if ! ldd "$path" >/dev/null 2>&1; then
            echo "$path"
            return 0
        fi
    done
    return 1
}

# A need's packages for apt-get, dnf and pacman.
declare -A PACKAGES=(
    [cc]="gcc,libc6-dev gcc gcc"
    [c++]="g++ gcc-c++ gcc"
    [make]="make make make"
    [cmake]="cmake cmake cmake"
    [libclang]="libclang-dev clang-devel clang"
    [pkg-config]="pkg-config pkgconf-pkg-config pkgconf"
    [shellcheck]="shellcheck ShellCheck shellcheck"
    [strace]="strace strace strace"
    [qemu-system-x86_64]="qemu-system-x86 qemu-system-x86-core qemu-system-x86"
    [busybox]="busybox-static busybox busybox"
    [modprobe]="kmod kmod kmod"
    [cpio]="cpio cpio cpio"
    [xz]="xz-utils xz xz"
    [zstd]="zstd zstd zstd"
    [ip]="iproute2 iproute iproute2"
    [rdma]="iproute2 iproute iproute2"
    [verbs]="ibverbs-providers,librdmacm1 libibverbs,librdmacm rdma-core"
    [fio]="fio fio fio"
    [nvme]="nvme-cli nvme-cli nvme-cli"
    [jq]="jq jq jq"
    [redis-server]="redis-server redis valkey"
    [redis-cli]="redis-tools redis valkey"
    [venv]="python3-venv python3 python"
    [perf]="linux-perf perf perf"
    [openssl]="openssl openssl openssl"
    [git]="git git git"
    [unshare]="util-linux util-linux util-linux"
    [script]="bsdutils util-linux-script util-linux"
    [dmsetup]="dmsetup device-mapper device-mapper"
    [mke2fs]="e2fsprogs e2fsprogs e2fsprogs"
    [systemd-analyze]="systemd systemd systemd"
    [dpkg-shlibdeps]="dpkg-dev dpkg-dev dpkg"
)

# shellcheck disable=SC2034 # used by the scripts that source this
RDMA_BUILD_NEEDS=(c++ make cmake libclang)
# shellcheck disable=SC2034
LAB_NEEDS=(qemu-system-x86_64 busybox modprobe cpio xz zstd rdma verbs)
# shellcheck disable=SC2034
REDIS_NEEDS=(redis-server redis-cli venv)

is_met() {
    case $1 in
    libclang) have_library 'libclang[-.][0-9s]' && compgen -G '/usr/lib*/clang/*/include/stddef.h' >/dev/null ;;
    busybox) static_busybox >/dev/null ;;
    venv) have python3 && python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    verbs) have_library librdmacm.so.1 && [ -e /etc/libibverbs.d/rxe.driver ] ;;
    *) have "$1" ;;
    esac
}

all_met() {
    local need
    for need in "$@"; do
        is_met "$need" || return 1
    done
}

# Installs what is missing, and says so first. Without root it prints the command instead.
# It succeeds either way: ask all_met what there is.
provide() {
    local need column names install missing=()
    if have apt-get; then
        column=0 install=(apt-get install -y --no-install-recommends)
    elif have dnf; then
        column=1 install=(dnf install -y)
    elif have pacman; then
        column=2 install=(pacman -S --needed --noconfirm)
    else
        column=0 install=()
    fi
    for need in "$@"; do
        if ! is_met "$need"; then
            read -ra names <<<"${PACKAGES[$need]}"
            IFS=, read -ra names <<<"${names[$column]}"
            missing+=("${names[@]}")
        fi
    done
    if [ ${#missing[@]} -eq 0 ]; then
        return 0
    elif [ ${#install[@]} -eq 0 ]; then
        say "Some packages are missing. Install your system's match for Debian's ${missing[*]}."
    elif [ "$(id -u)" -ne 0 ]; then
        say "Some packages are missing, and installing them needs root:"
        say "  sudo ${install[*]} ${missing[*]}"
    else
        say "Installing missing packages: ${missing[*]}"
        if have apt-get; then
            apt-get update -qq >&2 || say "The package lists could not be updated; trying the old ones."
        fi
        DEBIAN_FRONTEND=noninteractive "${install[@]}" "${missing[@]}" </dev/null >&2 ||
            say "That failed. Try it by hand: ${install[*]} ${missing[*]}"
        hash -r
    fi
}

# Takes a folder, a program and the Debian packages that may have it. It puts the program on the PATH from
# that folder if it is not installed. Installing such a package would also start a server, so it is only unpacked.
provide_unpacked() {
    local folder=$1 program=$2 package
    [[ :$PATH: == *":$folder/usr/bin:"* ]] || PATH=$PATH:$folder/usr/bin
    for package in "${@:3}"; do
        if ! have "$program" && have apt-get && mkdir -p "$folder"; then
            [ "$(id -u)" -ne 0 ] || apt-cache show "${*: -1}" &>/dev/null || apt-get update -qq >&2
            (cd "$folder" && apt-get -qq -o APT::Sandbox::User=root download "$package" 2>/dev/null &&
                say "Unpacking $program into $folder. No service is installed." &&
                dpkg-deb --fsys-tarfile "$package"_*.deb | tar -x "./usr/bin/$program" && rm "$package"_*.deb) || true
        fi
    done
    have "$program" || { say "$program is missing; install your system's match for Debian's ${*: -1}." && return 1; }
}

provide_promtool() { provide_unpacked "$1" promtool promtool prometheus; }

provide_etcd() { provide_unpacked "$1" etcd etcd-server && provide_unpacked "$1" etcdctl etcd-client; }

require_rust() {
    have cargo || die "Rust is not installed; get it from https://rustup.rs"
    is_met cc || die "Rust needs a C compiler to link; install the packages above"
}

has_spdk() { have pkg-config && have make && pkg-config --exists spdk_nvme spdk_env_dpdk; }

# Sets server_cpu and client_cpu to the last two that this process may use.
choose_cpus() {
    local cpus first last
    mapfile -t cpus < <(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status | tr , '\n' |
        while IFS=- read -r first last; do seq "$first" "${last:-$first}"; done)
    [ ${#cpus[@]} -ge 2 ] || die "the benchmark needs two CPUs"
    # shellcheck disable=SC2034
    server_cpu=${cpus[-1]} client_cpu=${cpus[-2]}
}
