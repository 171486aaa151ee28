"""Turning CDI on in containerd's config, as people have it. A stand-in plays containerd and systemd."""

import os
import sys
import tomllib
from dataclasses import replace

import pytest

from dra_gpu.core.cdi.containerd_config import ConfigFile, file_to_edit, with_cdi
from dra_gpu.core.cdi.runtimes import RuntimeSettings
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.containerd import service as service_module
from dra_gpu.node.containerd.service import Containerd, Service, service_of
from dra_gpu.node.containerd.switch import BACKUP, FOLDER, CdiSwitch, last_edit
from tests.unit.model.daemon import FakeClock

CRI = "io.containerd.grpc.v1.cri"
TABLE = f'[plugins."{CRI}"]'
CONFIG = "/etc/containerd/config.toml"
USUAL = f"""# Ours.
version = 2

[plugins]
  {TABLE}
    enable_cdi = false  # the default
    sandbox_image = 'pause:3.9'

    [plugins."{CRI}".containerd.runtimes.runc.options]
      SystemdCgroup = true
"""
ONLY_SUBTABLES = f"""version = 2
[plugins."{CRI}".registry]
config_path = "/certs"
[debug]
level = "info"
[plugins."{CRI}".cni]
bin_dir = "/opt/cni"
"""


@pytest.mark.parametrize(
    ("text", "table"),
    [
        (USUAL, CRI),
        (USUAL.replace("\n", "\r\n"), CRI),
        ("\ufeff" + USUAL, CRI),
        (ONLY_SUBTABLES, CRI),
        (ONLY_SUBTABLES.replace("\n", "\r\n"), CRI),
        (f"{ONLY_SUBTABLES}{TABLE}\nsandbox_image = 'late'", CRI),
        ("version = 2", CRI),
        (f'version = 2\nplugins."{CRI}".sandbox_image = "dotted"\n[debug]\nlevel = "info"\n', CRI),
        (f'version = 2\n[plugins]\n"{CRI}" = {{ sandbox_image = "inline" }}\n', CRI),
        ("", "cri"),
        ("#root = '/var/lib/containerd'\n[plugins.cri.cni]\nbin_dir = '/x'\n", "cri"),
        ("version = 3\n[plugins.'io.containerd.cri.v1.runtime']\nenable_cdi = false\n", "io.containerd.cri.v1.runtime"),
    ],
)
def test_the_edit_adds_one_setting_and_loses_no_line(text, table):
    file, found = file_to_edit([ConfigFile(CONFIG, text)])
    edited = with_cdi(file, found, True)
    expected = file.settings
    expected.setdefault("plugins", {}).setdefault(table, {})["enable_cdi"] = True
    assert (found, ConfigFile(CONFIG, edited).settings) == (table, expected)
    lost = set(text.splitlines()) - set(edited.splitlines())
    assert all("enable_cdi" in line or "inline" in line for line in lost)
    assert ("# the default" in edited, edited[0] == "\ufeff") == ("# the default" in text, text[:1] == "\ufeff")
    assert edited.count("\r") == (edited.count("\n") if "\r" in text else 0)


class Killed(BaseException):
    pass


