"""Orders for single GPUs: annotations such as cordon.gpu.nvidia.com/<UUID> on their Node.

dra-gpu's own token may write only annotations that start with gpu.nvidia.com/, so it cannot give itself an order.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from dra_gpu import DRIVER_NAME

CORDON = "cordon"
# Orders are repeated in the status annotation, and all annotations of a Node share 256 KiB.
MAX_REASON_LENGTH, MAX_ID_LENGTH = 256, 64


@dataclass(frozen=True)
class Order:
    verb: str
    gpu: str  # a UUID, or a name such as gpu-3 if a person wrote that
    reason: str = ""  # printable
    id: str = ""  # new with each command, so that an answer to an earlier order is not taken for this one's
    expires: int | None = None  # Unix time. A cordon has none

    @property
    def key(self) -> str:
        return f"{self.verb}.{DRIVER_NAME}/{self.gpu}"

    @property
    def value(self) -> str:
        expiry = {} if self.expires is None else {"expires": self.expires}
        return json.dumps({"reason": self.reason, "id": self.id, **expiry}, ensure_ascii=False, separators=(",", ":"))


def orders(annotations: Mapping[str, str], verb: str) -> tuple[Order, ...]:
    """The key alone gives the order. A value that is no JSON object is the reason, and unknown fields are ignored."""
    prefix, found = Order(verb, "").key, []
    for key in sorted(key for key in annotations if key.startswith(prefix)):
        fields = _fields(annotations[key])
        reason, order_id = _text(fields.get("reason"), MAX_REASON_LENGTH), _text(fields.get("id"), MAX_ID_LENGTH)
        expires = expiry if isinstance(expiry := fields.get("expires"), int) else None
        found.append(Order(verb, key.removeprefix(prefix), reason, order_id, expires))
    return tuple(found)


def _fields(value: str) -> Mapping[str, object]:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"reason": value}


def _text(value: object, most: int) -> str:
    """It goes into Events and logs, which other programs print as they are."""
    text = value[:most] if isinstance(value, str) else ""
    return "".join(char if char.isprintable() else " " for char in text).strip()
