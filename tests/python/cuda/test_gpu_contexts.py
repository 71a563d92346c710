"""moeq makes a CUDA context only on the GPU that it is given, and puts each thread's back."""

import ctypes
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu


def current_context(driver):
    context = ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def load_and_report(folder, index):
    from concurrent.futures import ThreadPoolExecutor

    from moeq import _core
    from moeq._sources import parse_quantization

    driver = ctypes.CDLL("libcuda.so.1")
    source = _core.Model(folder, parse_quantization("w4afp8")).experts(1)
    torch.cuda.set_device(index)
    blocks = torch.empty(_core.Layer(source.layout).bytes, dtype=torch.uint8, device="cuda")

    def load():
        before = current_context(driver)
        source.read_into(blocks)
        return before, current_context(driver)

    own = current_context(driver)
    assert load() == (own, own)
    # A thread that is left with a context has selected a device, which in a new one is GPU 0.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(load).result() == (None, None)
    print([i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)])


def test_loading_makes_no_context_on_another_gpu_and_leaves_a_new_thread_without_one(tiny):
    last = torch.cuda.device_count() - 1
    output = subprocess.check_output([sys.executable, __file__, tiny(), str(last)], text=True)
    assert output.strip() == str([last])


if __name__ == "__main__":
    load_and_report(sys.argv[1], int(sys.argv[2]))
