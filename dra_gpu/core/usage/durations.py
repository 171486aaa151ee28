"""Lengths of time, as kubectl writes them."""

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def format_duration(seconds: float) -> str:
    """In its two largest units, as in 3h20m."""
    left, parts = max(0, round(seconds)), list[str]()
    for unit, length in UNITS.items():
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
