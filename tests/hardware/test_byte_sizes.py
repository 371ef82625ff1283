import pytest

from jaxrig._hardware import memory


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (999, "999 B"), (1500, "1.5 kB"), (999_999_000, "1 GB"), (10**12, "1 TB")],
)
def test_a_size_is_rounded_before_its_prefix_is_chosen(size, text):
    assert memory.describe(size) == text