class Host:
    """containerd 1.7 as far as dra-gpu can tell, under systemd."""

    def __init__(self, folder):
        self.root, self.said, self.restarts = Root(folder), [], 0
        self.service = Service("/run/containerd/containerd.sock", "/usr/bin/containerd", CONFIG, "containerd.service")
        self.kill_mode, self.on_restart, self.other_effect = "process", {}, False
        self.up, self.cdi, self.pods = True, False, {"a", "b"}

    def write(self, files):
        for path, text in files.items():
            self.root.here(path).parent.mkdir(parents=True, exist_ok=True)
            self.root.here(path).write_bytes(text if isinstance(text, bytes) else text.encode())
            os.utime(self.root.here(path), (1000, 1000))
        self.socket().parent.mkdir(parents=True, exist_ok=True)
        self.socket().touch()
        os.utime(self.socket(), (2000, 2000))
        return self

    def text(self, path=CONFIG):
        return self.root.here(path).read_text()

    def run_program(self, command, seconds, env):
        assert command[:2] == ["chroot", str(self.root.here())]
        if command[2] != "systemctl":
            on = self._setting()
            return 0, f'time="x" level=warning\n{TABLE}\nenable_cdi = {str(on).lower()}\nx = {on * self.other_effect}'
        assert command[-1] == "containerd.service"
        if command[3] == "restart":
            self.restarts += 1
            self.up, self.cdi, self.pods = True, self._setting(), {"a", "b"}
            self.socket().touch()
            return self.on_restart.get(self.restarts, lambda: None)() or (0, "")
        return 0, f"KillMode={self.kill_mode}"

    def _setting(self):
        tables = [file.table(CRI) for file in Containerd(self.root, self.service).files()]
        return [{}, *(table for table in tables if table is not None)][-1].get("enable_cdi", False)

    def socket(self):
        return self.root.here(self.service.socket)

    def running_pods(self):
        if not self.up:
            raise TemporaryError("down")
        return self.pods

    def settings(self):
        self.running_pods()
        return RuntimeSettings(self.cdi)

    @property
    def switch(self):
        return CdiSwitch(Containerd(self.root, self.service), self, FakeClock(), 60, self.said.append)

    def restore(self):
        self.switch.restore(last_edit(self.root))


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setattr(service_module, "run_program", host.run_program)
    return host


def test_it_is_backed_up_done_once_and_undone_to_the_byte(host):
    host.write({CONFIG: USUAL}).root.here(CONFIG).chmod(0o640)
    host.switch.enable(dry_run=True)
    assert (host.text(), host.restarts, host.root.folder(FOLDER)) == (USUAL, 0, None)
    host.switch.enable()
    host.switch.enable()
    assert (host.cdi, host.restarts, host.text(f"{FOLDER}/{BACKUP}")) == (True, 1, USUAL)
    assert host.text() == USUAL.replace("= false", "= true")
    assert host.root.here(CONFIG).stat().st_mode & 0o777 == 0o640

    host.up = False
    host.restore()
    assert (host.up, host.cdi, host.text(), last_edit(host.root)) == (True, False, USUAL, None)


@pytest.mark.parametrize("text", [USUAL, ONLY_SUBTABLES])
def test_the_way_back_keeps_what_others_have_changed_since(host, text):
    host.write({CONFIG: text}).switch.enable()
    later = "[metrics]\naddress = ':1338'  # theirs\n"
    host.write({CONFIG: host.text() + later}).restore()
    assert tomllib.loads(host.text()) == tomllib.loads(text + later) and "# theirs" in host.text()
    assert not host.cdi


def test_the_import_that_replaces_the_table_is_edited_through_its_link(host):
    main = USUAL.replace("version = 2", 'version = 2\nimports = ["conf.d/*.toml", "/etc/none/*.toml"]')
    others = {CONFIG: main, "/etc/containerd/conf.d/10.toml": USUAL, "/etc/containerd/conf.d/99.toml": "[debug]\n"}
    host.write(others | {"/opt/real.toml": ONLY_SUBTABLES})
    (link := host.root.here("/etc/containerd/conf.d/50.toml")).symlink_to("/opt/real.toml")
    host.switch.enable()
    assert host.cdi and link.is_symlink() and "enable_cdi = true" in host.text("/opt/real.toml")
    assert {path: host.text(path) for path in others} == others


def test_a_missing_file_is_made_and_removed_again(host):
    host.write({}).switch.enable()
    assert tomllib.loads(host.text()) == {"version": 2, "plugins": {CRI: {"enable_cdi": True}}}
    host.restore()
    assert (host.root.entry(CONFIG), host.cdi) == (None, False)


