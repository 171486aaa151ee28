import pytest

from dra_gpu.core.memo import remember_last


def test_only_a_change_of_arguments_calls_the_function_again():
    calls = []

    @remember_last
    def total(numbers, start=0):
        calls.append(numbers)
        return sum(numbers, start)

    assert [total([1, 2]), total([1, 2]), total([1, 2], start=1), total([4]), total([1, 2])] == [3, 3, 4, 4, 3]
    assert len(calls) == 4
    for _ in range(2):
        with pytest.raises(TypeError):
            total(["one"])
