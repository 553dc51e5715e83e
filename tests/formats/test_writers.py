"""A file that is still being written is recognised."""

import fcntl
import sys

import pytest

from modelport.formats.storage.writers import has_writer


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
@pytest.mark.parametrize("may_lease", [True, False])
def test_only_a_file_that_is_open_for_writing_has_a_writer(tmp_path, monkeypatch, may_lease):
    def as_for_another_users_file(*_):
        raise PermissionError

    if not may_lease:
        monkeypatch.setattr(fcntl, "fcntl", as_for_another_users_file)
    (path := tmp_path / "model.onnx").touch()
    for mode, expected in (("wb", True), ("ab", True), ("r+b", True), ("rb", False)):
        with path.open(mode):
            assert has_writer(path) == expected
