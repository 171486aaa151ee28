"""The ways in which a file goes bad."""


def truncate(path):
    content = path.read_bytes()
    _overwrite(path, content[: len(content) // 2])


def empty(path):
    _overwrite(path, b"")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    if content:
        content[len(content) * 2 // 3] ^= 1
    _overwrite(path, content)


def delete(path):
    path.unlink()


def _overwrite(path, content):
    """Never creates the file: it may have been removed for good reason meanwhile."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()


WAYS = (truncate, empty, flip_a_bit, delete)
