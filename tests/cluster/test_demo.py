"""`dra-gpu demo`, run as a user runs it."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from dra_gpu.cli import demo


def test_the_demo_checks_three_pods_and_stays_up_until_ctrl_c(pool):
    pool.discard()  # the demo brings its own cluster
    with subprocess.Popen(
        [sys.executable, "-m", "dra_gpu", "demo", "--keep"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        try:
            shown = ""
            while "Nothing can be pulled" not in shown:
                line = process.stdout.readline()
                assert line, f"the demo ended early:\n{shown}"
                shown += line
            advice = shlex.split(re.search(r".*/enter'? kubectl .*", shown)[0])
            listing = subprocess.run(advice, capture_output=True, text=True, check=True).stdout
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()

    assert process.returncode == 0
    assert len(set(re.findall(r"UUID: (GPU-[0-9a-f-]+)", shown))) == 3
    assert sorted(re.findall(r"pod/(\S+) +1/1 +Running", listing)) == ["legacy-pod", "mig-profile", "one-gpu"]
    assert not Path(advice[0]).parent.exists()


def test_without_root_it_shows_the_devices_and_says_what_it_left_out(monkeypatch, capfd):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    result = CliRunner().invoke(demo.command)
    assert result.exit_code == 0
    assert "Left out: starting Kubernetes and running GPU pods, because the throw-away cluster needs" in result.output
    assert "gpu-7" in capfd.readouterr().out
