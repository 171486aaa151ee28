"""The metrics that the daemon exports for `usage` to read."""

HELD = "dra_gpu_namespace_held_seconds_total"
MEASURED = "dra_gpu_namespace_measured_seconds_total"
BUSY = "dra_gpu_namespace_busy_seconds_total"
CLOCK = "dra_gpu_usage_timestamp_seconds"
GAPS = "dra_gpu_usage_gap_seconds_total"
