"""`sunfed review`: the folders, the server, and the page in Chromium."""

import errno
import http.client
import io
import json
import os
import socket
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from sunfed.errors import InputError
from sunfed.protocol.messages import COORDINATOR, Picture
from sunfed_coordinator.desk import moves, server
from sunfed_coordinator.desk.folder import DeskFolder
from sunfed_coordinator.desk.labelling import Labelling, Lookalike
from sunfed_coordinator.state.desk import GUESSES_KEY, Guesses
from support.browsers import needs_chromium, visit

SETTINGS = 'task = {name = "folder", data = "pictures"}\n'
MARKUP = '<img src=x onerror="window.ran=1">'


def png(shade, side_px=8):
    Image.new("L", (side_px, side_px), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Inbox:
    """A coordinator that is down, with the classes deer and fox."""

    def __init__(self, desk):
        self.desk, self.config, self.root = desk, desk.folder / "coordinator.toml", desk.folder / "pictures"
        self.config.write_text(SETTINGS)
        self.add_classes("deer", "fox")
        self.labelling = Labelling(self.config)

    def add_classes(self, *names):
        for name in names:
            (self.root / "train" / name).mkdir(parents=True)

    def fill(self, *guesses):
        """Picture number n has the shade n. Return their ids."""
        for key in range(len(guesses)):
            picture = Picture(key=key, taken_s=1.8e9 + key, reason="unsure", data=png(key))
            assert DeskFolder(self.root).receive("pole-1", picture) == ""
        names = sorted(path.name for path in self.root.glob("review/*/*"))
        self.desk.store.save(COORDINATOR, GUESSES_KEY, Guesses(by_file=dict(zip(names, guesses, strict=True))))
        self.desk.commit()
        return [picture["id"] for picture in self.labelling.sheet()["pictures"]]

    def places(self):
        """Each picture's shade and folder."""
        paths = self.root.rglob("*.png")
        return sorted((Image.open(it).getpixel((0, 0)), str(it.parent.relative_to(self.root))) for it in paths)


@pytest.fixture
def inbox(desk):
    return Inbox(desk)


@pytest.fixture
def address(inbox):
    with server.listen(inbox.labelling, 0) as page, page.on_a_thread():
        yield page.address


def test_labels_skips_and_undos_are_moves_and_a_mistyped_class_leaves_no_folder(inbox):
    first, second, third = inbox.fill("fox", "fox", "fox")
    inbox.labelling.label(first, "deer")
    inbox.labelling.skip(second)
    inbox.labelling.label(third, " he\u0301ronn ")
    assert inbox.places() == [(0, "train/deer"), (1, "skipped/pole-1"), (2, "train/h\u00e9ronn")]
    (inbox.root / "review/pole-1").rmdir()
    for key in (third, second, first):
        assert inbox.labelling.sheet()["undo"] == key
        inbox.labelling.undo(key)
    assert inbox.places() == [(shade, "review/pole-1") for shade in range(3)]
    assert sorted(it.name for it in (inbox.root / "train").iterdir()) == ["deer", "fox"]


@pytest.mark.parametrize("disk", ["the same", "one that cannot refuse to replace", "another"])
def test_no_file_is_overwritten(inbox, monkeypatch, disk):
    def across_disks(source, path, rename=Path.rename):
        if source.parent != path.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, path)

    if disk != "the same":
        monkeypatch.setattr(moves, "_renameat2", None)
    if disk == "another":
        monkeypatch.setattr(Path, "rename", across_disks)
        monkeypatch.setattr(os, "sync", lambda: None)
    (key,) = inbox.fill("fox")
    waiting = inbox.labelling.path(key)
    (inbox.root / "train/fox" / waiting.name).write_bytes(png(100))
    inbox.labelling.label(key, "fox")
    assert inbox.places() == [(0, "train/fox"), (100, "train/fox")]
    waiting.write_bytes(png(200))
    inbox.labelling.undo(key)
    assert inbox.places() == [(0, "review/pole-1"), (100, "train/fox"), (200, "review/pole-1")]
    assert not list(inbox.root.rglob(".*"))


