#!/usr/bin/env bash
# Installs what runs the kernel as on Arm, on Debian for x86-64: a cross compiler and qemu, and in
# build/arm64 an Arm Python, libjpeg-turbo and zlib. Those are only unpacked, because installing
# them would tie the machine's own libraries to their versions.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update
    "${as_root[@]}" apt-get install -y --no-install-recommends \
        qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
fi
[ ! -d build/arm64 ] || exit 0

mkdir -p build
scratch=$(mktemp -d "$PWD/build/arm64.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{lists,archives}/partial
touch "$scratch/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
    -o Dir::State="$scratch" -o Dir::State::status="$scratch/status" -o Dir::Cache="$scratch"
    -o Acquire::Languages=none -o Acquire::Retries=3)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends \
    python3-minimal libpython3-dev libjpeg-dev zlib1g-dev
for package in "$scratch"/archives/*.deb; do
    dpkg-deb --extract "$package" "$scratch/root"
done
find "$scratch/root" -type l -lname '/*' | while read -r link; do  # such links would lead out
    ln -sfnr "$scratch/root$(readlink "$link")" "$link"
done
mv "$scratch/root" build/arm64
