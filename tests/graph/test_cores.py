"""The default thread count, on imitations of /sys and /proc."""

import pytest

from pyggml.graph.cores import usable_cores

SMT = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)
}
ALL = set(range(16))


def version_2(**limits):
    """The process is in the group /pod/app."""
    folders = {"root": "", "pod": "pod/", "app": "pod/app/"}
    return {"proc/self/cgroup": "0::/pod/app", **{f"sys/fs/cgroup/{folders[k]}cpu.max": v for k, v in limits.items()}}


def version_1(quota):
    """As in Docker, where the container's own group is mounted as the root."""
    folder = "sys/fs/cgroup/cpu,cpuacct"
    groups = "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f"
    return {"proc/self/cgroup": groups, f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "affinity", "want"),
    [
        pytest.param(SMT, ALL, 8, id="siblings count once"),
        pytest.param(SMT, {0, 8, 1}, 2, id="taskset"),
        pytest.param({}, {0, 1, 2}, 3, id="no /sys"),
        pytest.param(SMT | version_2(app="max 100000"), ALL, 8, id="no quota"),
        pytest.param(SMT | version_2(app="400000 100000"), ALL, 4, id="quota"),
        pytest.param(SMT | version_2(app="250000 100000"), ALL, 2, id="part of a CPU"),
        pytest.param(SMT | version_2(app="10000 100000"), ALL, 1, id="under one CPU"),
        pytest.param(SMT | version_2(app="6400000 100000"), ALL, 8, id="more than there is"),
        pytest.param(SMT | version_2(app="600000 100000", pod="150000 50000"), ALL, 3, id="a parent's quota"),
        pytest.param(SMT | version_2(root="200000 100000"), ALL, 2, id="own group mounted as the root"),
        pytest.param(SMT | version_1("300000"), ALL, 3, id="version 1"),
        pytest.param(SMT | version_1("-1"), ALL, 8, id="version 1 without a quota"),
    ],
)
def test_threads_are_the_physical_cores_within_the_quota(tmp_path, files, affinity, want):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert usable_cores(tmp_path, affinity) == want


@pytest.mark.parametrize(("reported", "want"), [(6, 6), (None, 1)])
def test_other_systems_are_asked_for_their_physical_cores(tmp_path, monkeypatch, reported, want):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12 if logical else reported)
    assert usable_cores(tmp_path, None) == want
