#!/usr/bin/env bash
# Installs kodkod into .venv beside this script, then optionally serves or tests.
set -eu
trap 'exit 130' INT # pip turns Ctrl-C into a plain failure, after which the next source of torch would be tried

root=$(dirname "$(readlink -f "$0")")
venv=$root/.venv
python=$venv/bin/python
pytorch_index=https://download.pytorch.org/whl

usage() {
    cat <<END
Usage: ./install.sh                          install into .venv
       ./install.sh serve [MODEL] [flags]    install, then run 'kodkod serve' in the current directory
       ./install.sh test [pytest flags]      install with the development tools, then run the tests
Set PYTHON to choose the interpreter that .venv is made from.
END
}

say() { printf 'install.sh: %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
pip() { "$python" -m pip --disable-pip-version-check "$@"; }

find_python() {
    # The second pass settles for a newer Python than those that are tested.
    for newest in 12 99; do
        for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11; do
            if "$candidate" -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, $newest))" 2>/dev/null
            then
                [ "$newest" = 12 ] || say "$candidate is newer than Python 3.12, the last that kodkod is tested on."
                echo "$candidate"
                return
            fi
            [ -z "${PYTHON:-}" ] || break
        done
    done
    die "Python 3.11 or 3.12 was not found${PYTHON:+ at $PYTHON}. Install one (on Ubuntu 22.04: sudo apt install" \
        "python3.11 python3.11-venv python3.11-dev), or set PYTHON to its path."
}

apt_name() { "$1" -c 'import sys; print("python%d.%d" % sys.version_info[:2])'; }

create_venv() {
    base=$(find_python)
    "$base" -c 'import ensurepip, venv' 2>/dev/null ||
        die "$base lacks the venv module. On Debian or Ubuntu: sudo apt install $(apt_name "$base")-venv"
    say "Creating $venv"
    "$base" -m venv --clear "$venv" || die "$venv could not be created. Check that $root is writable and has space."
}

# Triton builds a small C launcher the first time that it runs a kernel on a GPU.
check_toolchain() {
    missing=""
    command -v "${CC:-gcc}" >/dev/null || command -v "${CC:-clang}" >/dev/null || missing="a C compiler"
    include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [ -f "$include/Python.h" ] || missing="${missing:+$missing and }Python's headers"
    [ -n "$missing" ] || return 0
    fix="On Debian or Ubuntu: sudo apt install gcc $(apt_name "$python")-dev"
    [ -z "$gpu" ] || die "Triton needs $missing to run on the GPU. $fix"
    say "Going on without $missing, which only a GPU needs. $fix"
}

requirement() {
    "$python" - "$root/pyproject.toml" "$1" <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(next(line for line in tomllib.load(file)["project"]["dependencies"] if line.startswith(sys.argv[2])))
END
}

# The first +cpu build among the versions that is below the requirement's ceiling.
tested_cpu_build() {
    "$python" - "$(requirement torch)" "$1" <<'END'
import re, sys
ceiling = [int(part) for part in sys.argv[1].rpartition("<")[2].split(".")]
builds = re.findall(r"([0-9][0-9.]*)\+cpu", sys.argv[2])
print(next((f"{build}+cpu" for build in builds if [int(part) for part in build.split(".")] < ceiling), ""))
END
}

# Installs the newest +cpu build that pip sees with the given options. pip has no way to ask for one by range.
install_cpu_torch() {
    version=$(tested_cpu_build "$(pip index versions torch "$@" 2>/dev/null | sed -n 's/^Available versions://p')")
    [ -n "$version" ] && pip install "$@" "$(requirement torch),==$version"
}

install_torch_for_cpu() {
    pip show --quiet torch 2>/dev/null ||
        install_cpu_torch ||
        install_cpu_torch --index-url "$pytorch_index/cpu" --timeout 10 --retries 1 ||
        say "No CPU build of torch is within reach, so the default build is used. It is several GB larger."
}

torch_sees_gpu() {
    (unset CUDA_VISIBLE_DEVICES; "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null)
}

install_torch_for_gpu() {
    if torch_sees_gpu; then return; fi
    cuda=$(nvidia-smi | sed -n 's/.*CUDA [A-Za-z ]*Version *: *\([0-9][0-9.]*\).*/\1/p' | head -n 1)
    case $cuda in
        10.* | 11.*) die "The NVIDIA driver supports only CUDA $cuda. Update it, ideally to version 580 or later." ;;
        12.[0-7]) build=cu126 ;;
        12.*) build=cu128 ;;
        *) build="" ;; # the default build is for CUDA 13
    esac
    if pip show --quiet torch 2>/dev/null; then pip uninstall --yes torch; fi
    [ -z "$build" ] ||
        pip install --index-url "$pytorch_index/$build" "$(requirement torch)" "$(requirement triton)" ||
        die "The NVIDIA driver supports CUDA $cuda, and torch for it could not be installed from" \
            "$pytorch_index/$build. Check the connection, or update the driver to version 580 or later."
}

install_packages() {
    check_toolchain
    if [ -n "$gpu" ]; then install_torch_for_gpu; else install_torch_for_cpu; fi
    pip install --editable "$root$extras" ||
        die "pip failed; its message is above. Check the connection and the disk space, then run this again."
}

imports_work() { "$python" -P -c 'import torch, safetensors, kodkod.server.serve'; }

install() {
    pip --version >/dev/null 2>&1 || create_venv
    install_packages
    if ! imports_work 2>/dev/null; then
        say "The installation is damaged, perhaps by an interruption. Starting over."
        create_venv
        install_packages
        imports_work || die "The installed packages do not import; the error is above."
    fi
    [ -z "$gpu" ] || torch_sees_gpu ||
        die "torch cannot use the GPU. Update the NVIDIA driver to version 580 or later, reboot, and run this again."
}

action=${1:-install}
case $action in
    install) [ $# -eq 0 ] || { usage >&2; exit 2; }; extras="" ;;
    serve) shift; extras="" ;;
    test) shift; extras="[dev]" ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
esac

gpu=""
PATH=$PATH:${WSL_LIB:-/usr/lib/wsl/lib} # where WSL has nvidia-smi, which sudo and ssh leave off the PATH
if nvidia-smi -L 2>/dev/null | grep -q '^GPU '; then
    gpu=yes
elif command -v nvidia-smi >/dev/null; then
    say "nvidia-smi lists no GPU, so kodkod will use the CPU. After a driver update, a reboot usually mends this."
fi

# A stamp is written only after everything has worked, so an interrupted run is taken up again.
state="$root $gpu $(cat "$root/pyproject.toml" "$root/install.sh" | cksum)"
if [ "$(cat "$venv/installed$extras" 2>/dev/null)" != "$state" ] || [ ! -x "$python" ] || [ ! -x "$venv/bin/kodkod" ]
then
    install >&2
    echo "$state" | tee "$venv/installed" >"$venv/installed$extras"
fi

case $action in
    install) say "Installed. Next: $0 serve" ;;
    serve) exec "$venv/bin/kodkod" serve "$@" ;;
    test)
        cd "$root"
        OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec "$python" -m pytest -n 2 --dist worksteal "$@"
        ;;
esac
