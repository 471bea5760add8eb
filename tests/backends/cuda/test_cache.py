"""The disk cache of compiled CUDA kernels."""

import multiprocessing
import os
from unittest import mock

import pytest

from varattn.backends.cuda import cache, compiler
from varattn.backends.cuda.variants import Tile, Variant

IMAGE = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VARATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_warned", False)
    return tmp_path / "cache"


def builds(recipe=b"recipe"):
    """Whether asking for the image made it anew."""
    build = mock.Mock(return_value=IMAGE)
    assert cache.cached(recipe, build) == IMAGE
    return build.called


def test_whatever_changes_the_code_changes_the_entry(monkeypatch):
    compile_ = mock.Mock(return_value=IMAGE)
    monkeypatch.setattr(compiler, "_compile", compile_)
    variant = Variant("varattn_fwd", False, 64, 64, 1)
    for _ in range(2):
        compiler.image_of(variant, "sm_75")
        compiler.image_of(variant, "sm_80")
        for name, value in variant._asdict().items():
            other = {"kernel": "varattn_bwd_dkv", "tuned": Tile(4, 16, 16)}.get(name) or value + 1
            compiler.image_of(variant._replace(**{name: other}), "sm_75")
        with mock.patch.object(compiler, "version", return_value=(99, 0)):
            compiler.image_of(variant, "sm_75")
        for name in (b"mask.h", b"mma_sync/fwd.cu"):
            with mock.patch.dict(compiler.sources(), {name: b""}):
                compiler.image_of(variant, "sm_75")
        assert compile_.call_count == 5 + len(variant)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + b"?" + x[100:], lambda x: bytes(len(x))],
    ids=["empty", "cut short", "a wrong byte", "zeros"],
)
def test_a_damaged_entry_is_mended(folder, damage):
    assert [builds(), builds()] == [True, False]
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds(), builds()] == [True, False]


def test_an_entry_under_anothers_name_is_not_believed(folder):
    builds()
    (entry,) = folder.iterdir()
    cache.cached(b"other", lambda: b"another image")
    next(path for path in folder.iterdir() if path != entry).replace(entry)
    assert builds()


def assert_works_with_one_warning():
    with pytest.warns(RuntimeWarning, match="set VARATTN_CACHE_DIR") as caught:
        assert [builds(), builds(b"other")] == [True, True]
    assert len(caught) == 1


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    """Permissions do not stop root, so a file stands where the folder would go."""
    (tmp_path / ".cache").touch()
    monkeypatch.delenv("VARATTN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_works_with_one_warning()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert [builds(), builds(), (tmp_path / "elsewhere/varattn").is_dir()] == [True, False, True]


def test_no_home(monkeypatch):
    monkeypatch.setenv("VARATTN_CACHE_DIR", "~nobody-of-this-name/cache")
    assert_works_with_one_warning()


def test_a_read_only_cache_is_still_read_and_gets_no_litter(folder, monkeypatch):
    builds(b"stored")
    monkeypatch.setattr(cache.Path, "replace", mock.Mock(side_effect=PermissionError("read-only")))
    assert_works_with_one_warning()
    assert (builds(b"stored"), len(os.listdir(folder))) == (False, 1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_losing_a_race_on_windows_is_no_failure(monkeypatch):
    def while_another_process_stores_and_opens_it():
        builds()
        monkeypatch.setattr(cache.Path, "replace", mock.Mock(side_effect=PermissionError("in use")))
        return IMAGE

    assert cache.cached(b"recipe", while_another_process_stores_and_opens_it) == IMAGE


def race_for_entries(start):
    start.wait()
    for number in range(30):
        builds(bytes([number]))


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*fork:DeprecationWarning")
def test_several_processes_at_once(folder):
    forking = multiprocessing.get_context("fork")
    start = forking.Barrier(4)
    workers = [forking.Process(target=race_for_entries, args=(start,)) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert len(os.listdir(folder)) == 30
    assert not any(builds(bytes([number])) for number in range(30))
