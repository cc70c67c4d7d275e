"""What local and remote OpenCL devices share: a driver's answers as a DeviceInfo."""

from __future__ import annotations

from collections.abc import Callable

from repack.kernels.device import DeviceInfo

# The cl_device_info values of CL/cl.h and CL/cl_ext.h.
_TYPE = 0x1000
_COMPUTE_UNITS = 0x1002
_MAX_WORK_GROUP_SIZE = 0x1004
_MAX_MEM_ALLOC_SIZE = 0x1010
_IMAGE_SUPPORT = 0x1016
_SINGLE_FP_CONFIG = 0x101B
_GLOBAL_MEM_SIZE = 0x101F
_LOCAL_MEM_SIZE = 0x1023
_NAME = 0x102B
_DRIVER_VERSION = 0x102D
_VERSION = 0x102F
_EXTENSIONS = 0x1030
_HOST_UNIFIED_MEMORY = 0x1035
_IMAGE_MAX_BUFFER_SIZE = 0x1040
_NVIDIA_CAPABILITY_MAJOR = 0x4000
_NVIDIA_CAPABILITY_MINOR = 0x4001
_TYPE_CPU, _TYPE_GPU = 2, 4
_ROUND_TO_NEAREST, _ROUND_TO_ZERO = 4, 8
_NVIDIA_PLATFORM = "NVIDIA CUDA"


def _device_type(bits: int) -> str:
    return {_TYPE_CPU: "cpu", _TYPE_GPU: "gpu"}.get(bits & (_TYPE_CPU | _TYPE_GPU), "other")


def describe(platform: str, text: Callable[[int], str], number: Callable[[int], int]) -> DeviceInfo:
    """`text` and `number` answer clGetDeviceInfo, with "" and 0 for a question that the driver refuses."""
    extensions = text(_EXTENSIONS).split()
    name, type_bits = text(_NAME).strip(), number(_TYPE)
    roundings = number(_SINGLE_FP_CONFIG) & (_ROUND_TO_NEAREST | _ROUND_TO_ZERO)
    capability = (0, 0)
    # PoCL's CUDA driver has the extension too, but declares too old a PTX for these instructions, and lacks NVIDIA's
    # compiler options.
    if platform.strip() == _NVIDIA_PLATFORM and "cl_nv_device_attribute_query" in extensions:
        capability = (number(_NVIDIA_CAPABILITY_MAJOR), number(_NVIDIA_CAPABILITY_MINOR))
    features = {
        "dot_khr": "cl_khr_integer_dot_product" in extensions and text(_VERSION).startswith("OpenCL 3."),
        "dot_arm": "cl_arm_integer_dot_product_int8" in extensions,
        "dot_ptx": capability >= (6, 1),
        "mma": capability >= (8, 0),
        "fast_images": "adreno" in name.lower(),  # its texture cache serves images, and not buffers
    }
    return DeviceInfo(
        api="opencl",
        platform=platform.strip(),
        name=name,
        driver=text(_DRIVER_VERSION).strip(),
        type=_device_type(type_bits),
        memory=number(_GLOBAL_MEM_SIZE),
        max_buffer=number(_MAX_MEM_ALLOC_SIZE),
        max_image_texels=number(_IMAGE_MAX_BUFFER_SIZE) if number(_IMAGE_SUPPORT) else 0,
        max_work_items=number(_MAX_WORK_GROUP_SIZE),
        local_memory=number(_LOCAL_MEM_SIZE),
        compute_units=number(_COMPUTE_UNITS),
        shares_host_memory=bool(number(_HOST_UNIFIED_MEMORY)),
        features=tuple(feature for feature, present in features.items() if present),
        rounds_to_nearest=roundings != _ROUND_TO_ZERO,
        simulated=bool(type_bits & _TYPE_CPU and type_bits & _TYPE_GPU),  # only a simulator claims to be both
    )
