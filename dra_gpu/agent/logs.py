"""One JSON object a line, on standard output."""

import logging
import sys


def configure_logging(verbosity: int) -> None:
    """NVIDIA's chart passes 4 by default, so debugging starts at 5."""
    # structlog imports rich for its console if it can, which would cost the daemon 10 MiB for nothing.
    hide_rich = "rich" not in sys.modules
    if hide_rich:
        sys.modules["rich"] = None  # type: ignore[assignment]
    import structlog

    if hide_rich:
        del sys.modules["rich"]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG if verbosity >= 5 else logging.INFO),
        logger_factory=lambda *names: _Output(),
        cache_logger_on_first_use=True,
    )


class _Output:
    def _write(self, line: str) -> None:
        try:
            sys.stdout.write(line + "\n")
            sys.stdout.flush()
        except (OSError, ValueError):
            pass  # a full disk or a closed pipe must not stop a release

    debug = info = warning = error = critical = _write
