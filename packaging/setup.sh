# shellcheck shell=bash
# Functions shared by ./start, ./test, .ci/run and the scripts in this directory. Source it from the repository root.
# Every step is idempotent. It is written for bash 3.2, which macOS ships.

APT_BASE=(ca-certificates git ripgrep bubblewrap python3 python3-venv)
APT_QT=(
  libegl1 libgl1 libglib2.0-0 libfontconfig1 libdbus-1-3 libx11-xcb1 libxkbcommon-x11-0 libxcb-cursor0
  libxcb-icccm4 libxcb-image0 libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 libxcb-xkb1
  libwayland-client0 libwayland-cursor0 fonts-dejavu-core
)
APT_TESTS=(
  gcc libc6-dev make procps curl socat tmux dbus python3-dbusmock gnome-keyring desktop-file-utils libglib2.0-bin
  gh golang-go cargo
  xvfb xauth openbox trayer xdotool dunst xfce4-panel xfce4-notifyd
)
PYTHON_VERSION=$(<.python-version)
UV=build/uv/bin/uv
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true} # a corporate proxy's certificate is only in the system store

print_message() { printf '%s\n' "$*" >&2; }

exit_with_error() {
  print_message "$@"
  exit 1
}

ask_confirmation() {
  [[ ${CI:-} == true ]] && return
  local answer
  [[ -t 0 ]] && read -r -p "Continue? [y/N] " answer && [[ $answer == [yY]* ]]
}

run_as_root() { # DESCRIPTION COMMAND
  if [[ $(id -u) == 0 ]]; then
    print_message "$1"
    sh -ec "$2"
    return
  fi
  print_message "$1 This command needs root:" && print_message "  $2"
  command -v sudo >/dev/null || exit_with_error "sudo is not installed. Run the command as root, then try again."
  ask_confirmation || exit_with_error "Nothing was changed. Run the command as root, then try again."
  sudo sh -ec "$2"
}