@pytest.mark.parametrize(
    ("on_restart", "cause"),
    [
        (lambda host: (1, "Job for containerd.service failed"), "exited with 1: Job for"),
        (lambda host: setattr(host, "up", False), "does not answer 60 s after"),
        (lambda host: setattr(host, "cdi", False), "still has CDI off"),
        (lambda host: setattr(host, "pods", set()), "without any of the pods"),
    ],
)
def test_a_bad_restart_is_rolled_back_and_not_repeated_unattended(host, on_restart, cause):
    host.write({CONFIG: USUAL}).on_restart[1] = lambda: on_restart(host)
    with pytest.raises(TemporaryError, match=f"{cause}.*is as it was, and containerd runs with it again"):
        host.switch.enable()
    assert (host.text(), host.up, host.restarts) == (USUAL, True, 2)
    with pytest.raises(InputError, match=f"failed here before.*{cause}"):
        host.switch.enable(retry=False)
    assert host.restarts == 2
    host.switch.enable()
    assert host.cdi


def test_a_way_back_that_fails_says_so_and_can_be_run_again(host):
    host.write({CONFIG: USUAL}).on_restart = dict.fromkeys((1, 2), lambda: setattr(host, "up", False))
    with pytest.raises(TemporaryError, match="The way back has failed too"):
        host.switch.enable()
    host.restore()
    assert (host.up, host.text()) == (True, USUAL)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_run_that_was_killed_is_finished_by_the_next(host, restarted):
    def kill():
        if not restarted:
            host.cdi = False
            os.utime(host.socket(), (2000, 2000))
        raise Killed

    host.write({CONFIG: USUAL}).on_restart[1] = kill
    with pytest.raises(Killed):
        host.switch.enable()
    host.switch.enable(retry=False)
    assert (host.cdi, last_edit(host.root).state, host.text(f"{FOLDER}/{BACKUP}")) == (True, "done", USUAL)


K3S = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"


@pytest.mark.parametrize(
    ("text", "prepare", "remedy"),
    [
        (USUAL, lambda host: setattr(host, "service", replace(host.service, config=K3S)), "config.toml.tmpl"),
        (USUAL, lambda host: setattr(host, "service", replace(host.service, unit=None)), "--restart-command"),
        (USUAL, lambda host: setattr(host, "service", replace(host.service, program="/sbin/init")), "by hand"),
        (USUAL, lambda host: setattr(host, "kill_mode", "control-group"), "Set KillMode=process"),
        (USUAL, lambda host: os.utime(host.root.here(CONFIG)), "Restart containerd first"),
        (USUAL, lambda host: setattr(host, "other_effect", True), r"would change .*\.x.*was not restarted"),
        ("# Ansible managed\n" + USUAL, None, "Have that program set"),
        (USUAL + "oops", None, "not valid TOML.*end of document"),
        (USUAL.encode("utf-16"), None, "not UTF-8"),
        ("version = '2'", None, "must be a number"),
        ("version = 2\nplugins = 3", None, "by hand"),
        ("#" * 2**21, None, "more than 1 MiB"),
    ],
    ids=range(12),
)
def test_what_cannot_be_done_safely_is_refused_with_the_remedy(host, text, prepare, remedy):
    before = host.write({CONFIG: text}).root.here(CONFIG).read_bytes()
    if prepare:
        prepare(host)
    with pytest.raises(DraGpuError, match=remedy):
        host.switch.enable()
    assert (host.root.here(CONFIG).read_bytes(), host.restarts) == (before, 0)


@pytest.mark.parametrize(
    ("arguments", "cgroup", "config", "unit"),
    [
        ((), "0::/system.slice/containerd.service", CONFIG, "containerd.service"),
        (("-c", "a b.toml"), "0::/../../runtime.slice/containerd.service", "/work/a b.toml", "containerd.service"),
        (("--log-level", "info", "--config=/x.toml"), "1:name=systemd:/system.slice/docker.service", "/x.toml", None),
    ],
)
def test_the_config_and_the_unit_come_from_the_process(tmp_path, arguments, cgroup, config, unit):
    (tmp_path / "cmdline").write_text("\0".join(("containerd", *arguments, "")))
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "exe").symlink_to(f"{sys.executable} (deleted)")
    (tmp_path / "cwd").symlink_to("/work")
    assert service_of(tmp_path, "/socket", None) == Service("/socket", sys.executable, config, unit)
