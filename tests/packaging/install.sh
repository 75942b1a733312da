#!/usr/bin/env bash
# install.sh FOLDER
# Fills an empty folder for installed.py: dist/ has the source package and the wheel that was built from it,
# wheel/ is a venv with that wheel, and git/ is a venv with the last commit, installed from a git URL.
set -euo pipefail
checkout=$PWD folder=$1

# Both builds run below one folder, so ccache sees the same relative paths and compiles the kernels once.
mkdir "$folder/tmp"
export TMPDIR=$folder/tmp CCACHE_BASEDIR=$folder/tmp CCACHE_NOHASHDIR=1 CMAKE_CXX_COMPILER_LAUNCHER=ccache
cd "$folder"

# install VENV REQUIREMENT
install() {
  python -m venv --without-pip "$1"
  python -m pip --python "$1" install --quiet --disable-pip-version-check --no-compile "$2"
}

python -m build --outdir dist "$checkout"
install wheel dist/*.whl
install git "git+file://$checkout"