def test_a_file_manager_may_move_files_meanwhile_and_a_disk_may_go(inbox):
    first, second, third = inbox.fill("fox", "fox", "fox")
    inbox.labelling.label(first, "fox")
    for path in (*inbox.root.glob("train/fox/*"), inbox.labelling.path(second)):
        path.rename(inbox.root / "train/deer" / path.name)
    for change in (lambda: inbox.labelling.undo(first), lambda: inbox.labelling.label(second, "owl")):
        with pytest.raises(InputError, match="moved or deleted meanwhile"):
            change()
    (inbox.root / "train/owl").touch()
    with pytest.raises(InputError, match=r"stays where it was.*owl: File exists"):
        inbox.labelling.label(third, "owl")
    assert inbox.places() == [(0, "train/deer"), (1, "train/deer"), (2, "review/pole-1")]
    inbox.root.rename(inbox.root.with_name("away"))
    assert inbox.labelling.sheet()["waiting"] == 0 and not inbox.root.exists()


def test_a_closed_folder_is_named_with_its_remedy(inbox, monkeypatch):
    def closed(source, path):
        raise PermissionError(errno.EACCES, "Permission denied", str(source))

    (key,) = inbox.fill("fox")
    monkeypatch.setattr(moves, "_rename", closed)
    with pytest.raises(InputError, match=r"stays where it was.*Permission denied.*chmod -R g\+rwX"):
        inbox.labelling.label(key, "fox")


def test_names_that_cannot_be_folders_are_refused_and_lookalikes_need_a_second_word(inbox):
    (key,) = inbox.fill("fox")
    unsafe = ["", " ", ".", "..", "../x", "/x", "a\\b", ".x", "x.", "a\0", "a\nb", "a\u202eb", "\udc80", "\u00e9" * 61]
    for name in (*unsafe, "Unknown", "NUL", "com1.txt", "lost+found"):
        with pytest.raises(InputError, match="cannot name a class"):
            inbox.labelling.label(key, name, insist=True)
    with pytest.raises(Lookalike, match="'Fox' looks like the class 'fox'"):
        inbox.labelling.label(key, "Fox")
    assert sorted(it.name for it in (inbox.root / "train").iterdir()) == ["deer", "fox"]
    inbox.labelling.label(key, "Fox", insist=True)
    assert inbox.places() == [(0, "train/Fox")]


def test_classes_and_guesses_follow_the_fleets_renames_and_a_nodes_class_is_no_path(inbox):
    inbox.add_classes("foxx", "blur", "unknown", ".hidden")
    inbox.desk.adopt("owl", "../up")
    keys = inbox.fill("foxx", "deer", "blur", "../up", "owl")
    inbox.config.write_text(SETTINGS + 'classes = {rename = {foxx = "fox", deer = "roe"}, drop = ["blur"]}')
    sheet = inbox.labelling.sheet()
    assert [it["name"] for it in sheet["classes"]] == ["fox", "owl", "roe"]
    assert [it["guess"] for it in sheet["pictures"]] == ["fox", "roe", None, None, "owl"]
    inbox.config.write_text("half-saved")
    assert inbox.labelling.sheet() == sheet
    with pytest.raises(InputError, match=r"classes\.drop"):
        inbox.labelling.label(keys[2], "blur")
    for key, name in zip(keys, ("fox", "roe", "foxx", "deer", "owl"), strict=True):
        inbox.labelling.label(key, name)
    assert [folder[6:] for _, folder in inbox.places()] == ["fox", "deer", "fox", "deer", "owl"]


def test_the_inbox_takes_only_small_jpegs_and_pngs(inbox):
    Image.new("L", (8, 8)).save(gif := io.BytesIO(), "GIF")
    for data in (png(0, 1025), gif.getvalue(), b"\x89PNG<script>", b"<svg/>"):
        refusal = DeskFolder(inbox.root).receive("pole-1", Picture(key=1, taken_s=0, reason="rare", data=data))
        assert refusal == "it is not a JPEG or PNG of at most 1024 pixels a side"
    assert not (inbox.root / "review").exists()


