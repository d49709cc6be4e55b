"""The disk cache of the Numba kernels."""

import numba

from torch_gd.system.jit import jit_cached


def double_value(value):
    return 2 * value


def test_concurrent_saves_keep_each_signature_with_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second, reader = (jit_cached(double_value)._cache._cache_file for _ in range(3))
    save_data = first._save_data

    def save_data_after_second_process(name, data):
        monkeypatch.setattr(second, "_load_index", dict)  # it read the index before the first process wrote it
        second.save("float32", "float32 code")
        save_data(name, data)

    monkeypatch.setattr(first, "_save_data", save_data_after_second_process)
    first.save("float64", "float64 code")
    assert reader.load("float32") == "float32 code"
    assert reader.load("float64") == "float64 code"
