"""Loading a public name leaves the garbage collector as the program has set it."""


def test_the_collector_keeps_its_state(fresh):
    fresh("""
        import gc
        jaxrig.configure
        assert gc.isenabled() and gc.get_freeze_count() < 1000
        gc.freeze()
        gc.disable()
        jaxrig.map
        assert not gc.isenabled() and gc.get_freeze_count() > 1000
    """)
