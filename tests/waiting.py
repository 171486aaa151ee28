import time


def wait_for(condition, what=None, seconds=90, every=0.05):
    """Return the condition's first true value. The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition.__name__}; last saw {value!r}"
        time.sleep(every)
    return value
