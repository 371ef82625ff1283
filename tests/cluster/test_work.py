"""Every process gets what one process would, having computed only its share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig._parallel.cluster import division

pytestmark = pytest.mark.shares_programs


@given(
    st.lists(st.integers(0, 200), max_size=8, unique=True).map(sorted),
    st.lists(st.integers(1, 5), min_size=1, max_size=5),
    st.booleans(),
)
def test_each_item_goes_to_one_process(edges, weights, is_uneven):
    spans = list(map(range, edges[::2], edges[1::2]))
    shares = division.divide(spans, weights, is_uneven)
    items = [[i for span in share for i in span] for share in shares]
    assert sorted(i for own in items for i in own) == [i for span in spans for i in span]
    fair = sum(map(len, spans)) * np.array(weights) / sum(weights)
    np.testing.assert_allclose(list(map(len, items)), fair, atol=8 if is_uneven else 1)


def test_maps_on_unequal_devices(cluster):
    outputs = cluster(
        """
        jaxrig.configure(cores=1)
        assert len(jaxrig.devices()) == (1, 3, 2)[rank]
        xs = np.arange(50.0)
        for backend in "auto", "shard_map", "pmap":
            found = jaxrig.map(lambda x, a: {"y": a * jnp.ones(2) * x, "odd": x % 2 == 1}, xs, args=(2.0,), backend=backend)
            assert_array_equal(found["y"], np.outer(xs, [2, 2]))
            assert_array_equal(found["odd"], xs % 2 == 1)
        assert_array_equal(jaxrig.map(jnp.negative, xs[:1]), [0])
        assert jaxrig.map(jnp.negative, xs[:0]).shape == (0,)
        assert_array_equal(jaxrig.map(jnp.negative, xs[: rank + 1], devices="local"), -xs[: rank + 1])
        assert_array_equal(np.concatenate([y for _, y in jaxrig.imap(jnp.negative, xs, chunk_size=20)]), -xs)
        assert_array_equal(jax.jit(lambda xs: jaxrig.map(jnp.negative, xs))(xs), -xs)

        draws = jaxrig.replicate(jax.random.normal, 20, key=1, progress="replicates")
        assert_allclose(draws, [jax.random.normal(jax.random.fold_in(jax.random.key(1), i)) for i in range(20)])

        from jaxrig._parallel.cluster import division
        division._GATHER_BYTES = 2**14
        rows = np.random.default_rng(0).normal(size=(301, 37))
        assert_array_equal(jaxrig.map(jnp.negative, rows), -rows)

        seen = []
        def note(x):
            seen.append(int(x))
            return x
        assert_array_equal(jaxrig.map(lambda x: jax.pure_callback(note, jax.typeof(x), x), np.arange(60.0)), np.arange(60))
        print(len(seen))
        """,
        devices=(1, 3, 2),
    )
    counts = [int(out.split()[-1]) for out, _ in outputs]
    assert sum(counts) == 60
    assert counts[0] < counts[2] < counts[1]
    assert ["replicates" in err for _, err in outputs] == [True, False, False]


def test_sums_on_unequal_devices(cluster):
    cluster(
        """
        jaxrig.configure()
        data = np.random.default_rng(0).normal(size=1001)
        term = lambda x, m: jnp.cos(x - m)
        total = lambda m, xs: jaxrig.map_sum(term, xs, args=(m,))
        for reduce in "all_reduce", "all_gather", "reduce_scatter":
            assert_allclose(jaxrig.map_sum(term, data, args=(0.5,), reduce=reduce), np.cos(data - 0.5).sum(), 1e-13)
        with jaxrig.override(deterministic=True):
            assert total(0.5, data) == jaxrig.map_sum(term, data, args=(0.5,), devices="local")
        assert_allclose(jax.jit(jax.hessian(lambda m: total(m, data)))(0.5), -np.cos(data - 0.5).sum(), 1e-13)

        for own in np.split(data, [900, 900]), np.split(data, [1, 700]):
            sharded = jaxrig.shard(own[rank], per_process=True)
            assert len(sharded) == 1001
            assert_allclose(total(0.5, sharded), np.cos(data - 0.5).sum(), 1e-13)
            assert_array_equal(sharded.gather(), data)
        for sharded in sharded, jaxrig.shard(data):
            slope = jax.jit(jax.grad(total))(0.5, sharded)
            assert_allclose(slope, np.sin(data - 0.5).sum(), 1e-13)
        assert_allclose(jax.grad(total)(0.5, sharded), slope, 1e-13)
        assert_allclose(jaxrig.map(jnp.multiply, [1.0, 2], args=(slope,)), [slope, 2 * slope])
        assert_allclose(jaxrig.map(lambda x: x * slope, [1.0, 2]), [slope, 2 * slope])
        assert_allclose(jax.grad(total, 1)(0.5, data[:8]), -np.sin(data[:8] - 0.5))
        report = jaxrig.find_nan(lambda xs: jaxrig.map_sum(lambda x: jnp.log(x), xs), (sharded,))
        assert report.item == np.argmax(data < 0)
        with raises("disagree on the items", kind=jaxrig.ClusterError):
            jaxrig.map_sum(total, np.ones(2) + rank, args=(sharded,))

        means = np.array([0.0, 1, 2])
        assert_allclose(jaxrig.map(total, means, args=(sharded,)), np.cos(data - means[:, None]).sum(1), 1e-13)
        with raises("give it to jaxrig.shard", kind=ValueError):
            jaxrig.map_sum(jnp.cos, sharded, devices="local")
        if rank == 0:
            with raises("has ended", kind=jaxrig.ClusterError):
                sharded.gather()
        """,
        devices=(1, 2, 1),
    )


def test_a_memory_map_is_read_only_where_it_is_needed(cluster, fresh):
    np.save(fresh.folder / "rows.npy", np.ones((2**15, 1024)))
    cluster(
        """
        import gc, psutil
        jaxrig.configure()
        for call in (lambda xs: jaxrig.map(jnp.sum, xs).sum()), (lambda xs: jaxrig.map_sum(jnp.sum, xs)):
            rows = np.load("rows.npy", mmap_mode="r")
            assert call(rows) == rows.size
            read = sum(m.rss for m in psutil.Process().memory_maps() if m.path.endswith("rows.npy"))
            assert 0.4 < read / rows.nbytes < 0.7, read / rows.nbytes
            del rows
            gc.collect()  # or the next round would count this mapping too
        """
    )


def test_fits_and_chains(cluster):
    cluster(
        """
        import numpyro, numpyro.distributions as dist
        jaxrig.configure()
        x = np.linspace(0, 1, 20)
        ys = 2 * x + np.random.default_rng(0).normal(size=(5, 20))
        line = lambda p, x: p[0] * x
        assert_allclose(jaxrig.fit_many(line, x, ys, [1.0], sigma=1.0).params[:, 0], ys @ x / (x @ x))

        shared, alone = (jaxrig.bootstrap(jnp.mean, ys[0], n=9, key=0, devices=d) for d in (None, "local"))
        assert_allclose(shared.replicates, alone.replicates)

        own = jaxrig.shard(ys[rank, : 5 + rank], per_process=True)
        nll = lambda p, data: jaxrig.map_sum(lambda y, p: (y - p[0]) ** 2, data, args=(p,))
        assert_allclose(jaxrig.minimize(nll, [0.0], args=(own,)).params, np.r_[ys[0, :5], ys[1, :6]].mean())

        def model():
            numpyro.sample("x", dist.Normal(3))
        warnings.simplefilter("ignore")
        shared, alone = (jaxrig.sample(model, key=0, chains=3, warmup=20, draws=20, devices=d) for d in (None, "local"))
        assert_allclose(shared.samples["x"], alone.samples["x"])
        """
    )
