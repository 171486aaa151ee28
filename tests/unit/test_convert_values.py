"""`dra-gpu convert` on the GPU Operator's Helm values."""

import json
import re

import pytest
import yaml

from dra_gpu.core.errors import InputError
from tests.converting import EXAMPLES, convert

EXAMPLE = EXAMPLES / "gpu-operator-values.yaml"
DEFAULTS = {"nvidiaDriverRoot": "/run/nvidia/driver", "legacy": {"mode": "shim"}, "migStrategy": "single"}
DEFAULTS |= {"migManager": {"enabled": True}}
LAYOUTS = {"config.yaml": "version: v1\nmig-configs:\n  whole: [{devices: all, mig-enabled: false}]\n"}
OFF = {part: {"enabled": False} for part in ("devicePlugin", "gfd", "migManager", "dcgmExporter")}
MPS = "sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}\n"


def env(**variables):
    return {"env": [{"name": name, "value": value} for name, value in variables.items()]}


@pytest.mark.parametrize(
    ("values", "ours"),
    [
        ({"driver": {"version": "580.105.08"}}, {}),
        ({"nfd": {"enabled": False}}, {}),
        ({"migManager": {"gpuClientsConfig": {"name": ""}}}, {}),
        ({"migManager": {"config": {"name": "default-mig-parted-config", "default": ""}}}, {}),
        (
            {"migManager": {"config": {"name": "mine", "default": "all-disabled"}}},
            {"migManager": {"enabled": True, "config": {"name": "mine", "default": "all-disabled"}}},
        ),
        (
            {"migManager": {"config": {"name": "made", "create": True, "data": LAYOUTS}}},
            {"migManager": {"enabled": True, "config": {"create": True, "data": LAYOUTS}}},
        ),
        ({"driver": {"enabled": False}}, {"nvidiaDriverRoot": "/"}),
        (
            {"driver": {"enabled": False}, "hostPaths": {"driverInstallDir": "/opt/nvidia", "kubeletRootDir": "/k"}},
            {"nvidiaDriverRoot": "/opt/nvidia", "kubeletRootDir": "/k"},
        ),
        ({"toolkit": env(CONTAINERD_SOCKET="/run/k3s.sock")}, {"runtimeSocket": "/run/k3s.sock"}),
        ({"gds": {"enabled": True}}, {"gdsEnabled": True, "mofedEnabled": True}),
        ({"gdrcopy": {"enabled": True}, "devicePlugin": env(GDRCOPY_ENABLED="false")}, {}),
        ({"devicePlugin": env(MIG_STRATEGY="none", PASS_DEVICE_SPECS="true")}, {"migStrategy": "none"}),
        ({"devicePlugin": env(IMEX_CHANNEL_IDS=0)}, env(IMEX_CHANNEL_IDS="0")),
        ({"driver": {}, "devicePlugin": {"enabled": False}}, {"legacy": {"mode": "off"}}),
        ({"dcgmExporter": {"enabled": False}}, {"metrics": {"gpus": False}}),
        (
            {"daemonsets": {"labels": {"a": "n"}, "priorityClassName": "high", "updateStrategy": "OnDelete"}},
            {"podLabels": {"a": "n"}, "priorityClassName": "high", "updateStrategy": {"type": "OnDelete"}},
        ),
        (
            {"devicePlugin": {"config": {"name": "mine", "default": "any"}}},
            {"config": {"name": "mine", "default": "any", "fallbackStrategies": ["empty"]}},
        ),
        (
            {"devicePlugin": {"config": {"create": True, "name": "made", "data": {"mps": MPS}}}},
            {"config": {"map": {"mps": MPS}, "fallbackStrategies": ["empty"]}, "mps": {"enabled": True}},
        ),
    ],
)
def test_values_become_ours(values, ours):
    result = convert(json.dumps(values), "--only=dra-gpu")  # PyYAML leaves "n" unquoted, which is false for Helm
    assert (result.exit_code, yaml.safe_load(result.stdout)) == (0, DEFAULTS | ours)


def test_layouts_by_label_stay_off_where_the_operator_had_them_off():
    assert "migManager" not in yaml.safe_load(convert("migManager: {enabled: false}").stdout)


