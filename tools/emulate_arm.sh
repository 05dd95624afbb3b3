#!/usr/bin/env bash
# Makes FOLDER/python: an aarch64 Python under qemu, with the packages named.
#
#     tools/emulate_arm.sh FOLDER UV PACKAGE...
#
# It needs Debian 12's apt, but not root: packages are only unpacked, inside FOLDER.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
uv=$2
shift 2

libraries=(python3.11-minimal libpython3.11-{minimal,stdlib} zlib1g
    lib{c6,gcc-s1,stdc++6,bz2-1.0,crypt1,expat1,ffi8,lzma5,ssl3,uuid1,zstd1})

mkdir -p "$folder"/apt/{lists,archives}/partial
: >"$folder/apt/status"
cat >"$folder/apt/settings" <<SETTINGS
Dir::State "$folder/apt";
Dir::State::status "$folder/apt/status";
Dir::Cache "$folder/apt";
APT::Architectures { "$(dpkg --print-architecture)"; "arm64"; };
APT::Sandbox::User "$(id --user --name)";
Acquire::Languages "none";
SETTINGS
(
    cd "$folder/apt"
    # Other makers' sources may have nothing for Arm.
    apt-get -qq -c settings update || true
    apt-get -qq -c settings download qemu-user-static "${libraries[@]/%/:arm64}"
    for package in *.deb; do dpkg --extract "$package" "$folder/root"; done
)
mv "$folder/root/usr/bin/qemu-aarch64-static" "$folder/qemu"
rm -r "$folder/apt" "$folder"/root/usr/bin/qemu-*

"$uv" pip install --quiet --target "$folder/packages" --only-binary :all: \
    --python-version 3.11 --python-platform aarch64-manylinux_2_28 "$@"

# With `-0` this script is `sys.executable`, so that child processes are emulated too.
# A Neoverse N1 is a Graviton 2: NEON and nothing newer.
cat >"$folder/python" <<PYTHON
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$PWD/src:$folder/packages"
exec "$folder/qemu" -cpu neoverse-n1 -L "$folder/root" -0 "$folder/python" \\
    "$folder/root/usr/bin/python3.11" "\$@"
PYTHON
chmod +x "$folder/python"
