#!/usr/bin/env bash
# Install a wheel of this tree, and a git URL of its last commit, each into a clean
# environment outside it. Each must run on lanes with no C compiler on the PATH.
#
#   check_installs.sh UV PYTHON
set -euo pipefail

uv=$(realpath "$1")
python=$(realpath "$2")
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir path
for program in git basename sed uname; do  # git's own scripts need the others.
    ln -s "$(command -v $program)" path/
done
isolated() { env -u PYTHONPATH PATH="$scratch/path" SHARDWISE_CACHE_DIR= "$@"; }

check() {
    echo "Installing from $1"
    isolated "$uv" venv --quiet --python "$python" "$1"
    isolated "$uv" pip install --quiet --python "$1/bin/python" "$2"
    isolated "$1/bin/python" -m shardwise | tee report
    grep -q 'agrees with vmap, on lanes$' report
}

isolated "$uv" build --quiet --python "$python" --out-dir dist "$checkout"
check wheel dist/*.whl
check git "shardwise @ git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
