"""The node's configuration. Reading one is `dra_gpu.core.config.parse`, kept apart because it imports yaml."""

from dra_gpu.core.config.model import Config, Rename, Replication, Rule

__all__ = ["Config", "Rename", "Replication", "Rule"]
