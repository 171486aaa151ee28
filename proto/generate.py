"""Generate dra_gpu/kubelet/api from this folder. With --check, fail if what is there is stale."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PROTO = Path(__file__).resolve().parent
PACKAGE = "dra_gpu/kubelet/api"
TARGET = PROTO.parent / PACKAGE


def generate() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as out:
        sources = [f"{PACKAGE}/{source.name}" for source in sorted(PROTO.glob("*.proto"))]
        # Mapping the folder onto the package makes the generated imports absolute.
        if protoc.main(["protoc", f"-I{PACKAGE}={PROTO}", f"--python_out={out}", f"--pyi_out={out}", *sources]):
            sys.exit("protoc failed")
        files = {path.name: path.read_bytes() for path in Path(out, PACKAGE).iterdir()}
    return files | {"__init__.py": b'"""Generated from proto/ by `make proto`."""\n'}


def main() -> None:
    wanted = generate()
    present = {path.name: path.read_bytes() for path in TARGET.glob("*.py*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"{PACKAGE} is stale ({', '.join(stale)}). Run `make proto`.")
    for name in stale:
        if name in wanted:
            (TARGET / name).write_bytes(wanted[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
