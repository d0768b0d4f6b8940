"""NVIDIA's own compiler takes every kernel. That needs no GPU."""

import re
import sys

import pytest

from harness.engines import TACHO
from harness.process import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")

# What a block may have without asking for more.
BLOCK_BYTES = 48 << 10


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_every_kernel_compiles_without_spilling(architecture):
    listed = run([TACHO, "engine", "check", "--compile", architecture], {"VIRTUAL_ENV": sys.prefix})

    kernels = re.findall(r"^(\w+) +(\d+) +(\d+) +(\d+)$", listed, re.MULTILINE)
    assert f"All {len(kernels)} kernels compile for {architecture} with NVRTC 1" in listed
    assert {"decode_q4_0", "tiled_128", "sample"} <= {kernel[0] for kernel in kernels}
    for name, registers, spilled, shared in kernels:
        assert (int(registers) > 0, spilled, int(shared) <= BLOCK_BYTES) == (True, "0", True), name


def test_an_architecture_that_nvrtc_does_not_know_is_named():
    with pytest.raises(AssertionError, match="cannot compile for sm_999; for a later one"):
        run([TACHO, "engine", "check", "--compile", "sm_999"], {"VIRTUAL_ENV": sys.prefix})
