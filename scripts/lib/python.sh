# shellcheck shell=bash
# The Python environments in target/. Source it after packages.sh, with $root set.
# shellcheck disable=SC2154

python=$root/target/python engines=$root/target/engines

# The linters, maturin, and what the fast tests need.
provide_python() {
    local list=$root/tests/requirements.txt
    is_met venv || return 1
    ! cmp -s "$list" "$python/requirements.txt" || return 0
    say "Installing the Python packages of $list into $python."
    python3 -m venv --clear "$python" && "$python/bin/pip" install --quiet --requirement "$list" && cp "$list" "$python"
}

# PyTorch, LMCache, SGLang and Mooncake. From PyPI alone they would bring many gigabytes of GPU libraries.
provide_engines() {
    local lists=("$root"/python/tests/engines/{requirements,without-dependencies}.txt)
    ! cat "${lists[@]}" | cmp -s - "$engines/requirements.txt" || return 0
    have micromamba || { say "micromamba is missing; it installs PyTorch for the CPU from conda-forge." && return 1; }
    say "Installing PyTorch, LMCache, SGLang and Mooncake into $engines."
    rm -rf "$engines"
    micromamba create --yes --quiet --prefix "$engines" --channel conda-forge python=3.11 pytorch-cpu=2.13 'numpy<2.3' pip >&2 &&
        "$engines/bin/pip" install --quiet --no-compile --requirement "${lists[0]}" &&
        "$engines/bin/pip" install --quiet --no-compile --no-deps --requirement "${lists[1]}" &&
        cat "${lists[@]}" >"$engines/requirements.txt"
}

# Takes an environment, Cargo's profile, and its options for features.
install_package() {
    local wheels=$root/target/wheels/$2
    rm -rf "$wheels"
    "$python/bin/maturin" build --quiet --manifest-path "$root/python/Cargo.toml" --profile "$2" --auditwheel skip \
        --interpreter "$python/bin/python" --out "$wheels" --no-default-features "${@:3}"
    "$1/bin/pip" install --quiet --force-reinstall --no-deps "$wheels"/*.whl
}
