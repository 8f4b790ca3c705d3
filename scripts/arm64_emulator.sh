#!/bin/sh
# Unpacks qemu and Debian's Python for arm64 into a folder, and changes nothing outside it.
#
#   sh scripts/arm64_emulator.sh DIR      then: DIR/usr/bin/python3
#
# It needs the apt of Debian 12, and no root.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial" && cd "$1"
root=$(pwd)

# This apt believes that nothing is installed, and runs none of the machine's hooks.
: > apt/status
cat > apt/config <<CONFIG
#clear APT::Architectures;
#clear APT::Update;
APT { Architecture "arm64"; Architectures { "arm64"; "$(dpkg --print-architecture)"; }; };
APT::Sandbox::User "$(id -un)";
Dir { State "$root/apt"; State::status "$root/apt/status"; Cache "$root/apt"; Log "$root/apt"; };
CONFIG
own_apt() { apt-get -qq -c "$root/apt/config" "$@"; }
own_apt update
own_apt install --download-only --no-install-recommends python3-pip libstdc++6
own_apt download "qemu-user-static:$(dpkg --print-architecture)"
dpkg-deb --fsys-tarfile qemu-user-static_*.deb | tar x ./usr/bin/qemu-aarch64-static
for package in apt/archives/*.deb; do dpkg-deb --extract "$package" .; done
python=$(readlink usr/bin/python3)
rm -r apt qemu-user-static_*.deb usr/bin/python3

# With -0, Python takes this script, or an environment's link to it, for itself. So its children
# are emulated too, though the kernel knows nothing of qemu. The core is a Raspberry Pi 5's.
cat > usr/bin/python3 <<SCRIPT
#!/bin/sh
exec "$root/usr/bin/qemu-aarch64-static" -cpu cortex-a76 -L "$root" -0 "\$0" "$root/usr/bin/$python" "\$@"
SCRIPT
chmod +x usr/bin/python3
