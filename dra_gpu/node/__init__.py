"""This machine: NVML, the driver's files, the ledger and CDI specs."""
