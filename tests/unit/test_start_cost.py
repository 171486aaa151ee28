"""What each process loads at its start, which decides how soon slices are published and how much memory it needs."""

import subprocess
import sys

from dra_gpu.sim.create import create

# Each line names the large libraries that are loaded at that moment.
DAEMON = """
import gc, pathlib, sys
from dra_gpu.cli import run
from dra_gpu.core.errors import InputError
from dra_gpu.daemon import main
from dra_gpu.daemon.settings import Settings
from dra_gpu.reconcile import Notifier
from dra_gpu.sim.machine import simulated_machine

def note():
    print("loaded:", *sorted({"grpc", "kubernetes", "lark", "prometheus_client", "re2"} & set(sys.modules)))

def start(hardware):
    assert any(path.is_relative_to(settings.cdi_root) for path in hardware._supervisor.bus.reader.bindings.folders)
    note()

folder, main.Hardware.start = pathlib.Path(sys.argv[1]), start
settings = Settings("node", kubeconfig=folder / "missing", plugins_folder=folder)
try:
    main.run(settings, simulated_machine(folder / "gpus", folder), Notifier())
except InputError:
    note()
assert gc.isenabled() and gc.get_freeze_count()
"""


def output_of(program, *arguments):
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)


def test_discovery_starts_before_the_large_libraries_load_and_the_cel_parser_waits_for_a_selector(tmp_path):
    create(tmp_path / "gpus", "l4:1")
    lines = [line for line in output_of(DAEMON, tmp_path).splitlines() if line.startswith("loaded:")]
    assert lines == ["loaded:", "loaded: grpc kubernetes prometheus_client"]


def test_the_nvml_child_loads_neither_openssl_nor_the_ledger_nor_the_capture():
    unwanted = {"hashlib", "dra_gpu.core.ledger.entries", "dra_gpu.node.nvml.survey"}
    assert not unwanted & set(output_of("import sys, dra_gpu.node.nvml.__main__; print(*sys.modules)").split())
