"""The script that starts a fork server: `python boot.py CONTROL_FD [MODULE ...]`.

It makes `modelport` importable without putting the server's other packages on the path, since a
model may run in an environment of its own.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def provide_package() -> None:
    init = os.path.join(os.path.dirname(_HERE), "__init__.py")
    spec = importlib.util.spec_from_file_location("modelport", init)
    assert spec
    assert spec.loader
    sys.modules["modelport"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["modelport"])


def _boot() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    provide_package()

    from modelport.worker.forkserver import main

    main(int(sys.argv[1]), sys.argv[2:])


if __name__ == "__main__":
    _boot()
