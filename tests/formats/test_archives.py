"""Archives as people pack them load. Those that reach outside, or are too large, leave nothing."""

import gzip
import os
import shutil
import stat
import tarfile
import zipfile

import pytest

from endpoints import CSV, DOUBLER, answer, invoke, pack
from harness import ROOT, Server, one_line

IRIS = (ROOT / "examples/models/iris/1/model.onnx").read_bytes()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/v2"


def tar_of(path, *members):
    """A member is a name, or `name -> target` for a link, or `name => target` for a hard one."""
    with tarfile.open(path, "w") as archive:
        for text in members:
            name, arrow, target = [*text.split(), "", ""][:3]
            member = tarfile.TarInfo(name)
            member.type = {"": tarfile.REGTYPE, "->": tarfile.SYMTYPE, "=>": tarfile.LNKTYPE}[arrow]
            member.linkname = target
            archive.addfile(member)
    return path


def zip_of(path, *members):
    with zipfile.ZipFile(path, "w") as archive:
        for text in members:
            name, _, target = text.partition(" -> ")
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFLNK if target else stat.S_IFREG) << 16
            archive.writestr(member, target)
    return path


def test_wrapping_folders_and_what_macos_adds_are_passed_over(tmp_path):
    junk = {
        "._out": b"\0\5",
        "out/.DS_Store": b"\0",
        "__MACOSX/out/._x": b"",
        "out/a/._net.onnx": b"\0",
    }
    members = {"out/a/net.onnx": IRIS, "out/README.txt": "notes", **junk}
    with Server(pack(tmp_path / "iris.tar.gz", members)) as server:
        assert server.ready("iris")
        assert len(answer(invoke(server, "5,3,1,0", CSV))[0]) == 3


def test_links_that_stay_inside_are_kept(tmp_path):
    (tmp_path / "m/code").mkdir(parents=True)
    (tmp_path / "m/blob").write_text(DOUBLER)
    os.link(tmp_path / "m/blob", tmp_path / "m/copy")
    (tmp_path / "m/code/inference.py").symlink_to("../copy")
    with Server(pack(tmp_path / "m.tar.gz", tmp_path / "m")) as server:
        assert answer(invoke(server, [1])) == [2]


@pytest.mark.parametrize(("make", "name"), [(tar_of, "m.tar"), (zip_of, "m.zip")])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["fine", "a/../../../escaped"], "outside the destination"),
        (["{tmp}/escaped"], "outside the destination"),
        (["up -> ../.."], "outside the destination"),
        (["out -> {tmp}"], "outside the destination"),
        (["a/b -> ..", "c -> a/b/.."], "outside the destination"),
        (["out -> {tmp}", "out/escaped"], "go through it"),
        (["out -> {tmp}", "out/escaped -> x"], "go through it"),
        (["a", "a/b"], "cannot be unpacked"),
    ],
)
def test_an_archive_that_reaches_outside(tmp_path, cache, make, name, members, message):
    archive = make(tmp_path / name, *(text.format(tmp=tmp_path) for text in members))
    assert message in one_line(archive)
    assert sorted(os.listdir(tmp_path)) == ["cache", name]
    assert os.listdir(cache) == []


@pytest.mark.parametrize(
    "members", [["a => ../x"], ["a => /etc/hostname"], ["s -> /etc", "a => s/hostname"]]
)
def test_a_hard_link_to_another_file(tmp_path, members):
    assert "cannot be unpacked" in one_line(tar_of(tmp_path / "m.tar", *members))


def test_an_archive_that_expands_too_far(tmp_path, cache):
    member = tarfile.TarInfo("zeros")
    member.size = 2 << 30
    (tmp_path / "bomb.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    assert "expands past 1073741824 bytes" in one_line(tmp_path / "bomb.tar.gz")
    members = {"code/inference.py": DOUBLER, "a": bytes(600), "b": bytes(600)}
    small = pack(tmp_path / "m.tar.gz", members)
    shutil.unpack_archive(small, tmp_path / "m", filter="data")
    for path in (tmp_path / "m").rglob("*"):
        path.touch()  # a zip file has no dates before 1980
    for archive in (small, shutil.make_archive(tmp_path / "m", "zip", tmp_path / "m")):
        assert "1024 bytes; raise --max-archive-size" in one_line(
            archive, "--max-archive-size=1KiB"
        )
    assert os.listdir(cache) == []


def test_an_archive_with_a_flipped_bit(tmp_path):
    plain = gzip.decompress(pack(tmp_path / "m.tar.gz", {"model.onnx": IRIS}).read_bytes())
    stored = bytearray(gzip.compress(plain, 0))
    stored[stored.index(IRIS) + 100] ^= 1
    (tmp_path / "m.tar.gz").write_bytes(stored)
    assert "CRC" in one_line(tmp_path / "m.tar.gz")


def test_an_archive_with_no_model_or_two_is_named_as_the_user_knows_it(tmp_path):
    assert "/m.tar.gz holds no model" in one_line(pack(tmp_path / "m.tar.gz", {"notes.md": "x"}))
    two = pack(tmp_path / "two.tar.gz", {"a.onnx": IRIS, "b.onnx": IRIS})
    assert "holds `a.onnx`, `b.onnx`; expected one model file" in one_line(two)
