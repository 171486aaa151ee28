"""The stored numbers of this node's GPUs, which keep `gpu-3` meaning one board when minors change."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import structlog

from dra_gpu.core.gpu import Gpu
from dra_gpu.core.holdings import Holding
from dra_gpu.core.naming import assign_numbers
from dra_gpu.node.files import disk_error, replace_file
from dra_gpu.node.locks import Locks

log = structlog.get_logger()

FILE_NAME = "names.json"


def read_numbers(path: Path) -> dict[str, int]:
    """Raises OSError or ValueError."""
    stored = json.loads(path.read_bytes())
    numbers = stored.get("numbers") if isinstance(stored, dict) else None
    if not isinstance(numbers, dict) or not all(type(number) is int and number >= 0 for number in numbers.values()):
        raise ValueError("it does not map UUIDs to numbers")
    if len(set(numbers.values())) != len(numbers):
        raise ValueError("it gives one number to two boards")
    return numbers


class Names:
    def __init__(self, folder: Path, locks: Locks, holdings: Callable[[], Iterable[Holding]]) -> None:
        self._path, self._locks, self._holdings = folder / FILE_NAME, locks, holdings
        self._numbers: dict[str, int] = {}

    def numbers(self, gpus: Sequence[Gpu]) -> Mapping[str, int]:
        """A name is durable before it is returned, and so before it is published."""
        if all(gpu.uuid in self._numbers for gpu in gpus) and (not gpus or self._path.exists()):
            return self._numbers
        with self._locks.holding(["names"], seconds=5):
            stored = self._read()
            numbers = assign_numbers(stored or self._numbers or self._from_holdings(), gpus)
            if numbers != stored:
                content = json.dumps({"format": 1, "numbers": numbers}, indent=1).encode()
                try:
                    replace_file(self._path, content, durable=True)
                except OSError as error:
                    raise disk_error("write", self._path, error) from error
            self._numbers = numbers
        return numbers

    def _read(self) -> dict[str, int]:
        try:
            return read_numbers(self._path)
        except FileNotFoundError:
            return {}
        except ValueError as error:
            aside = self._path.replace(self._path.with_suffix(".damaged"))
            log.error("the GPUs' names are damaged; naming them again", error=str(error), kept_as=str(aside))
            return {}

    def _from_holdings(self) -> dict[str, int]:
        """Without the file, the names that claims hold must still mean the same boards."""
        boards = {
            int(found[1]): grant.portion.gpu_uuid
            for holding in self._holdings()
            for grant in holding.grants
            if holding.api == "dra" and (found := re.match(r"gpu-(\d+)", grant.device))
        }
        return {uuid: number for number, uuid in boards.items()}
