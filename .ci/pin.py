"""Usage: pin.py FILE PIP_ARGUMENT...

Writes the versions that pip would install, without the addresses that it would take them from.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

target, *arguments = sys.argv[1:]
resolve = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report=-"]
report = json.loads(subprocess.run([*resolve, *arguments], stdout=subprocess.PIPE, check=True).stdout)
versions = {
    re.sub(r"[-_.]+", "-", entry["metadata"]["name"]).lower(): entry["metadata"]["version"]
    for entry in report["install"]
    if not entry["is_direct"]
}
pins = "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))
Path(target).write_text(f"# Written by `make pins`.\n{pins}")
