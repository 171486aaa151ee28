"""The structures and calls for memory limits, against nvml.h from NVIDIA's wheel."""

import ctypes
import re
import subprocess
import sys

import pynvml
import pytest

from dra_gpu.sim.calls import CALLS
from dra_gpu.sim.calls.table import DEVICE, POINTER
from dra_gpu.sim.cluster.cache import cached, digest

WHEEL = "nvidia-nvml-dev==13.5.79"
C_TYPES = {"const char*": ctypes.c_char_p, "unsigned long long": ctypes.c_ulonglong, "unsigned int": ctypes.c_uint}


@pytest.fixture(scope="module")
def header():
    """Preprocessed, with its macros kept."""
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", WHEEL, "--target")
    folder = cached(f"nvml-{digest(WHEEL)}", lambda folder: subprocess.run([*pip, folder], check=True))
    return " ".join(subprocess.check_output(["cpp", "-P", "-dD", next(folder.rglob("nvml.h"))], text=True).split())


@pytest.mark.parametrize("name", ["nvmlSetMemoryLimits_v1_t", "nvmlGetMemoryLimits_v1_t", "nvmlMemory_v2_t"])
def test_each_structure_has_the_headers_members_in_order(header, name):
    (body,) = re.findall(rf"typedef struct \w* ?{{([^{{}}]*)}} {name};", header)
    members = [member.strip().rpartition(" ") for member in body.split(";")[:-1]]
    structure = getattr(pynvml, f"c_{name}")
    assert structure._fields_ == [(member, C_TYPES[kind]) for kind, _, member in members]
    assert not getattr(structure, "_pack_", 0)


@pytest.mark.parametrize("verb", ["Set", "Get"])
def test_each_call_takes_a_device_and_its_structure(header, verb):
    name = f"nvmlDevice{verb}MemoryLimits_v1"
    assert f"nvmlReturn_t {name}(nvmlDevice_t device, nvml{verb}MemoryLimits_v1_t *limits);" in header
    assert CALLS[name].arguments == (DEVICE, POINTER)


def test_the_value_that_clears_a_limit(header):
    (value,) = re.findall(r"#define NVML_DEVICE_MEMORY_LIMIT_MAX (\w+)", header)
    assert int(value, 16) == pynvml.NVML_DEVICE_MEMORY_LIMIT_MAX
