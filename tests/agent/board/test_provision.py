import os
import shutil

import pytest

from sunfed import keys
from sunfed.errors import InputError
from sunfed_agent.board.provision import Board, check_identity


def insert(card, serial):
    (card / "proc/device-tree/serial-number").write_text(f"{serial}\0")
    board = Board(card)
    board.boot()
    return board


def key_of(card):
    return (card / "etc/sunfed/node.key").read_bytes()


def assert_enrolled_as(card, name):
    check_identity(name, *(card / "etc/sunfed" / file for file in ("ca.crt", "node.crt", "node.key")))
    key, home = (card / "etc/sunfed/node.key").stat(), (card / "var/lib/sunfed").stat()
    assert (key.st_mode & 0o777, key.st_uid) == (0o600, home.st_uid)
    assert f'name = "{name}"' in (card / "etc/sunfed/agent.toml").read_text()


@pytest.fixture
def card(tmp_path):
    for folder in ("etc/sunfed", "var/lib/sunfed/state", "proc/device-tree"):
        (tmp_path / "card" / folder).mkdir(parents=True)
    if os.geteuid() == 0:
        shutil.chown(tmp_path / "card/var/lib/sunfed", "nobody")
    return tmp_path / "card"


def test_boards_flashed_from_one_image_make_their_own_keys_once(card, tmp_path):
    twin = shutil.copytree(card, tmp_path / "twin")
    insert(card, 1421)
    insert(twin, 1422)
    first = key_of(card)
    assert first != key_of(twin)
    for serial in (1421, "", "0000000000000", 1421):  # a serial that cannot be read is not another board's
        insert(card, serial)
        assert key_of(card) == first


def test_a_signed_request_enrols_the_board_and_no_other(card, fleet, sunfed, tmp_path):
    other = insert(shutil.copytree(card, tmp_path / "twin"), 1422)
    board, key = insert(card, 1421), key_of(card)
    sunfed("enroll", "east", "--fleet", fleet.folder, "--request", board.request, "--power", "mains")
    with pytest.raises(InputError, match="is not for the key"):
        other.adopt(fleet.folder / "nodes/east")
    assert not other.config.exists()
    board.adopt(fleet.folder / "nodes/east")
    assert_enrolled_as(card, "east")
    assert key_of(card) == key


def test_a_folder_left_on_the_card_is_adopted_and_removed(card, fleet):
    left = shutil.copytree(fleet.folder / "nodes/north", card / "boot/sunfed")
    insert(card, 1421)
    assert_enrolled_as(card, "north")
    assert not list(left.iterdir())


def test_a_copy_of_an_enrolled_card_gives_up_its_key_and_state(card, fleet):
    insert(card, 1421).adopt(fleet.folder / "nodes/north")
    (card / "var/lib/sunfed/state/gauge").write_text("full")
    key = key_of(card)
    assert not insert(card, 1422).config.exists()
    assert all(path.read_bytes() != key for path in card.rglob("*") if path.is_file())
    assert not list((card / "var/lib/sunfed/state").iterdir())
    assert [path.read_text() for path in card.rglob("gauge")] == ["full"]


def test_an_identity_is_replaced_only_on_request(card, fleet):
    board = insert(card, 1421)
    for _ in range(2):
        board.adopt(fleet.folder / "nodes/north")
    with pytest.raises(InputError, match="--new-key"):
        board.adopt(fleet.folder / "nodes/south")
    assert_enrolled_as(card, "north")
    board.renew()
    board.adopt(fleet.folder / "nodes/south")
    assert_enrolled_as(card, "south")


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("agent.toml", '"north"', '"south"', "Set the name that was enrolled"),
        ("agent.toml", 'source = "mains"', "", "power.source is missing"),
        ("node.crt", "MII", "", "not a PEM certificate"),
        ("node.key", "MIG", "", "not a key"),
    ],
)
def test_a_faulty_folder_changes_nothing(card, fleet, file, old, new, words):
    board, key, path = insert(card, 1421), key_of(card), fleet.folder / "nodes/north" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        board.adopt(path.parent)
    assert key_of(card) == key and not board.config.exists()


@pytest.mark.parametrize("writes", range(8))
def test_a_first_boot_cut_at_any_write_is_finished_by_the_next(card, fleet, monkeypatch, writes):
    shutil.copytree(fleet.folder / "nodes/north", card / "boot/sunfed")
    left, write = iter(range(writes, -1, -1)), keys.write_atomically

    def fading(path, data):
        if not next(left):
            raise SystemExit
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("sunfed_agent.board.provision.write_atomically", fading)
        patch.setattr("sunfed.keys.write_atomically", fading)
        insert(card, 1421)
    insert(card, 1421)
    assert_enrolled_as(card, "north")
