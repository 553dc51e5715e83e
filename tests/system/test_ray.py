"""Ray Serve. Ray would reach for the network, so it starts only where there is none."""

import os
import subprocess
import sys
import tempfile

import pytest

from harness import ROOT, write

pytestmark = pytest.mark.slow

# Its processes end with the namespace.
ALONE = [
    "unshare",
    "-rnpf",
    "--mount-proc",
    "--kill-child",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def alone(*arguments):
    if subprocess.run([*ALONE, "sh", "true"], check=False).returncode:
        pytest.skip("needs namespaces")
    with tempfile.TemporaryDirectory() as home:  # short, for the paths of Ray's sockets
        write(ROOT / home / "ray_bootstrap_config.yaml", "{}")
        env = os.environ | QUIET | {"HOME": home, "RAY_TMPDIR": home}
        command = [*ALONE, "sh", sys.executable, *arguments]
        return subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=400, check=False
        )


def test_two_nodes_scale_and_outlive_the_loss_of_one():
    done = alone(ROOT / "tests/support/ray_cluster.py")
    print(done.stdout[-3000:])
    assert done.returncode == 0, done.stderr[-6000:]


def test_a_wrong_argument_is_named_before_anything_starts():
    done = alone("-c", "import modelport.ray; modelport.ray.app({'paths': 'm', 'on-demnd': 'x'})")
    assert "did you mean `on_demand`?" in done.stderr
