import gzip
import hashlib
import http.client
import re
import shutil
import socket
import subprocess
import urllib.request
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sunfed.errors import InputError
from sunfed_coordinator.report import page, server
from sunfed_coordinator.settings import PageSettings
from support.reporting_fleet import NASTY

ALERTS = Path(__file__).parents[3] / "examples" / "alerts.yml"


@pytest.fixture
def ask(nasty):
    with server.serving(PageSettings(port=0, names=("Fleet.test",)), nasty.state) as address:

        def ask(path, method="GET", **headers):
            with closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)) as connection:
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                return response.status, response.read().decode()

        yield ask


def test_it_answers_only_to_its_own_names_and_only_reads(ask):
    for host in ("localhost:1", "127.0.0.1", "[::1]:8470", "fleet.TEST"):
        assert ask("/fleet.json", Host=host)[0] == 200
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:8470", "", "["):
        assert ask("/fleet.json", Host=host)[0] == 403
    assert ask("/", "POST")[0] == ask("/", "PUT")[0] == 501
    assert ask("/store.sqlite")[0] == ask("/../coordinator.toml")[0] == 404
    assert ask("/rounds.csv")[1].startswith("round,time,")


def test_browsers_keep_only_plotly_which_is_the_script_that_its_note_describes(tmp_path):
    with server.serving(PageSettings(port=0), tmp_path) as address:
        with urllib.request.urlopen(address + page.PLOTLY, timeout=60) as answer:
            assert answer.headers["Content-Encoding"] == "gzip" and "immutable" in answer.headers["Cache-Control"]
            script = gzip.decompress(answer.read())
        with urllib.request.urlopen(address + "page.js", timeout=60) as answer:
            assert answer.headers["Cache-Control"] == "no-store"
    assert hashlib.sha256(script).hexdigest() in (Path(page.__file__).parent / "plotly" / "README.md").read_text()


@pytest.mark.parametrize(("slow_s", "rounds"), [(100, 2), (-1, 1)])
def test_only_an_answer_that_was_slow_to_make_is_given_again(ask, nasty, monkeypatch, slow_s, rounds):
    monkeypatch.setattr(server, "SLOW_S", slow_s)
    monkeypatch.setattr(server, "READING_SHARE", 1e-9)
    ask("/metrics")
    nasty.round(2)
    nasty.commit()
    assert f"\nsunfed_rounds_total {rounds}.0" in ask("/metrics")[1]


def test_metrics_keep_names_as_text_and_have_all_that_the_alerts_use(ask):
    samples = [sample for family in text_string_to_metric_families(ask("/metrics")[1]) for sample in family.samples]
    stored = {sample.labels["node"]: sample.value for sample in samples if sample.name == "sunfed_node_stored_joules"}
    assert stored == dict.fromkeys(NASTY, 96 * 3600)
    assert set(re.findall(r"sunfed_\w+", ALERTS.read_text())) <= {sample.name for sample in samples}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics_and_the_rules(ask):
    for command, text in ((["metrics"], ask("/metrics")[1]), (["rules", ALERTS], "")):
        done = subprocess.run(["promtool", "check", *command], input=text, text=True, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_taken_port_stops_a_coordinator_only_if_it_was_asked_for(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(server, "USUAL_PAGE_PORT", port)
        with server.serving(PageSettings(), tmp_path) as address:
            assert urlsplit(address).hostname == "127.0.0.1" and urlsplit(address).port != port
        with pytest.raises(InputError, match=f"page.port = {port}"), server.serving(PageSettings(port=port), tmp_path):
            pass
        with server.serving(PageSettings(port=port, enabled=False), tmp_path) as address:
            assert address == ""
