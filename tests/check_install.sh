#!/usr/bin/env bash
# Install without extras from a wheel and from a git URL, and run a fit with each from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

fit_a_circle() {
    venv/bin/python -c "import numpy; numpy.save('angles.npy', numpy.arange(300)[:, None] * 2 * numpy.pi / 300)"
    venv/bin/dmapdist run angles.npy "$1.zarr" --n-modes 4 --epsilon 0.05 --period 2pi --quiet >/dev/null
    venv/bin/dmapdist info "$1.zarr" >/dev/null
    venv/bin/python - "$1" <<'END'
import sys, dmapdist, numpy
assert dmapdist.__file__.startswith(sys.prefix), dmapdist.__file__
numpy.testing.assert_allclose(dmapdist.open_result(sys.argv[1] + ".zarr").rate, [0.5, 0.5, 2, 2], rtol=1e-4)
END
    echo "$1: installed and ran"
}

pip wheel --no-deps --wheel-dir dist "$checkout"
pip install --no-compile dist/*.whl
fit_a_circle wheel
{ venv/bin/dmapdist report wheel.zarr 2>&1 || true; } | grep -F "dmapdist[plot]" >/dev/null

pip uninstall --yes dmapdist
pip install --no-compile "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
fit_a_circle git
