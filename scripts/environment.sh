# Sourced by the other scripts: goes to the checkout and activates .venv, making it if need be.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# need PACKAGE COMMAND...: installs the Debian or Ubuntu package unless the command succeeds.
need() {
  local package=$1 sudo=
  shift
  "$@" >/dev/null 2>&1 && return
  if ! command -v apt-get >/dev/null; then
    echo "Install what Debian calls $package, and run this again." >&2
    exit 1
  fi
  [ "$(id -u)" = 0 ] || sudo=sudo
  echo "Installing $package" >&2
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq "$package"
}

has_header() { echo "#include <$1>" | c++ -std=c++20 -E -x c++ -; }

need g++ c++ --version
need python3-venv python3 -c 'import ensurepip'
need python3-dev python3 -c \
  'import os, sysconfig; assert os.path.exists(sysconfig.get_path("include") + "/Python.h")'

[ -x .venv/bin/pip ] || python3 -m venv .venv
source .venv/bin/activate
# Compiling all of PyTorch to bytecode takes longer than installing it. Python caches what is used.
unset PYTHONDONTWRITEBYTECODE
install() { pip install --quiet --disable-pip-version-check --no-compile "$@"; }
