"""Locks beside a process that is starting, which has a copy of every descriptor until its exec."""

import os

import pytest

from dra_gpu.node.ledger.locks import Locks


class CopiedLocks(Locks):
    """Another thread starts a process whenever a lock is held."""

    def __init__(self, folder):
        super().__init__(folder)
        self.copies = []

    def try_take(self, name):
        if (descriptor := super().try_take(name)) is not None:
            self.copies.append(os.dup(descriptor))
        return descriptor


@pytest.fixture
def locks(tmp_path):
    yield (locks := CopiedLocks(tmp_path))
    for copy in locks.copies:
        os.close(copy)


def test_a_lock_is_free_as_soon_as_its_holder_is_done(locks, tmp_path):
    with locks.hold(["work"], 0):
        assert Locks(tmp_path).is_taken("work")
    assert locks.copies and not Locks(tmp_path).is_taken("work")


def test_a_look_at_a_lock_leaves_it_free(locks, tmp_path):
    locks.create(["work"])
    assert not locks.is_taken("work") and locks.copies
    assert not Locks(tmp_path).is_taken("work")
