def snapshot(folder, but=None):
    """Differs once anything under the folder has been written, made, removed or had its mode changed."""
    paths = [path for path in (folder, *folder.rglob("*")) if not (but and path.is_relative_to(but))]
    return {path: ((status := path.lstat()).st_ino, status.st_ctime_ns, status.st_size) for path in paths}
