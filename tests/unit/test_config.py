import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dra_gpu.core.cdi.edits import Extras
from dra_gpu.core.config import document, model
from dra_gpu.core.config.gpu_rules import RULE_KEYS
from dra_gpu.core.config.model import Config, Rename, Replication, Rule
from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.config.settings import SETTINGS, UNUSED
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.health import HealthRules
from tests.small_nodes import config, replicas

FULL = """\
version: v1
flags:
  migStrategy: mixed
  nvidiaDevRoot: /run/nvidia
  gdsEnabled: true
  plugin: {sharedDevicesAllocationPolicy: packed}
  gfd: {machineTypeFile: /etc/model}
imex: {channelIDs: [0], required: true}
resources:
  gpus:
    - {pattern: "*L4", name: l4}
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
      - name: nvidia.com/gpu
        replicas: 4
        devices: [0, "1:2", GPU-AB]
legacy: {injection: plain}
hooks: none
migOrder: spread
writeLabels: false
health: {ignoredXids: [48], fatalXids: all, recoverySeconds: 60}
gpus:
  - select: device.attributes['gpu.nvidia.com'].index == 0  # für die Konsole
    exclude: true
  - {shares: 4, enforce: mps, apis: [dra], mig: dynamic}
"""
FULL_CONFIG = Config(
    hooks="none",
    rules=(
        Rule("device.attributes['gpu.nvidia.com'].index == 0", exclude=True),
        Rule(apis=frozenset(["dra"]), mig="dynamic", shares=4, enforce_mps=True),
    ),
    mig_order="spread",
    health=HealthRules(ignored_xids=frozenset([48]), all_xids_fatal=True, recovery_seconds=60),
    extras=Extras(gds=True, imex_channels=(0,), imex_required=True),
    injection="plain",
    dev_root="/run/nvidia",
    write_labels=False,
    machine_type_file="/etc/model",
    mig_strategy="mixed",
    replications=(Replication("nvidia.com/gpu", 4, "nvidia.com/gpu.shared", ("0", "1:2", "gpu-ab")),),
    renames=(Rename("gpu", "*L4", "nvidia.com/l4"),),
    replica_policy="packed",
)
SAVED_AS = {
    "clean": FULL.encode(),
    "bom": FULL.encode("utf-8-sig"),
    "crlf": FULL.replace("\n", "\r\n").encode(),
    "cr": FULL.replace("\n", "\r").encode(),
    "utf-16": FULL.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": FULL.encode("utf-16-be"),
    "utf-32": FULL.encode("utf-32"),
    "json": json.dumps(yaml.safe_load(FULL), separators=(",", ":")).encode(),
    "json with tabs": json.dumps(yaml.safe_load(FULL), indent="\t").encode(),
    "quoted": re.sub(r": (\d+|true|false)\b", r': "\1"', FULL).encode(),
    "yes and no": FULL.replace("true", "Yes").replace("false", "no").encode(),
    "document marks": f"---\n{FULL}---\n".encode(),
    "other case": FULL.replace("timeSlicing", "timeslicing").replace("mixed", "Mixed").encode(),
    "tabs between words": FULL.replace("\n", "\t\n").replace(": ", ":\t").encode(),
    "pasted from a web page": FULL.replace("  ", "\N{NO-BREAK SPACE} ").encode(),
}


def refusal(text, **environ):
    with pytest.raises(InputError) as caught:
        parse_config(text if isinstance(text, bytes) else text.encode(), "config.yaml", environ)
    return str(caught.value)


@pytest.mark.parametrize("text", ["", "# nothing\n", "{}", "---\n", "version: v1", "flags:\ngpus:\nsharing: {}"])
def test_a_file_that_says_nothing_gives_the_defaults(text):
    assert config(text) == Config()


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_loads_the_same_however_it_was_saved(form):
    assert parse_config(SAVED_AS[form], "config.yaml", {}) == FULL_CONFIG