def test_only_the_page_with_its_secret_reads_or_changes_anything(inbox, address):
    (key,) = inbox.fill("fox")
    _, host, secret, *_ = urlsplit(address)
    own, skip = {"Origin": f"http://{host}"}, json.dumps({"do": "skip", "id": key})

    def ask(path, body=None, **headers):
        with closing(http.client.HTTPConnection(host, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    for path in ("/", "/inbox.json", f"/pictures/{key}", f"{secret[:-2]}/inbox.json", "//inbox.json"):
        assert ask(path)[0] == ask(path, skip, **own)[0] == 403
    assert ask(secret, Host="other.test")[0] == 403
    assert ask(secret + "inbox.json", skip, Host="other.test", Origin="http://other.test")[0] == 403
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "http://other.test"}):
        assert ask(secret + "inbox.json", skip, **headers)[0] == 403
    for body in ("{", "[]", '{"do": "delete", "id": "x"}', "[" * 4000):
        assert ask(secret + "inbox.json", body, **own)[0] == 400
    assert ask(secret + "pictures/../../coordinator.toml")[0] == ask(secret + "server.py")[0] == 404
    assert inbox.places() == [(0, "review/pole-1")]

    (inbox.root / "review/pole-1/link.jpg").symlink_to(inbox.config)
    assert json.loads(ask(secret + "inbox.json")[1])["waiting"] == 1
    status, content, headers = ask(f"{secret}pictures/{key}")
    assert (status, content, headers["Content-Type"]) == (200, png(0), "image/png")
    assert (headers["Cross-Origin-Resource-Policy"], headers["X-Content-Type-Options"]) == ("same-origin", "nosniff")
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= {*ask(secret)[2]["Content-Security-Policy"].split("; ")}
    assert ask(secret + "inbox.json", skip, **own)[0] == 200 and inbox.places() == [(0, "skipped/pole-1")]


def test_the_command_says_what_is_missing(inbox, sunfed, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, said = sunfed("review", "--fleet", inbox.config.parent, "--port", port)
        assert code == 2 and f"--port {port}: Address already in use" in said
    assert "holds no coordinator.toml" in sunfed("review", tmp_path)[1]
    inbox.config.write_text("")
    assert "no inbox without task.data" in sunfed("review", "--config", inbox.config)[1]


@needs_chromium
def test_fifty_pictures_by_keyboard_and_touch(browser, inbox, address):
    inbox.add_classes(MARKUP, "pine marten", *(f"warbler {number}" for number in range(100)))
    inbox.fill(*["fox"] * 49, MARKUP)
    with visit(browser, address, width_px=390, has_touch=True) as page:

        def press(*keys, typed="", left):
            expect(page.locator("img")).to_have_js_property("complete", True)
            page.keyboard.type(typed)
            for key in keys:
                page.keyboard.press(key) if key.isalnum() else page.tap(key)
            expect(page.locator("#waiting")).to_have_text(f"{left} waiting")

        began_s = time.monotonic()
        press("2", left=49)
        press("Enter", typed="mar", left=48)
        press("ArrowDown", "Enter", typed="warbler 7", left=47)
        press("Enter", typed="owk", left=46)
        press("ArrowLeft", left=47)
        press("Enter", typed="owl", left=46)
        press("ArrowRight", left=45)
        press("ArrowDown", "Enter", typed="Deer", left=45)
        expect(page.locator("#message")).to_contain_text("looks like the class 'deer'")
        press("Escape", "#classes >> text=deer", left=44)
        press("#skip", left=43)
        press("#undo", left=44)
        press("#accept", left=43)
        for left in range(42, 0, -1):
            press("Enter", left=left)
        expect(page.locator("#accept")).to_contain_text(MARKUP)
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 390]
        press("Enter", left=0)
        assert time.monotonic() - began_s < 180
    folders = ["deer", "pine marten", "warbler 70", "owl", "pole-1", "deer", *["fox"] * 43, MARKUP]
    assert [folder.partition("/")[2] for _, folder in inbox.places()] == folders
