"""The script that starts a template process: `python boot.py CONTROL_FD [MODULE ...]`.

It makes `modelport` importable without putting the server's other packages on the path, since a
model may run in an environment of its own.
"""

import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    init = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("modelport", init)
    assert spec
    assert spec.loader
    sys.modules["modelport"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["modelport"])

    from modelport.worker.template import main

    main(int(sys.argv[1]), sys.argv[2:])


if __name__ == "__main__":
    _boot()
