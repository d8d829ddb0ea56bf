"""Parties taking turns at the cores."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyggml as gg
from pyggml.system import sharing
from pyggml.system.sharing import Cores
from tests.formats.files import REFERENCE


@pytest.mark.parametrize("n_at_once", [1, 2])
def test_no_more_parties_run_than_there_is_room_for_and_none_starves(monkeypatch, n_at_once):
    monkeypatch.setattr(sharing, "TURN_SECONDS", 0.003)
    cores = Cores(n_at_once)
    inside = []
    crowds = []
    n_runs = dict.fromkeys("abc", 0)

    def keep_busy(party):
        while min(n_runs.values()) < 30:  # so each goes on until the slowest is done
            cores.begin_run(party)
            inside.append(party)
            time.sleep(0.0005)
            crowds.append(len(set(inside)))
            inside.remove(party)
            n_runs[party] += 1
            cores.end_run(party)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(keep_busy, "aabbc"))
    assert max(crowds) == n_at_once


def test_a_hook_may_run_a_graph_and_wait_for_another_party():
    cores = Cores(1)
    sums = []

    def double(party):
        with cores.used_by(party):
            sums.append((gg.tensor(np.ones(4, np.float32)) * 2).numpy().sum())

    def hook(values, rows):
        double("model")
        other = threading.Thread(target=double, args=("other",), daemon=True)
        other.start()
        other.join(30)

    with gg.load(REFERENCE / "llama").context() as context, cores.used_by("model"):  # noqa: SIM117
        with context.intervene({"l_out-0": hook}):
            context.decode([5, 6])
    assert sums == [8, 8]


def test_closed_cores_stop_only_their_parties():
    cores = Cores(1)
    cores.close()
    ones = gg.tensor(np.ones(4, np.float32))
    with cores.used_by("model"), pytest.raises(gg.Error, match="shutting down"):
        (ones * 2).numpy()
    assert (ones * 2).numpy().sum() == 8
