"""A later JAX may rename what is private. Whatever only saves time must then be done without."""

import textwrap

import pytest

from jaxrig._support import jax_internals


def test_this_jax_has_them_all():
    assert jax_internals.missing_features() == []


def without(*paths):
    """JAX itself still needs the names, so only jaxrig is kept from finding them."""
    return textwrap.dedent(f"""
        from jaxrig._support import jax_internals
        find = jax_internals._find
        jax_internals._find = lambda path: find(path + "_renamed" * (path in {paths!r}))
    """)


@pytest.mark.shares_programs
def test_everything_works_without_the_optional_ones(fresh):
    paths = [path for needed in jax_internals._OPTIONAL.values() for path in needed]
    fresh(
        without(*paths)
        + textwrap.dedent("""
        import jax, numpy as np
        from jaxrig._cli import doctor
        with raises("nonesuch"):
            jaxrig.configure(platform="nonesuch")
        assert jaxrig.configure(cache_dir="programs").cache_dir == "off"
        assert np.allclose(jaxrig.map(jax.numpy.exp, np.arange(9.0)), np.exp(np.arange(9.0)))
        with jaxrig.override(x64=False):
            assert jaxrig.map(jax.numpy.exp, np.arange(9.0)).dtype == np.float32
        assert abs(jaxrig.fit(lambda p, x: p * x, [1, 2], [2.0, 4.0], 1).params - 2) < 1e-9
        problems = doctor.examine()["problems"]
        assert len(problems) == len(jax_internals._OPTIONAL), problems
        assert "so the compile cache on disk is off" in problems[0]
    """)
    )


def test_a_name_that_is_really_gone(fresh):
    fresh("""
        import jaxrig, jax
        from jax._src import compilation_cache
        del compilation_cache._cache
        assert jaxrig.configure(cache_dir="programs").cache_dir == "off"
    """)


def test_one_that_is_needed_says_what_to_install(fresh):
    code = (
        """with raises("xla_bridge._backend_factories", "pip install 'jax<"): jaxrig.configure()"""
    )
    fresh(without("xla_bridge:_backend_factories") + code)
