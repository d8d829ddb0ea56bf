import gc

from pyggml.system.memory import uncollected


def test_the_collector_runs_again_after_pauses_that_overlap(monkeypatch):
    """Another thread's pause ends just after this one has found the collector off."""
    other = uncollected()
    other.__enter__()
    is_enabled = gc.isenabled

    def look_and_let_the_other_end():
        seen = is_enabled()
        other.__exit__(None, None, None)
        return seen

    try:
        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", look_and_let_the_other_end)
            with uncollected():
                pass
        assert gc.isenabled()
    finally:
        gc.enable()
