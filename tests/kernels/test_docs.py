import re

from jaxrig.kernels import _define

from helpers import ROOT


def test_the_walk_through_with_its_parts_that_need_triton(with_plugin, fresh):
    page = (ROOT / "docs" / "own-kernels.md").read_text()
    kernel, *rest = re.findall(r"```py(?:thon)?\n(.*?)```", page, re.S)
    fresh.write("huber_kernel.py", kernel)
    fresh("\n".join([*rest, "assert 'triton_kernel_call' in lowered.as_text()"]))


def test_the_table_of_candidates_follows_the_definitions():
    page = (ROOT / "docs" / "kernels.md").read_text()
    for name, kernel in _define.defined.items():
        cells = (
            f"`{field}` {', '.join(map(str, values))}" for field, values in kernel.space.items()
        )
        assert re.search(rf"`{name}`.*\| {'; '.join(cells)} \|", page), name
