"""Why a pod waits (`diagnose`) and who holds each GPU (`usage`), worked out from a snapshot without I/O."""
