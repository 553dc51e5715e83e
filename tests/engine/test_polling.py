"""Following a repository."""

import shutil
import time

import pytest

from harness import PRELUDE, Server, ensemble, python_model, times, wait_for, write

POLL = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
PID = "def one(self, request): return reply(Y=np.array([os.getpid()], np.int32))"
WHOLE = (PRELUDE + f"    {times(2)}\n    {times(5)}\n").encode()
HALF = WHOLE.index(b"* 2)\n") + 5  # up to here it is a model too, and a wrong one


@pytest.fixture(scope="module")
def server(folder):
    with Server("--model-repository", folder, *POLL) as running:
        yield running


@pytest.fixture
def publish(folder, tmp_path):
    """Write a model elsewhere, and move each part into place."""

    def move(name, *arguments, **options):
        made = python_model(tmp_path, name, *arguments, **options)
        (folder / name).mkdir(exist_ok=True)
        for path in sorted(made.iterdir(), reverse=True):
            path.replace(folder / name / path.name)

    return move


def looked_twice(server, publish, name):
    """A model that was published after a change has loaded, so that change was seen too."""
    publish(name)
    wait_for(lambda: server.ready(name))


def test_models_and_versions_come_and_go(server, folder, publish):
    publish("m", times(2))
    wait_for(lambda: server.ready("m"))
    publish("m", times(3), versions=(2,))
    wait_for(lambda: server.y("m") == [3])
    shutil.rmtree(folder / "m/2")
    wait_for(lambda: server.y("m") == [2])
    shutil.rmtree(folder / "m")
    wait_for(lambda: not server.ready("m"))
    assert server.web.get("/v2/health/ready").status_code == 200
    wait_for(lambda: server.index("m") == {})


def test_a_new_version_leaves_the_unchanged_ones_running(server, folder, publish):
    publish("kept", PID, "version_policy { all {} }")
    wait_for(lambda: server.ready("kept"))
    pid = server.y("kept")
    publish("kept", PID, tensors=None, versions=(2,))
    wait_for(lambda: server.ready("kept/versions/2"))
    assert server.y("kept", model_version="1") == pid


def test_a_broken_change_is_tried_once_and_its_mend_is_taken(server, folder, publish):
    publish("mended", times(2))
    wait_for(lambda: server.ready("mended"))
    publish("mended", "def initialize(self, args): raise OSError('no weights')", versions=(2,))
    wait_for(lambda: server.index("mended").get("2") == "UNAVAILABLE OSError: no weights")
    looked_twice(server, publish, "marker")
    assert (server.y("mended"), server.log.count("Model `mended` failed to load")) == ([2], 1)
    write(folder / "mended/2/model.py", WHOLE)
    wait_for(lambda: server.y("mended") == [5])


def test_a_copy_that_stalls_is_not_loaded_nor_is_its_ensemble(server, folder, publish):
    python_model(folder, "copied", versions=())
    path = folder / "copied/1/model.py"
    path.parent.mkdir()
    with path.open("wb", buffering=0) as file:
        file.write(WHOLE[:HALF])
        ensemble(folder, "graph", "copied X=X > Y=Y")
        wait_for(lambda: f"waits for {path}, which is still being written" in server.log)
        looked_twice(server, publish, "another_marker")
        assert not server.ready("copied")
        file.write(WHOLE[HALF:])
    wait_for(lambda: server.ready("graph"))
    assert server.y("graph") == [5]


def test_a_changed_ensemble_waits_for_its_new_step(server, folder, publish):
    publish("old_step", times(2))
    ensemble(folder, "early", "old_step X=X > Y=Y")
    wait_for(lambda: server.ready("early"))
    ensemble(folder, "early", "new_step X=X > Y=Y")
    wait_for(lambda: "it needs `new_step`" in server.index("early").get(None, ""))
    assert server.y("early") == [2]
    publish("new_step", times(3))
    wait_for(lambda: server.y("early") == [3])
    assert server.index("early") == {"1": "READY"}


def test_a_file_that_keeps_growing_is_not_loaded(tmp_path):
    repository = tmp_path / "models"
    python_model(repository, "m", times(1))
    with Server(repository, "--model-control-mode=poll", "--repository-poll-secs=1") as slow:
        path = write(repository / "m/2/model.py", WHOLE[:HALF])
        for piece in [b"#\n"] * 60 + [WHOLE[HALF:]]:
            with path.open("ab") as file:
                file.write(piece)
            time.sleep(0.04)
        wait_for(lambda: slow.y("m") == [5])
        assert slow.log.count("Model `m` is loaded") == 1


def test_a_copy_under_way_at_start_is_loaded_when_it_ends(tmp_path):
    model = python_model(tmp_path / "models", "m")
    with (model / "1/model.py").open("wb", buffering=0) as file:
        file.write(WHOLE[:HALF])
        with Server(model.parent, *POLL) as early:
            assert not early.ready("m")
            file.write(WHOLE[HALF:])
            file.close()
            wait_for(lambda: early.ready("m"))
            assert early.y("m") == [5]


def test_a_repository_that_cannot_be_read_unloads_nothing(tmp_path):
    model = python_model(tmp_path / "models", "m")
    with Server("--model-repository", model.parent, *POLL) as blind:
        model.parent.rename(tmp_path / "away")
        wait_for(lambda: "Polling failed" in blind.log)
        assert blind.y("m") == [1]
