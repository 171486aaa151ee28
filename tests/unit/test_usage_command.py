"""`usage` and the ways to reach a Prometheus. tests/cluster/test_usage.py has the real one."""

import csv
import json
import socket
import subprocess

import pytest
from click.testing import CliRunner

from dra_gpu.cli import usage
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.usage.metric_names import BUSY, CLOCK, GAPS, HELD, MEASURED
from dra_gpu.explain.usage_totals import Extremes, Series, totals
from tests.unit.api_server import serving

NOW = 1_800_000_000


@pytest.fixture(autouse=True)
def in_turn(monkeypatch):
    monkeypatch.setattr(usage, "PARALLEL_QUERIES", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with serving() as server:
        yield server


def vector(*samples, **more):
    return {"data": {"result": [{"metric": labels, "value": [0, str(value)]} for labels, value in samples]}, **more}


def script(server, *names, **more):
    """An hour in which each namespace held one GPU, and nothing was measured."""
    node = {"node": "a", "since": "1.000"}

    def each(value):
        return vector(*((node | {"namespace": name}, value) for name in names))

    clock = [vector((node, NOW - 3600)), vector((node, NOW), **more)]
    server.script(
        vector(({}, NOW)),
        vector(({"node": "without-gpus"}, 0)),
        *clock,
        vector(),
        vector(),
        each(100),
        each(3700),
        *[each(0)] * 4,
    )


def run(url, *words):
    return CliRunner().invoke(usage.command, ["--prometheus", url, *map(str, words)], catch_exceptions=False)


def test_names_stay_text_in_csv_and_unknown_stays_empty(server):
    risky = ["007", "1e5", "mar-1", "1-2", "sept2", "dec-2024", "true", "=1+1", "+a", "-a", "@a", "(unknown)", "'a"]
    plain = ["marketing", "team-1", "e5", "may", 'a,"b"']
    script(server, *risky, *plain, "\t=a\r\x1b")
    result = run(server.url, "-o", "csv")
    head, *rows = csv.reader(result.stdout.splitlines())
    assert head == ["namespace", "heldGpuHours", "busyGpuHours", "measuredGpuHours", "from", "to"]
    assert {row[0] for row in rows} == {*plain, *(f"'{name}" for name in risky), r"'\t=a\r\x1b"}
    assert {tuple(row[1:]) for row in rows} == {
        ("1.000000", "", "0.000000", "2027-01-15T07:00:00Z", "2027-01-15T08:00:00Z")
    }
    assert "only 1h of the last 30d" in result.stderr


def test_the_table_and_json_say_what_is_unknown(server):
    script(server, "a\x1b[2J", warnings=["a store is down"])
    lines = run(server.url, "--since", "1h").stdout.splitlines()
    assert lines[1].split() == [r"a\x1b[2J", "1.00", "?", "0.00", "?"]
    assert lines[-1] == "Prometheus warns: a store is down"
    script(server, "007")
    found = json.loads(run(server.url, "--since", "1h", "-o", "json").stdout)
    assert found["namespaces"] == [{"namespace": "007", "heldGpuHours": 1, "busyGpuHours": None, "measuredGpuHours": 0}]
    assert (found["coveredSeconds"], found["notes"]) == (3600, [])


@pytest.mark.parametrize("path", ["/prom", "/prom/", "/prom/api/v1", "/prom/graph"])
def test_a_prefix_a_login_and_headers_reach_the_server(server, path):
    script(server)
    run(server.url.replace("//", "//me:p%40ss@") + path, "--header", "X-Scope-OrgID: team")
    seen = {(each["path"], each["token"], each["headers"]["X-Scope-OrgID"]) for each in server.requests}
    assert seen == {("/prom/api/v1/query", "Basic bWU6cEBzcw==", "team")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_however_it_was_saved(server, tmp_path, encoding):
    (tmp_path / "token").write_bytes("abc.def\r\n".encode(encoding))
    script(server)
    run(server.url, "--token-file", tmp_path / "token")
    assert set(server.seen("token")) == {"Bearer abc.def"}


def test_tls_is_verified(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -keyout key -out crt"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    crt, key, both = (tmp_path / name for name in ("crt", "key", "both"))
    both.write_text(crt.read_text() + key.read_text())
    with serving(crt, key, wants_client_certificate=True) as server:
        with pytest.raises(InputError, match=r"is not trusted.*--ca-file"):
            run(server.url)
        with pytest.raises(InputError, match=r"cannot use --cert-file"):
            run(server.url, "--cert-file", crt)
        script(server)
        assert "No namespace held a GPU" in run(server.url, "--ca-file", crt, "--cert-file", both).stdout


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([b"<html>Grafana</html>"], "not as Prometheus does"),
        ([{"data": []}], "not as Prometheus does"),
        ([(404, b"not found")], "has no /api/v1/query.*path prefix"),
        ([(401, b"Unauthorized")], "wants other credentials.*--token-file"),
        ([(302, b"moved", {"Location": "/login?next=x"})], "redirects to '/login'"),
        ([(422, {"error": "too many samples\x1b"})], r"too many samples\\x1b.*shorter --since"),
        ([vector(({}, NOW)), *[vector()] * 11], "no usage counters from the last 30d.*podMonitor"),
        ([vector(({}, NOW)), vector(({"node": "a"}, 1)), *[vector()] * 10], "upgrade"),
        ([vector(({}, NOW)), *[vector(({"node": "a"}, 1))] * 11], "lost their label `since`"),
    ],
)
def test_a_wrong_answer_gets_a_remedy_and_shows_no_password(server, answers, words):
    server.script(*answers)
    with pytest.raises(DraGpuError, match=words) as caught:
        run(server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value) and len(server.requests) <= len(answers)


def test_a_closed_port_gets_a_remedy():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(DraGpuError, match=r"no answer from .*port-forward"):
            run(f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "{}",
        "ftp://{}",
        "http://",
        "http://{}x",
        "http://{}/a b",
        "http://{}/?secret",
        "http://{}/secret@x",
        "http://[",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(server, url):
    with pytest.raises(InputError, match="--prometheus") as caught:
        run(url.format(server.url.removeprefix("http://")))
    assert "secret" not in str(caught.value) and not server.requests


@pytest.mark.parametrize(
    "words", [("--since", "0"), ("--since", "99999d"), ("--header", "secret"), ("--header", "A: b\nC: d")]
)
def test_bad_options_are_refused(server, words):
    with pytest.raises(InputError, match=words[0]):
        run(server.url, *words)


def test_each_node_that_is_missing_for_part_of_the_period_is_named():
    day = 86400
    clocks = {
        ("steady", 0): (day, 2 * day),
        ("added", 1.5 * day): (1.6 * day, 2 * day),
        ("rebooted", 0): (day, 1.5 * day),
        ("rebooted", 1.5 * day + 200): (1.5 * day + 230, 2 * day),
        ("late", 0): (1.5 * day, 2 * day),
        ("removed", 0): (day, 1.5 * day),
        ("off", 0): (day, 1.2 * day),
        ("off", 1.8 * day): (1.8 * day, 2 * day),
    }
    found = {HELD: {}, MEASURED: {}, BUSY: {}, GAPS: {Series("steady", 0, ""): Extremes(50, 3650)}}
    found[CLOCK] = {Series(*key, ""): Extremes(*span) for key, span in clocks.items()}
    assert totals(found, ["steady", "old"], day, 2 * day).gaps == (
        "The start of the period is missing for late, which Prometheus did not scrape then.",
        "Part of the period is missing for off, removed: removed, switched off or not scraped then.",
        "There are no counters for old, where dra-gpu is too old to have any.",
        "dra-gpu was down for up to 1h on steady. That time counts only for pods that ran right through it.",
    )
