"""Turns CDI on in the text of containerd's config, and off again. Comments and every other setting stay."""

import copy
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from dra_gpu.core.errors import InputError

KEY = "enable_cdi"
# The table under `plugins` that has the key, by the file's `version`. Later versions are like the last.
TABLES = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
NEW_FILE = "version = 2\n"

_TEMPLATE = "writes containerd's config at each start. Upgrade it to a release with containerd 2, or"
# By a part of the path of the config or the socket.
GENERATORS = {
    "/k3s/": f"k3s or RKE2 {_TEMPLATE} set {KEY} = true in config.toml.tmpl, in its agent/etc/containerd folder.",
    "/k0s/": f"k0s {_TEMPLATE} set {KEY} = true in a file in /etc/k0s/containerd.d.",
    "/snap/microk8s/": f"MicroK8s {_TEMPLATE} set {KEY} = true in args/containerd-template.toml.",
}
GENERATED = re.compile(r"\s*#.*(do not edit|do not modify|managed by|ansible managed)", re.IGNORECASE)


@dataclass(frozen=True)
class ConfigFile:
    path: str  # on the host, without links
    text: str

    @property
    def settings(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text.removeprefix("\ufeff"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{self.path} is not valid TOML: {error}. Correct it, and restart containerd.") from None

    @property
    def imports(self) -> list[str]:
        found = self.settings.get("imports", [])
        if not (isinstance(found, list) and all(isinstance(each, str) for each in found)):
            raise InputError(f"{self.path}: `imports` must be a list of paths. Correct it, and restart containerd.")
        return found

    def table(self, table: str) -> Mapping[str, Any] | None:
        plugins = self.settings.get("plugins")
        found = plugins.get(table) if isinstance(plugins, dict) else None
        return found if isinstance(found, dict) else None


def refuse_generated(*paths: str) -> None:
    for part, remedy in GENERATORS.items():
        if any(part in path for path in paths):
            raise InputError(remedy)


def file_to_edit(files: Sequence[ConfigFile]) -> tuple[ConfigFile, str]:
    """The file and its table. `files` are in the order in which containerd loads them, the main one first.

    containerd 1.7 does not merge a plugin's table: the last file that has any part of it replaces it whole. So a new
    file with our one key would drop every other setting of the CRI, and the key has no effect in an earlier file.
    """
    tables = [(file, _table_name(file, files[0])) for file in files]
    file, table = next((pair for pair in reversed(tables) if pair[0].table(pair[1]) is not None), tables[0])
    if any(map(GENERATED.match, file.text.removeprefix("\ufeff").splitlines()[:3])):
        raise InputError(
            f"the first lines of {file.path} say that another program writes it, which would undo an edit. "
            f'Have that program set {KEY} = true under [plugins."{table}"].'
        )
    return file, table


def with_cdi(file: ConfigFile, table: str, value: bool | None) -> str:
    """None removes the key."""
    expected = copy.deepcopy(file.settings)
    mark = "\ufeff" if file.text.startswith("\ufeff") else ""
    try:
        document = tomlkit.parse(file.text.removeprefix(mark))
        for tree in document, expected:
            section = tree.setdefault("plugins", {}).setdefault(table, {})
            if value is None:
                section.pop(KEY, None)
            else:
                section[KEY] = value
        text = tomlkit.dumps(document)
        if "\r\n" in file.text and "\n" not in file.text.replace("\r\n", ""):
            text = re.sub(r"\r?\n", "\r\n", text)
        if _without_empty_tables(tomllib.loads(text)) == _without_empty_tables(expected):
            return mark + text
    except (TOMLKitError, tomllib.TOMLDecodeError, AttributeError, TypeError):
        pass
    raise InputError(
        f'{file.path} is laid out in a way that dra-gpu cannot edit safely. Set {KEY} under [plugins."{table}"] '
        "by hand, and restart containerd."
    )


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    """The keys whose values differ between two outputs of `containerd config dump`."""
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [] if before == after else [path]
    keys = sorted((before.keys() | after.keys()) - ({"imports"} if not path else set()))
    return [each for key in keys for each in differences(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))]


def _table_name(file: ConfigFile, main: ConfigFile) -> str:
    version = file.settings.get("version") or main.settings.get("version") or 1
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{file.path}: `version` must be a number such as 2. Correct it, and restart containerd.")
    return TABLES[min(version, max(TABLES))]


def _without_empty_tables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    pruned = {key: _without_empty_tables(each) for key, each in value.items()}
    return {key: each for key, each in pruned.items() if each != {}}
