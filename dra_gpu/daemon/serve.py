"""Runs the daemon until it is told to stop, and shuts it down in an order that fails no pod."""

import os
import threading
import time

import structlog

from dra_gpu.daemon.build import Daemon, build
from dra_gpu.daemon.probes import serve_probes
from dra_gpu.daemon.settings import Settings
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.kube.client import Client
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kubelet.runtime import Runtime
from dra_gpu.node.config_source import ConfigSource
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.gpu.host import has_nvidia_gpu
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Notifier, WorkQueue

log = structlog.get_logger()

# How long the loops get to finish their steps. One that waits on a stuck GPU is left behind.
STOP_SECONDS = 3.0


def serve(
    settings: Settings, machine: Machine, hardware: Hardware, notifier: Notifier, *, may_be_upgrading: bool
) -> bool:
    """With `may_be_upgrading`, it starts `hardware`. Returns whether the driver root has moved."""
    config = ConfigSource(settings.config, os.environ)
    if (settings.config is None or not settings.config.is_dir()) and has_nvidia_gpu(machine):
        config.load({})  # so that a bad file is reported even when the cluster cannot be reached
    client = Client.connect(settings.kubeconfig)
    runtime = Runtime(machine.host_root, settings.runtime_socket, settings.cdi_root)
    events = EventRecorder(client, settings.node_name)
    daemon = build(Shared(settings, machine, hardware, runtime, client, events, WorkQueue(), notifier, time), config)
    if address := settings.http_endpoint:
        readiness, metrics = daemon.readiness.problems, daemon.exporter.render
        serve_probes(address, daemon.liveness, readiness, settings.metrics_path, metrics, daemon.usage.render_top)
    if may_be_upgrading:
        daemon.upgrade.before_first_discovery()
        hardware.start()
    _run_loops(daemon, notifier)
    return daemon.driver_root.moved


def _run_loops(daemon: Daemon, notifier: Notifier) -> None:
    daemon.node.informer.start()
    threading.Thread(target=daemon.instance.become_leader, args=[notifier], name="leader", daemon=True).start()
    for reconciler in daemon.reconcilers:
        reconciler.start()
    notifier.closed.wait()
    log.info("stopping")
    deadline = time.monotonic() + STOP_SECONDS
    for reconciler in daemon.reconcilers:
        reconciler.join(max(0, deadline - time.monotonic()))
    for stop in daemon.shutdown:
        stop()
    if daemon.reloader.fatal:
        raise daemon.reloader.fatal
