"""The cgroup limits on memory and CPU cores."""

import os
from types import SimpleNamespace

import psutil
import pytest

from torch_gd.system import quota


@pytest.fixture
def query_resources(tmp_path, monkeypatch):
    """Mock a host with 16 cores and 1,000 bytes, of which 900 are free. Return a function of the cgroup files."""
    monkeypatch.setattr(quota, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(quota, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write_files_and_query(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return quota.get_total_memory(), quota.get_free_memory(), quota.get_core_count()

    return write_files_and_query


def test_host_resources_apply_without_quota(query_resources):
    assert query_resources({}) == (1000, 900, 16)
    files = {"membership": "0::/\n", "memory.max": "max", "cpu.max": "max 100000"}
    assert query_resources(files) == (1000, 900, 16)


def test_cgroup_v2_limit_of_ancestor_applies(query_resources):
    files = {
        "membership": "0::/pod/job\n",
        "pod/memory.max": "500\n",
        "pod/memory.current": "400\n",
        "pod/memory.stat": "anon 250\ninactive_file 100\nactive_file 50\n",
        "pod/job/memory.max": "max\n",
        "pod/job/cpu.max": "250000 100000\n",
    }
    assert query_resources(files) == (500, 250, 3)


def test_cgroup_v1_limit_applies_when_cgroup_is_mounted_as_root(query_resources):
    files = {
        "membership": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "memory/memory.limit_in_bytes": "600\n",
        "memory/memory.usage_in_bytes": "200\n",
        "cpu/cpu.cfs_quota_us": "50000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    assert query_resources(files) == (600, 400, 1)
