"""A worker restarts while another model in its folder is edited and loaded again."""

import os
import signal

from harness import Server, wait_for, write

SOURCE = """
import os, time

class Model:
    def load(self):
        while os.path.exists(os.environ["SIGNS"] + "/hold-{name}"):
            open(os.environ["SIGNS"] + "/held", "w").close()
            time.sleep(0.01)

    def predict(self, x: int) -> int:
        return x * {factor}
"""


def test_the_other_models_new_code_is_not_taken_for_its_own(tmp_path):
    def model(name, factor):
        return write(tmp_path / f"models/{name}.py", SOURCE.format(name=name, factor=factor))

    arguments = model("a", 2), model("b", 3), "--model-control-mode=explicit", "--load-model=*"
    with Server(*arguments, env={"SIGNS": str(tmp_path)}) as server:
        model("b", 30)
        hold = write(tmp_path / "hold-a", "")
        os.kill(server.workers("a")[0], signal.SIGKILL)
        wait_for((tmp_path / "held").exists)
        server.load("b")
        hold.unlink()
        assert [server.generate(name, x=1).json().get("output") for name in "ab"] == [2, 30]
        assert "cannot restart" not in server.log
