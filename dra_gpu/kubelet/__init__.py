"""The gRPC services that kubelet calls, and the calls we make to kubelet and its runtime."""
