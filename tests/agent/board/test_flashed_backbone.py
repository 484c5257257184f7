import pytest

from sunfed.protocol.jobs import Held
from sunfed.storage import backbone_file
from sunfed.storage.blobs import Blobs
from sunfed_agent.board.flashed_backbone import FlashedBackbone
from sunfed_agent.node.state import NodeState

WEIGHTS = bytes(range(256)) * 20


@pytest.fixture
def card(tmp_path):
    """The file, the backbone in it, and a new node's blobs."""
    theirs, path = Blobs(tmp_path / "coordinator"), tmp_path / "backbone.bin"
    held = Held(model="a" * 64, blob=theirs.put(WEIGHTS).digest)
    path.write_bytes(backbone_file.pack(held, theirs))
    return path, held, Blobs(tmp_path / "node")


def test_a_new_node_holds_the_backbone_and_keeps_the_file(card):
    path, held, blobs = card
    before, state = path.read_bytes(), FlashedBackbone(path).added_to(NodeState(), blobs)
    blobs.sweep(state.blobs())
    assert (state.held, blobs.read(held.blob), path.read_bytes()) == ({"backbone": held}, WEIGHTS, before)


def test_a_node_that_holds_a_model_or_has_no_file_is_left_alone(card, caplog):
    path, held, blobs = card
    state = NodeState(held={"backbone": held.changed(model="b" * 64)})
    assert FlashedBackbone(path).added_to(state, blobs) == state
    assert FlashedBackbone(path.with_name("absent")).added_to(NodeState(), blobs) == NodeState()
    assert not (list(blobs.folder.iterdir()) or caplog.text)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data[:999] + b"?" + data[1000:], "damaged or cut short"),
        (lambda data: data[:50], "does not begin as"),
        (lambda data: WEIGHTS[::-1], "does not begin as"),
        (lambda data: b"", "does not begin as"),
    ],
)
def test_a_damaged_file_is_named_ignored_and_kept(card, caplog, damage, cause):
    path, _, blobs = card
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert FlashedBackbone(path).added_to(NodeState(), blobs) == NodeState()
    (line,) = caplog.messages
    assert line.startswith(f"{path} is ignored") and cause in line
    assert (path.read_bytes(), list(blobs.folder.iterdir())) == (damaged, [])


def test_a_file_that_cannot_be_read_does_not_stop_the_agent(card, caplog):
    path, _, blobs = card
    assert FlashedBackbone(path.parent).added_to(NodeState(), blobs) == NodeState()
    assert "is ignored" in caplog.text