def test_the_operator_keeps_its_own_values_and_comments_and_loses_the_parts_that_we_replace():
    kept = "---\ndriver:\n    version: 580.105.08  # pinned\n    env:\n"
    theirs = convert(kept + "gfd:\ndcgm: {enabled: true}\n", "--only=operator").stdout
    assert theirs.startswith(kept)
    assert yaml.safe_load(theirs) == OFF | {"driver": {"version": "580.105.08", "env": None}, "dcgm": OFF["gfd"]}


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_values_under_the_name_of_a_subchart(dump):
    text = dump({"other": 1, "gpu-operator": {"psa": {"enabled": True}}})
    ours, theirs = (yaml.safe_load(convert(text, *flags).stdout) for flags in ((), ("--only=operator",)))
    assert (ours, theirs) == (DEFAULTS, {"other": 1, "gpu-operator": {"psa": {"enabled": True}} | OFF})


def test_what_can_block_an_upgrade_of_the_driver_is_named():
    assert "DriverUpgradeBlocked" in convert("driver: {}").stderr
    assert "DriverUpgradeBlocked" not in convert("driver: {enabled: false}").stderr


def test_nodes_that_can_do_without_the_operator_are_told_of_the_runtime_class():
    assert "runtimeClass.create=true" in convert("driver: {enabled: false}").stderr


def test_the_plain_result_is_our_values_with_the_operators_changes_as_a_comment():
    text = convert(EXAMPLE).stdout
    assert yaml.safe_load(text) == yaml.safe_load(convert(EXAMPLE, "--only=dra-gpu").stdout)
    assert yaml.safe_load("\n".join(re.findall("^#   (.*)", text, re.MULTILINE))) == OFF


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"migManager": {"config": {"data": LAYOUTS}}}, "migManager.config.data: .*without `create: true`"),
        ({"migManager": {"config": {"create": True, "data": {"config.yaml": "#"}}}}, "will refuse.* config.yaml:1: "),
        ({"migManager": env(WITH_REBOOT="true")}, "migManager.env: dra-gpu has no such value"),
        ({"sandboxWorkloads": {"enabled": True}}, "sandboxWorkloads: .*VFIO"),
        ({"gpuCluster": {"deployCR": True}}, "NVIDIA's DRA driver"),
        ({"dcgmExporter": {"config": {"name": "counters"}}}, "dcgmExporter.config: dra-gpu has no such value"),
        ({"dcgmExporter": {"serviceMonitor": {"enabled": True}}}, "metrics.podMonitor.enabled=true"),
        ({"devicePlugin": env(SOMETHING="1")}, "does not read SOMETHING"),
        ({"devicePlugin": {"config": {"data": {"a": MPS}}}}, "without `create: true`"),
        ({"devicePlugin": {"config": {"create": True, "data": {"a": "version: v2"}}}}, "will refuse.* a:1: version"),
        ({"driver": {}, "gfd": {"enabled": False}}, "writeLabels"),
        ({"driver": {}, "devicePlugn": {}}, "Did you mean devicePlugin"),
    ],
)
def test_what_has_no_counterpart_is_named(values, message):
    result = convert(yaml.safe_dump(values))
    (loss,) = re.findall("^Not converted: <stdin>.*", result.stderr, re.MULTILINE)
    assert re.search(message, loss)
    assert result.exit_code == 1 and yaml.safe_load(result.stdout).keys() >= DEFAULTS.keys()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("driver: {}\nmig: {strategy: both}", (), r"<stdin>:2:\d+: mig.strategy must be none or single or mixed"),
        ("driver: [a]", (), "driver must be a mapping"),
        ("devicePlugin: {config: {create: true, default: b, data: {a: ''}}}", (), "data has no key 'b'"),
        ("migStrategy: mixed\ngfd: {enabled: true}", (), "need no conversion"),
        ("migStrategy: mixed\nmigManager: {enabled: true}", (), "need no conversion"),
        ("migManager: {config: {create: true, data: {a: b}}}", (), "no key config.yaml"),
        ("config: {}\nresources: {limits: {nvidia.com/gpu: 1}}", (), "`helm template`"),
        ("driver: {}\n---\n{apiVersion: v1, kind: Secret}", (), "Convert them alone"),
        ("{apiVersion: v1, kind: Secret}", ("--only=operator",), "--only is for"),
    ],
)
def test_bad_values_are_refused(text, flags, message):
    result = convert(text, *flags)
    assert isinstance(result.exception, InputError) and re.search(message, str(result.exception))
    assert result.stdout == ""