is_apt_package_installed() {
  # Newer releases add t64 to the names of some libraries.
  [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$1" "$1t64" 2>/dev/null) == *ii* ]]
}

install_apt_packages() {
  local package missing_packages=
  for package in "$@"; do
    is_apt_package_installed "$package" || missing_packages="$missing_packages $package"
  done
  [[ -z $missing_packages ]] || run_as_root "Installing system packages." \
    "apt-get update -q; DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends$missing_packages"
}

install_macos_packages() {
  PATH=$PATH:/opt/homebrew/bin:/usr/local/bin
  xcode-select -p >/dev/null 2>&1 && command -v rg >/dev/null && return
  if ! command -v brew >/dev/null; then
    print_message "Lidloop needs git and ripgrep. Homebrew's installer provides git, and Homebrew provides ripgrep."
    print_message "The installer asks for your password."
    ask_confirmation ||
      exit_with_error "Nothing was changed. Install Apple's command line tools and ripgrep, then try again."
    bash -c "$(curl -fsSL https://raw.githubusercontent.com/Homebrew/install/HEAD/install.sh)"
  fi
  brew install ripgrep
}

install_apparmor_profile() {
  # On Ubuntu 24.04 and later, only programs with an AppArmor profile may create user namespaces.
  [[ $(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null) == 1 ]] || return 0
  bwrap --unshare-all --ro-bind / / true 2>/dev/null && return
  run_as_root "Allowing bubblewrap, the sandbox, to create user namespaces." \
    "cp packaging/linux/bwrap.apparmor /etc/apparmor.d/lidloop-bwrap; apparmor_parser -r /etc/apparmor.d/lidloop-bwrap"
}

install_system_packages() { # [EXTRA APT PACKAGES]
  if [[ $(uname) == Darwin ]]; then
    install_macos_packages
  elif command -v apt-get >/dev/null; then
    install_apt_packages "${APT_BASE[@]}" "$@"
    install_apparmor_profile
  else
    local program
    for program in git rg bwrap python3; do
      command -v "$program" >/dev/null || exit_with_error \
        "$program is not on PATH. Install git, ripgrep, bubblewrap and Python 3 with your package manager."
    done
  fi
}

install_uv() {
  local requirement directory=$PWD/build/uv
  requirement=$(grep '^uv==' constraints.txt)
  [[ "$("$UV" --version 2>/dev/null) " == "uv ${requirement#uv==} "* ]] && return
  # Any Python 3 can install uv. Inside the repository, pyenv would insist on the one in .python-version.
  (cd / && python3 -m venv --clear "$directory")
  build/uv/bin/python -m pip install -q --disable-pip-version-check "$requirement"
}

is_required_python() { # PYTHON
  [[ $("$1" --version 2>/dev/null) == "Python $PYTHON_VERSION."* ]]
}

install_conda_package() { # DIRECTORY PACKAGE
  local client
  for client in micromamba mamba conda; do
    command -v "$client" >/dev/null || continue
    print_message "Installing $2 from conda-forge into $1, with $client."
    rm -rf "$1"
    "$client" create -qy -p "$PWD/$1" --override-channels -c conda-forge "$2" >&2 && return
  done
  return 1
}

install_conda_python() {
  is_required_python build/python/bin/python3 || install_conda_package build/python "python=$PYTHON_VERSION"
}

create_venv() {
  # uv uses an installed Python of this version, or downloads one.
  local uv_error
  uv_error=$("$UV" venv -q --clear --python "$PYTHON_VERSION" .venv 2>&1) && return
  install_conda_python || exit_with_error "$uv_error
Python $PYTHON_VERSION is not installed, and neither uv nor a conda client (micromamba, mamba, conda) could get it.
Install it so that python$PYTHON_VERSION is on PATH, then try again."
  "$UV" venv -q --clear --python build/python/bin/python3 .venv
}

is_venv_usable() {
  # The scripts of a virtual environment name its path, so they must not be those of a moved or copied clone.
  is_required_python .venv/bin/python && grep -qsF "$(pwd -P)/.venv/" .venv/bin/lidloop &&
    .venv/bin/lidloop --version >/dev/null 2>&1
}

install_lidloop() { # [EXTRA]
  local checksum stamp_path=.venv/installed-${1:-app}
  checksum=$(cat pyproject.toml constraints.txt | cksum)
  if [[ $(cat "$stamp_path" 2>/dev/null) != "$checksum" ]] || ! is_venv_usable; then
    print_message "Installing Lidloop and its libraries into .venv."
    install_uv
    is_venv_usable || create_venv
    "$UV" pip install -q --python .venv --compile-bytecode -c constraints.txt -e ".${1:+[$1]}"
    printf '%s\n' "$checksum" >"$stamp_path"
  fi
  .venv/bin/python -m compileall -q broker desktop resources/lidloop_resources/__init__.py
}

install_ntfy() {
  # Debian 12 has no ntfy package. Without it, the phone tests are skipped.
  if command -v ntfy >/dev/null || [[ -x build/ntfy/bin/ntfy ]]; then return; fi
  install_conda_package build/ntfy ntfy || print_message "ntfy is not installed, so the phone tests will be skipped."
}

install_test_dependencies() {
  # Debian's npm conflicts with other builds of Node.js, which include their own.
  command -v npm >/dev/null || APT_TESTS+=(npm)
  install_system_packages "${APT_QT[@]}" "${APT_TESTS[@]}"
  install_lidloop dev
  install_ntfy
}

run_demo() ( # LIDLOOP
  # Runs as a new user with no key, keyring or desktop. The subshell scopes the trap.
  program=$1 home=$(mktemp -d)
  run_lidloop() {
    env -i PATH=/usr/bin:/bin:/opt/homebrew/bin:/usr/local/bin LANG=C.UTF-8 \
      HOME="$home" LIDLOOP_HOME="$home/lidloop" \
      DBUS_SESSION_BUS_ADDRESS="unix:path=$home/no-bus" DBUS_SYSTEM_BUS_ADDRESS="unix:path=$home/no-bus" \
      "$program" "$@" </dev/null
  }
  trap 'run_lidloop broker stop; chmod -R u+rwX "$home"; rm -rf "$home"' EXIT
  cd "$home" && run_lidloop demo
)
