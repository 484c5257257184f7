"""A state folder with a damaged file, or on a disk that takes nothing."""

import os
import resource
from contextlib import ExitStack, contextmanager

import pytest

from sunfed.errors import InputError, Restart
from sunfed.protocol.history import Slept
from sunfed.records import Blob
from sunfed.storage import state_dir as disk_module
from sunfed.storage.state_dir import StateDir
from sunfed.storage.store import FILE_NAME
from sunfed_coordinator import orders


@contextmanager
def opened(folder, expendable=False):
    with ExitStack() as resources:
        yield StateDir(folder, resources, expendable)


def adopt(disk, content):
    """The state of a machine that uses one blob."""
    blob = disk.blobs.put(content * 1000)
    disk.store.save("machine", "model", blob)
    for _ in range(300):
        disk.store.log("machine", 0, Slept(duration_s=1, reason="to fill some pages"))
    disk.commit()
    tidy(disk)
    return disk.blobs.folder / blob.digest


def tidy(disk):
    disk.tidy(lambda: {digest(disk)}, sweep=True)


def digest(disk):
    return Blob.model_validate(disk.store.load("machine")["model"]).digest


def model(disk):
    return disk.blobs.read(digest(disk))[:3]


@contextmanager
def no_writes():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.5, 0.9])
def test_a_database_cut_short_gives_way_to_the_spare_with_its_blobs(tmp_path, caplog, share):
    with opened(tmp_path) as disk:
        spared = adopt(disk, b"old")
        adopt(disk, b"new")
        assert not spared.exists()
    path = tmp_path / FILE_NAME
    os.truncate(path, int(share * path.stat().st_size))
    with opened(tmp_path) as disk:
        assert spared.exists()
        assert model(disk) == b"old"
    assert f"{path} has lost its latest state. Going on from the last good state" in caplog.text
    caplog.clear()
    with opened(tmp_path) as disk:
        assert (model(disk), caplog.text) == (b"old", "")


def test_a_damaged_spare_is_written_again_and_loses_nothing(tmp_path, caplog):
    with opened(tmp_path) as disk:
        adopt(disk, b"old")
    os.truncate(tmp_path / "spare/state", 100)
    with opened(tmp_path) as disk:
        tidy(disk)
    assert "spare/state is damaged" in caplog.text
    (tmp_path / FILE_NAME).unlink()
    with opened(tmp_path) as disk:
        assert model(disk) == b"old"


def test_with_no_spare_a_coordinator_refuses_to_start_and_a_node_starts_afresh(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match="is damaged and has no backup"), opened(tmp_path):
        pass
    with opened(tmp_path, expendable=True) as disk:
        assert disk.store.load("machine") == {}
    assert (tmp_path / f"{FILE_NAME}.damaged").read_bytes().startswith(b"not a database")


@pytest.mark.parametrize("harm", [b"", b"old", b"x" * 3000, None])
@pytest.mark.parametrize("size", [None, 3])
def test_a_damaged_blob_is_mended_from_its_copy_before_it_is_read_or_served(tmp_path, harm, size):
    with opened(tmp_path) as disk:
        path = adopt(disk, b"old")
        path.unlink() if harm is None else path.write_bytes(harm)
        assert disk.blobs.read(path.name, 2997, size) == b"old"
        assert path.read_bytes() == b"old" * 1000


def test_a_damaged_blob_with_no_copy_sends_the_service_back_but_only_once(tmp_path, caplog):
    def serve(disk):
        with pytest.raises(FileNotFoundError):
            disk.blobs.read(digest(disk), 0, 10)
        tidy(disk)

    with opened(tmp_path) as disk:
        old = adopt(disk, b"old")
        adopt(disk, b"new").write_bytes(b"ne")
        with pytest.raises(Restart, match="is missing or damaged"):
            serve(disk)
    with opened(tmp_path) as disk:
        assert model(disk) == b"old"
        for path in (old, tmp_path / "spare" / old.name):
            path.write_bytes(b"ol")
        with pytest.raises(Restart):
            serve(disk)
    with opened(tmp_path) as disk:
        serve(disk)
    assert "and so is its backup" in caplog.text


def test_while_nothing_can_be_written_memory_is_bounded_and_afterwards_the_state_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_module, "RETRY_S", 0)
    with opened(tmp_path) as disk:
        adopt(disk, b"old")
        with no_writes():
            for number in range(30):
                disk.store.save("machine", "nap", Slept(duration_s=number, reason=""))
                for _ in range(100):
                    disk.store.log("machine", 0, Slept(duration_s=number, reason=""))
                disk.commit()
            with pytest.raises(OSError, match="too large"):
                disk.blobs.put(b"more")
        assert (disk.durable, disk.review(), len(list(disk.blobs.folder.iterdir()))) == (False, True, 1)
        assert "cannot be written" in disk.fault
        disk.commit()
        assert (disk.durable, disk.review(), disk.fault) == (True, True, "")
    with opened(tmp_path) as disk:
        assert disk.store.load("machine")["nap"]["duration_s"] == 29
        assert len(list(disk.store.history(Slept))) == 300 + disk_module.UNSAVED_ROWS


def test_orders_cut_short_at_any_byte_still_hold(tmp_path):
    orders.amend(tmp_path, lambda standing: standing.changed(mode="stopped", revoked=("a", "b"), rollbacks=(3,)))
    given, path = orders.read(tmp_path), tmp_path / orders.FILE_NAME
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert orders.read(tmp_path) == given
    orders.revoke(tmp_path, "c")
    assert orders.read(tmp_path) == given.changed(revoked=("a", "b", "c"))
