"""The child process that makes every NVML call. Its parent imports only `protocol`."""
