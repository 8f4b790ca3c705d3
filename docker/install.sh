#!/bin/sh
# Installs or upgrades a device or a fleet's server, from the clone that holds this script.
#
#   sh docker/install.sh device|server [EXTRA ...]
#
# docs/installing-devices.md lists the extras, and the variables PREFIX, PYTHON and TORCH_INDEX.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
prefix=${PREFIX:-/opt/fade} python=${PYTHON:-python3} index=${TORCH_INDEX:-}
fail() { echo "$*" >&2; exit 1; }

case ${1:-} in
    device | server) side=$1 && shift ;;
    *) fail "Usage: sh $0 device|server [EXTRA ...]" ;;
esac
extras=$(echo "$*" | tr , ' ')
set -- --requirement "$here/$side.txt"
for extra in $extras; do
    [ -f "$here/device-$extra.txt" ] || fail "There is no extra '$extra'. The extras are:" \
        "$(cd "$here" && echo device-*.txt | sed 's/device-//g; s/\.txt//g')"
    set -- "$@" --requirement "$here/device-$extra.txt"
done
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Flower needs Python 3.11 or later. Name one in PYTHON, or use the container."

# Prints the versions to keep, if the given Python has torch. NumPy and torchvision are built to match.
pins() {
    "$1" -I - <<'PYTHON'
from importlib.metadata import distributions

found = {str(each.name).lower(): each.version for each in reversed(list(distributions()))}
for name in ("torch", "torchvision", "numpy") if "torch" in found else ():
    if name in found:
        print(f"{name}=={found[name]}")
PYTHON
}
machines_own=$(pins "$python")
if [ -e /etc/nv_tegra_release ] && [ -z "$machines_own$index" ]; then
    fail "$python has no torch for this Jetson's GPU. Name one that has in PYTHON, or use the container."
fi

export PIP_NO_CACHE_DIR=1
umask 022  # Another user runs what root installs.
"$python" -m venv --without-pip "$prefix"
[ -e "$prefix/bin/pip" ] || "$python" -m pip --python "$prefix/bin/python" install pip
add() { "$prefix/bin/pip" install "$@"; }

builds=https://download.pytorch.org/whl kept=$prefix/kept.txt
if [ -n "$machines_own" ]; then
    # The environment sees the machine's packages, and cannot change them.
    site=$("$prefix/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    "$python" -c 'import site; print(*site.getsitepackages(), sep="\n")' > "$site/base.pth"
elif [ -n "$(pins "$prefix/bin/python")" ]; then
    echo "Keeping the torch in $prefix."
elif [ -z "$index" ] && [ "$("$python" -c 'import os; print(os.uname().machine)')" = aarch64 ]; then
    add --no-deps torch==2.9.1  # A CPU build. PyPI's newest brings CUDA's libraries.
else
    index=${index:-$builds/cpu}  # Twice, since an extra index in pip's settings may have a newer torch.
    PIP_EXTRA_INDEX_URL=$index "$prefix/bin/pip" install --no-deps --index-url "$index" torch
fi

# From here on, this environment's pip cannot replace torch, whoever calls it. Beside a torch from
# torch's own index, such as 2.9.1+cpu, only a torchvision from there will load.
pins "$prefix/bin/python" > "$kept"
build=$(sed -nE 's/^torch==.*\+(cpu|cu[0-9]+)$/\1/p' "$kept")
links=${build:+${index:-$builds/$build}/torchvision/}
cat > "$prefix/pip.conf" <<SETTINGS
[install]
constraint = $kept
${links:+find-links = $links}
# What only a simulation or a server needs is left out on purpose.
no-warn-conflicts = true
SETTINGS
# The flags repeat that file, since pip's variables can override it or turn it off.
add --constraint "$kept" ${links:+--find-links "$links"} "$@"
add --no-deps "$here/.."
# Flower asks for uv to install an app's packages at run time, which is turned off.
"$prefix/bin/pip" uninstall --yes uv
