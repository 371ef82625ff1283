"""The GPUs that the operating system shows, whether or not JAX can use them."""

import os
from pathlib import Path

# Per platform: its driver's device file, and the variable that can hide its devices.
_DRIVERS = {
    "cuda": ("/dev/nvidiactl", "CUDA_VISIBLE_DEVICES"),
    "rocm": ("/dev/kfd", "ROCR_VISIBLE_DEVICES"),
}
# Under WSL the device file is every maker's, so NVIDIA's library is the sign.
_WSL_CUDA = "/usr/lib/wsl/lib/libcuda.so.1"

PLATFORMS = tuple(_DRIVERS)


def absence(platform: str) -> str | None:
    """Why no GPU of this platform can be seen, or `None` if one can."""
    file, variable = _DRIVERS[platform]
    if not (Path(file).exists() or (platform == "cuda" and Path(_WSL_CUDA).exists())):
        return f"{file} does not exist"
    if os.environ.get(variable, "all").strip() in ("", "-1"):
        return f"{variable}={os.environ[variable]!r} hides it"
    return None