@pytest.mark.parametrize("word", ["off", '"off"', "Off", "false"])
def test_off_is_a_mode_even_after_helm_made_it_false(word):
    assert config(f"legacy: {{mode: {word}}}").legacy_mode == "off"


def test_json_escapes_beyond_the_basic_plane_are_one_character():
    assert config(json.dumps({"gpus": [{"select": "\U0001f600"}]})).rules == (Rule("\U0001f600"),)


def test_nvidias_default_hook_path_does_not_make_the_toolkit_a_requirement():
    assert config("flags: {plugin: {nvidiaCTKPath: /usr/bin/nvidia-ctk}}") == Config()
    assert config("flags: {plugin: {nvidiaCTKPath: /opt/nvidia-ctk}}").hooks == "/opt/nvidia-ctk"


def test_anchors_and_merges_work():
    rules = config("gpus:\n- &base {select: 'true', shares: 2}\n- {shares: 3, <<: *base}").rules
    assert rules == (Rule("true", shares=2), Rule("true", shares=3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus:\n- exlude: true", "config.yaml:2: gpus[0]: unknown key 'exlude'. Did you mean exclude?"),
        ("gpu:\n- shares: 2", "config.yaml:1: unknown key 'gpu'. Did you mean gpus?"),
        ("legacy: {mod: off}", "Did you mean mode?"),
        ("rules:\n- exclude: true", "holds GPU rules"),
        ("flags:\n  gpus: []", "config.yaml:2: flags: gpus does not belong here"),
        ("gpus:\n- select: 'true'\nexclude: true", "config.yaml:3: exclude does not belong here"),
        ("gpus:\n-exclude: true", "config.yaml:2: exclude does not belong here"),
        ("gpus:\n- select:\n  exclude: true", "gpus[0].select: has no value"),
        ("gpus:\n- {select: '', exclude: true}", "expected a CEL expression"),
        ("gpus:\n- select: ! (1 == 2)", "Quote text that starts with !"),
        ("gpus:\n-", "the entry is empty"),
        ("gpus: {exclude: true}", "expected a list"),
        ("gpus: [{exclude: maybe}]", "expected true or false, found 'maybe'"),
        ("gpus: [{apis: []}]", "names no API"),
        ("gpus: [{apis: ','}]", "names no API"),
        ("gpus: [{apis: [cdi]}]", "expected dra or legacy"),
        ("gpus: [{shares: 0}]", "from 1 to 128, or memory"),
        ("gpus: [{shares: 010}]", "found '010'"),
        ("gpus: [{shares: 1.000}]", "found '1.000'"),
        ("gpus: [{enforce: mps}]", "no shares to enforce"),
        ("gpus: [{shares: 49, enforce: mps}]", "at most 48"),
        ("hooks: auto\n\nhooks: none", "config.yaml:3: 'hooks' is already set on line 1"),
        ("<<: {hooks: auto}\n<<: {hooks: none}", "config.yaml:2: '<<' is already set on line 1"),
        ("gpus:\n- <<:\n    shares: 0", "config.yaml:3: gpus[0].shares"),
        ("<<: none", "<< takes a mapping"),
        ("hooks: auto\nHooks: none", "config.yaml:2: hooks: already set on line 1"),
        ("hooks: nvidia-cdi-hook", "the absolute path"),
        ("version: v2", "expected v1"),
        ("- gpus", "expected a mapping"),
        ("hooks: none\n---\ngpus: []", "config.yaml:3: a second YAML document"),
        ("legacy:\n\tmode: off", "config.yaml:2: not valid YAML: YAML does not allow a tab"),
        ("hooks: 'none\n", "starts on line 1"),
        ("hooks: {{ .Values.hooks }}", "a template that was never rendered"),
        ("hooks: none\n\x1b[2J", r"config.yaml:2: remove the control character '\x1b'"),
        (r'hooks: "\UFFFFFFFF"', "not valid YAML"),
        (b"\n# f\xfcr", "config.yaml:2: the text is not UTF-8"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {}", "a Kubernetes manifest"),
        ("health: {ignoredXids: [bad]}", "health.ignoredXids[0]: expected a whole number"),
        ("sharing: {mps: {resources: [{name: gpu}]}}", "sharing.mps.resources[0]: replicas is missing"),
        ("sharing: {mps: {resources: [{name: gpu, replicas: 49}]}}", "from 1 to 48 (MPS serves no more clients"),
        ("sharing: {timeSlicing: {resources: [{name: gpu, replicas: 1000000000}]}}", "from 1 to 61000 (more do not"),
        ("sharing: {mps: {resources: [{name: gpu, replicas: 2, devices: [first]}]}}", "expected an index"),
        ("resources: {gpus: [{pattern: '*', name: ../../x}]}", "expected a name such as"),
        (f"resources: {{gpus: [{{pattern: '*', name: {'a' * 53}}}]}}", "at most 63"),
        ("a: &a [*a]", "no anchor 'a' ends above"),
        pytest.param("#" * (document.MAX_BYTES + 1), "larger than 128 KiB", id="size"),
        pytest.param("[" * 100_000, "nested more than 16 deep", id="depth"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
            "nested more than 16 deep",
            id="depth through aliases",
        ),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "more than 10000 values",
            id="aliases",
        ),
        pytest.param(f"gpus: [{'{},' * 129}]", "the limit is 128", id="rules"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(text, message):
    assert message in refusal(text)


def test_all_faults_come_at_once_in_order():
    lines = refusal("migOrder: x\ngpus: [{mig: y}]\nlegacy: {mode: z}", GDS_ENABLED="perhaps").splitlines()
    assert [line.split(": ")[0] for line in lines] == ["GDS_ENABLED", "config.yaml:1", "config.yaml:2", "config.yaml:3"]


def test_messages_are_few_short_and_harmless_to_a_terminal():
    warnings = config("".join(f'"\\e[2J{"x" * 200}{n}": 1\n' for n in range(100))).warnings
    assert warnings[20:] == ("There are 80 more unknown keys.",)
    assert all(warning.isprintable() and len(warning) < 300 for warning in warnings)


def test_an_unknown_key_of_nvidias_sections_only_warns():
    assert config("flags: {migStrategie: single}").warnings == (
        "config.yaml:1: flags: unknown key 'migStrategie' is ignored. Did you mean migStrategy?",
    )


@pytest.mark.parametrize("unused", UNUSED, ids=lambda unused: (unused.keys + unused.variables)[0])
def test_each_setting_without_effect_gets_one_warning(unused):
    for key in unused.keys:
        nested = "x"
        for part in reversed(key.split(".")):
            nested = {part: nested}
        assert config(json.dumps(nested)).warnings == (f"config.yaml:1: {key}: has no effect: {unused.reason}.",)
    for name in unused.variables:
        assert config(**{name: "x"}) == Config(warnings=(f"{name}: has no effect: {unused.reason}.",))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("gpus: [{exclude: true, shares: 2}]", "gpus[0].shares: has no effect"),
        ("gpus: [{apis: [legacy], mig: dynamic}]", "gpus[0].mig: has no effect"),
        ("sharing: {mps: {renameByDefault: true}}", "it lists no resources"),
        ("legacy: {mode: off}\nresources: {gpus: [{pattern: x, name: y}]}", "legacy.mode is off"),
        ("hooks: none\nflags: {plugin: {nvidiaCTKPath: /opt/nvidia-ctk}}", "hooks overrides it"),
    ],
)
def test_a_setting_that_another_cancels_warns(text, warning):
    (only,) = config(text).warnings
    assert warning in only


def test_a_variable_beats_the_file_and_says_so():
    loaded = config("flags: {migStrategy: single, gdsEnabled: true}", MIG_STRATEGY="mixed", GDS_ENABLED="")
    assert (loaded.mig_strategy, loaded.extras.gds) == ("mixed", True)
    assert loaded.warnings == ("config.yaml:1: flags.migStrategy: has no effect: MIG_STRATEGY overrides it.",)
    assert config("hooks: none", NVIDIA_CDI_HOOK_PATH="/opt/nvidia-cdi-hook").hooks == "/opt/nvidia-cdi-hook"
    assert config(LEGACY_MODE="extendedResource") == Config(legacy_mode="extendedResource")


def test_xid_lists_add_up_and_bad_items_in_variables_are_skipped():
    loaded = config(
        "health: {ignoredXids: 48}",
        DP_DISABLE_HEALTHCHECKS="79, x,",
        ADDITIONAL_XIDS_TO_IGNORE="119",
        DP_ENABLE_HEALTHCHECKS="13",
    )
    assert loaded.health == HealthRules(frozenset([48, 79, 119]), frozenset([13]))
    assert loaded.warnings == ("DP_DISABLE_HEALTHCHECKS: 'x' is skipped: it is not an XID.",)
    assert config(DP_DISABLE_HEALTHCHECKS="XIDs").health.ignore_all_xids


def test_nvidias_gates_and_shares():
    assert config(FEATURE_GATES="DynamicMIG=true,MPSSupport=true,") == Config(default_mig="dynamic")
    assert config(MIG_DEFAULT="dynamic", CONSUMABLE_SHARES="disabled") == Config(default_mig="dynamic")
    assert len(config(FEATURE_GATES="FabricManagerPartitioning=true,MPSSupport=false").warnings) == 2
    assert "expected Name=true" in refusal("", FEATURE_GATES="DynamicMIG")
    for value, shares in {"4": 4, "memory": "memory", "unlimited": "unlimited", "500": 500}.items():
        assert config(CONSUMABLE_SHARES=value) == Config(default_shares=shares)


def test_mps_allows_one_replica_a_request_by_default_and_beats_time_slicing():
    assert not replicas(2).replications[0].one_per_request
    both = config("sharing:\n  timeSlicing: &a {resources: [{name: gpu, replicas: 2}]}\n  mps: *a")
    assert both.replications == (Replication("nvidia.com/gpu", 2, mps=True, one_per_request=True),)
    assert both.warnings == ("config.yaml:2: sharing.timeSlicing: has no effect: sharing.mps overrides it.",)


@given(
    st.lists(st.tuples(st.integers(0, len(FULL)), st.integers(0, 12), st.text("[]{}:,-&*!|>'\"\n\t 0~é", max_size=4)))
)
def test_a_damaged_file_loads_or_is_refused_with_a_line(edits):
    text = FULL
    for start, length, insert in edits[:3]:
        text = text[:start] + insert + text[start + length :]
    try:
        assert isinstance(config(text), Config)
    except InputError as error:
        assert re.match(r"config\.yaml:\d+: ", str(error))


class TestManual:
    text = (Path(__file__).parents[2] / "docs/configuration.md").read_text()

    def rows(self, heading):
        section = self.text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]

    def test_settings_and_their_variables(self):
        rows = self.rows("Settings") + self.rows("NVIDIA's settings")
        listed = {row[0].strip("`"): tuple(re.findall(r"`(\w+)`", row[1])) for row in rows}
        assert listed == SETTINGS

    def test_rule_keys(self):
        assert tuple(row[0].strip("`") for row in self.rows("Rules for GPUs")) == RULE_KEYS

    def test_settings_without_effect(self):
        listed = [(tuple(re.findall(r"`([\w.]+)`", row[0])), row[1]) for row in self.rows("Settings without effect")]
        assert listed == [(unused.keys + unused.variables, unused.reason) for unused in UNUSED]

    def test_limits(self):
        assert [int(row[1].split()[0].replace(",", "")) for row in self.rows("Limits")] == [
            document.MAX_BYTES // 1024,
            document.MAX_DEPTH,
            document.MAX_VALUES,
            model.MAX_RULES,
            model.MAX_SHARES,
            model.MAX_REPLICAS,
            model.MAX_MPS_CLIENTS,
        ]

    def test_examples_load_without_a_warning(self):
        examples = re.findall(r"```yaml\n(.*?)```", self.text, re.DOTALL)
        assert examples
        assert [config(example).warnings for example in examples] == [()] * len(examples)
