# Sourced by cross.sh. Puts Debian's Python for $machine, and the packages that Sennit needs, in $root.

debian_mirror() {
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | grep . ||
    { echo "error: apt lists no Debian mirror; add one to its sources, and run apt-get update" >&2; exit 1; }
}

# apt keeps its state in the folder, so this needs no privileges and installs nothing on the host.
unpack_debian() {
  local architecture=$1 state=$folder/apt mirror
  shift
  rm -rf "$state"
  mkdir -p "$state"/{lists,archives}/partial && touch "$state/status"
  mirror=$(debian_mirror)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm main" >"$state/sources.list"
  local apt=(apt-get -qq -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state" -o Dir::Cache::archives="$state/archives" -o Debug::NoLocking=1
    -o Dir::Etc::sourcelist="$state/sources.list" -o Dir::Etc::sourceparts=-
    -o APT::Architecture="$architecture" -o APT::Architectures="$architecture")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6 "$@"
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  rm -rf "$state"
}

# The versions that the host has. Packages of pure Python are imported from the host's own folder.
install_wheels() {
  python -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$root/wheels" \
    --python-version "$(python_version)" --platform={manylinux2014,manylinux_2_28}_"$machine" \
    $(python -c 'import importlib.metadata as m, sys; print(*(f"{n}=={m.version(n)}" for n in sys.argv[1:]))' "$@")
}

python_version() { readlink "$root/usr/bin/python3" | sed s/python//; }
python_headers() { echo "$root/usr/include/python$(python_version)"; }

# There is no wheel for s390x. This version still compiles against Debian 12's NumPy.
compile_ml_dtypes() {
  local source=$folder/ml_dtypes
  mkdir -p "$source"
  python -m pip download --quiet --no-deps --no-binary ml_dtypes --dest "$source" ml_dtypes==0.5.1
  tar -xf "$source"/*.tar.gz -C "$source" --strip-components 1
  ${CMAKE_CXX_COMPILER_LAUNCHER:-} "$machine-linux-gnu-g++" -std=c++17 -w -shared -fPIC -fvisibility=hidden \
    -DEIGEN_MPL2_ONLY -I"$source"{,/ml_dtypes,/third_party/eigen} -I"$(python_headers)" \
    -I"$root/usr/lib/python3/dist-packages/numpy/core/include" -idirafter "$root/usr/include" \
    "$source"/ml_dtypes/_src/{dtypes,numpy}.cc -o "$source/ml_dtypes/_ml_dtypes_ext.so"
  mv "$source/ml_dtypes" "$root/wheels"
  rm -rf "$source"
}

if [[ ! $root/ready -nt ${BASH_SOURCE[0]} ]]; then
  rm -rf "$root"
  case $machine in
    aarch64) unpack_debian arm64; install_wheels ml_dtypes numpy safetensors tokenizers ;;
    # NumPy has no wheel for s390x and takes too long to build, so this is Debian's 1.24.
    s390x) unpack_debian s390x python3-numpy; install_wheels safetensors tokenizers; compile_ml_dtypes ;;
    *) echo "error: the machine is '$machine'; expected aarch64 or s390x" >&2; exit 2 ;;
  esac
  touch "$root/ready"
fi
