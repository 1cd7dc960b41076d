# Sourced from the project's root. `use_venv PYTHON DIRECTORY EXTRAS` makes an environment with jobfit, once.
use_venv() {
    [ -x "$2/bin/pip" ] || "$1" -m venv "$2" || {
        echo "Python 3.9 or later is needed, with its venv module (on Debian: apt-get install python3-venv)" >&2
        exit 1
    }
    if ! cmp -s pyproject.toml "$2/installed$3"; then
        "$2/bin/python" -m pip install --quiet --disable-pip-version-check --upgrade 'pip>=21.3'
        "$2/bin/python" -m pip install --quiet --editable ".$3"
        cp pyproject.toml "$2/installed$3"
    fi
    PATH=$PWD/$2/bin:$PATH
    # Containers often set this. Every service and command that is started would then compile jobfit anew.
    unset PYTHONDONTWRITEBYTECODE
}
