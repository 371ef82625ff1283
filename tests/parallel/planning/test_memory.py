"""`max_memory`, by XLA's analysis, and `imap`."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig._hardware import memory as hardware
from jaxrig._parallel.planning import memory, sizes


def sorted_grid(x, size):
    """Needs `size` squared numbers, which no fusion can avoid."""
    return jnp.sort((x * jnp.arange(size)[:, None] - jnp.arange(size)).ravel())[-1]


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (2048, 2048),
        (2e9, 2 * 10**9),
        ("2GB", 2 * 10**9),
        (" 1.5 gib", 3 * 2**29),
        ("500M", 5 * 10**8),
        ("1e6", 10**6),
    ],
)
def test_sizes_as_typed(size, count):
    assert memory.parse(size) == count


@pytest.mark.parametrize("size", [0, 0.5, -1, True, "lots", "1,5GB", "2XB", [1]])
def test_bad_sizes(size):
    with pytest.raises(ValueError, match=r"max_memory=.* such as '2GB'"):
        jaxrig.map(jnp.sin, [1.0], max_memory=size)


@pytest.mark.slow
@pytest.mark.cpu
def test_a_job_whose_vmap_would_need_100_gb():
    def fn(x):
        table = jax.lax.optimization_barrier(x + jnp.arange(2**20, dtype=float))
        return table[x]

    xs = np.arange(12_500)
    assert len(xs) * 2**20 * 8 > 100e9
    plan = jaxrig.explain(fn, xs)
    assert plan.working_memory < 25e6 * plan.workers
    np.testing.assert_array_equal(jaxrig.map(fn, xs), 2 * xs)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [4_000_000, 1_000_000, 220_000])  # a GPU needs 201 kB for one
def test_the_plan_shrinks_to_fit(backend, monkeypatch, limit):
    monkeypatch.setattr(sizes, "CPU_CACHE_BYTES", 2**30)  # as wide as on an accelerator
    fn, xs = lambda x: sorted_grid(x, 100), np.arange(300.0)
    assert jaxrig.explain(fn, xs, backend=backend).working_memory > limit
    plan = jaxrig.explain(fn, xs, backend=backend, max_memory=limit)
    assert 80_000 * plan.workers * plan.batch_size <= plan.working_memory <= limit
    np.testing.assert_array_equal(jaxrig.map(fn, xs, backend=backend, max_memory=limit), 99 * xs)


@pytest.mark.cpu
def test_ten_times_the_items_need_no_more_working_memory():
    fn = lambda x: sorted_grid(x, 30)  # noqa: E731
    plans = [jaxrig.explain(fn, np.ones(n)) for n in (200_000, 2_000_000)]
    assert plans[1].working_memory <= plans[0].working_memory


@pytest.mark.slow
@pytest.mark.parametrize("call", [jaxrig.map, jaxrig.imap, jaxrig.map_sum])
def test_an_item_too_large_is_refused(call):
    with pytest.raises(jaxrig.MemoryLimitError, match=r"One item needs \d+(\.\d+)? MB .* is 1 MB"):
        call(lambda x: sorted_grid(x, 1000), [1.0, 2], max_memory="1MB")
    with pytest.raises(MemoryError, match=r"One item needs .* TB .* half of what is free"):
        call(lambda x: sorted_grid(x, 10**6 // 2), [1.0, 2])
    with pytest.raises(ValueError, match=r"batch_size=64 needs .* lower batch_size"):
        call(lambda x: sorted_grid(x, 100), np.ones(999), max_memory="1MB", batch_size=64)


def test_results_that_cannot_fit_are_refused():
    message = r"results need 80 TB \(100,000,000 items of 800 kB\).*imap"
    with pytest.raises(jaxrig.MemoryLimitError, match=message):
        jaxrig.replicate(lambda key: jax.random.normal(key, (10**5,)), 10**8, key=0)


@pytest.mark.cpu
@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_a_derivative_over_1e8_rows_needs_little_more_than_the_data(derivative):
    def total(beta, xs):
        return jaxrig.map_sum(lambda x: jnp.log1p(jnp.exp(x @ beta)), xs)

    rows = jax.ShapeDtypeStruct((10**8 + 7, 3), float)
    compiled = jax.jit(derivative(total)).lower(np.ones(3), rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10e6


@pytest.mark.slow
def test_the_bound_covers_derivatives(monkeypatch):
    monkeypatch.setattr(sizes, "CPU_CACHE_BYTES", 2**30)

    def chain(x, a):  # its gradient must keep every step
        return jax.lax.fori_loop(0, 2000, lambda _, y: jnp.tanh(a * y), x * jnp.ones(8)).sum()

    def temporary(**options):
        slope = jax.jit(
            jax.grad(lambda a: jaxrig.map_sum(chain, np.ones(999), args=(a,), devices=1, **options))
        )
        return slope.lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert temporary(max_memory="5MB") <= 5e6 < temporary()


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")
def test_free_memory_honours_slurm_and_ulimit(fresh):
    fresh("""
        import psutil, resource
        from jaxrig._hardware.memory import host_free
        GiB = 2**30
        assert host_free() > GiB
        for job in ({"SLURM_MEM_PER_NODE": "1024"}, {"SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}):
            os.environ.update(job)
            assert 0.9 * GiB < host_free() < GiB
        os.environ["SLURM_MEM_PER_NODE"] = "1"  # it is not enforced, or this would not be running
        assert host_free() > GiB
        for limit, field, room in ((resource.RLIMIT_AS, "vms", GiB // 2), (resource.RLIMIT_DATA, "data", GiB // 4)):
            resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), field) + room, -1))
            assert 0.9 * room < host_free() < 1.1 * room
    """)


def test_free_memory_honours_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8_192_000))
    files = {
        "sys/fs/cgroup/slow/memory.max": "max\n",
        "sys/fs/cgroup/slow/memory.high": "700\n",
        "sys/fs/cgroup/slow/memory.current": "100\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.current": "3000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2000\ninactive_file 700\nactive_file 300\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for groups, free in (
        ("0::/job/step", 3000),
        ("0::/slow", 600),
        ("5:memory:/", 500),
        ("", 8_192_000),
    ):
        (tmp_path / "proc/self/cgroup").write_text(groups)
        assert hardware.host_free(tmp_path) == free


@pytest.mark.parametrize(
    ("length", "chunk_size"), [(0, None), (10, None), (10, 3), (10, 1), (4, 9)]
)
def test_imap_yields_slices_in_order(backend, length, chunk_size):
    xs = np.arange(length)
    pieces = list(jaxrig.imap(lambda x: {"y": x * x}, xs, chunk_size=chunk_size, backend=backend))
    step = chunk_size or 10
    assert [rows for rows, _ in pieces] == [slice(i, min(i + step, length)) for i in xs[::step]]
    for rows, results in pieces:
        np.testing.assert_array_equal(results["y"], xs[rows] ** 2)


def test_imap_reads_a_memory_map_only_as_needed(tmp_path):
    xs = np.memmap(tmp_path / "sparse", ">f8", "w+", shape=(2**30, 8))  # 69 GB of holes
    xs[70_000] = 1
    stream = jaxrig.imap(jnp.sum, xs)
    (_, first), (rows, second) = next(stream), next(stream)
    assert (first.sum(), second[70_000 - rows.start], rows.stop) == (0, 8, 131_072)


def test_imap_keeps_the_settings_of_its_call_and_leaks_none():
    with jaxrig.override(x64=False):
        stream = jaxrig.imap(jnp.negative, np.ones(4), chunk_size=2)
    for _, results in stream:
        assert (results.dtype, jnp.ones(1).dtype) == (np.float32, np.float64)
    with pytest.raises(ValueError, match="chunk_size=0"):
        jaxrig.imap(jnp.sin, [1.0], chunk_size=0)


@pytest.mark.parametrize("call", [jaxrig.map, jaxrig.map_sum])
def test_work_on_args_alone_counts_too(call):
    with pytest.raises(jaxrig.MemoryLimitError, match="max_memory is 1 MB"):
        call(lambda x, a: x * sorted_grid(a, 1000), [1.0, 2], args=(2.0,), max_memory="1MB")


@pytest.mark.cpu
def test_traced_items_are_not_copied_past_the_bound():
    def uses_mesh(rows, **options):
        total = jax.jit(lambda xs: jaxrig.map_sum(jnp.exp, xs, **options))
        return "num_partitions = 4" in total.lower(jax.ShapeDtypeStruct((rows,), float)).as_text()

    assert uses_mesh(10**6)
    assert not uses_mesh(10**6, max_memory="10MB")
    assert not uses_mesh(3 * 10**7, reduce="all_reduce")


@pytest.mark.parametrize("length", [10**12, 10**30])
@pytest.mark.parametrize(
    "call",
    [
        lambda many: jaxrig.map(abs, many),
        lambda many: jaxrig.map(abs, {"a": many}),
        lambda many: jaxrig.imap(abs, many),
        lambda many: jaxrig.map_sum(abs, many),
        lambda many: jaxrig.shard(many),
        lambda many: jaxrig.bootstrap(jnp.mean, many, n=2, key=0),
        lambda many: jaxrig.fit(lambda p, x: p * x, many, [1.0], 1.0),
        lambda many: jaxrig.fit(lambda p, x: p * x, [1.0], many, 1.0),
        lambda many: jaxrig.fit_many(lambda p, x: p * x, [1.0], many, 1.0),
        lambda many: jaxrig.compat.curve_fit(lambda x, p: p * x, many, many),
        lambda many: jaxrig.kernels.chi2(many, 1.0, 1.0),
    ],
)
def test_a_range_too_long_for_memory_is_refused_at_once(call, length):
    with pytest.raises(jaxrig.MemoryLimitError, match=r"range\(0, 10+\) need"):
        call(range(length))


@pytest.mark.parametrize(
    "numbers",
    [range(5), range(9, -4, -3), range(3, 3), range(0, 5, 2**70), range(2**40, 2**40 + 2)],
)
def test_a_range_is_mapped_as_its_numbers(numbers):
    assert jaxrig.map(lambda i: i, numbers).tolist() == list(numbers)
