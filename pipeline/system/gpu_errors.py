"""What an error of MLX's says about the machine. It has one type for all, so only the text tells.

Each function takes the text of an exception, or what a process wrote as it aborted.
"""

import re

_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out ?of ?memory|insufficient memory|bad_alloc|(unable|failed) to allocate"
    r"|cannot allocate|metal::malloc|resource limit",
    re.IGNORECASE,
)
_GPU_ERROR = re.compile(
    r"Command buffer execution failed|kIOGPUCommandBufferCallbackError"
    r"|\[metal::Device\] Unable to|\[metal::CommandEncoder\]|Metal shared event"
    r"|threads per threadgroup"
)
# Some releases of macOS call the error for interactivity, 0e, an "Internal Error".
_WATCHDOG = re.compile(r"Interactivity|\(0000000e|[Vv]ictim|GPU (Hang|Timeout)")
_KERNEL = re.compile(
    r"GPU (Address Fault|Hang|Timeout)|Invalid Resource"
    r"|build metal library|custom_kernel|Thread group size"
)
_LOST_COMPILER = re.compile(r"MTLCompilerService|XPC_ERROR")


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def is_gpu_error(text: str) -> bool:
    """The GPU or its driver failed. The same work may well succeed in a new process."""
    return bool(_GPU_ERROR.search(text))


def is_from_watchdog(text: str) -> bool:
    """macOS ended work that held the GPU too long, and with it whatever else was queued."""
    return is_gpu_error(text) and bool(_WATCHDOG.search(text))


def may_be_from_kernel(text: str) -> bool:
    """A wrong kernel of ours could cause it. So could much else, so once proves nothing."""
    return is_gpu_error(text) and bool(_KERNEL.search(text)) and not _LOST_COMPILER.search(text)


def raise_if_passing(error: Exception) -> None:
    """For a handler that would blame a model, a file or a layout for the machine's trouble.

    The process must not go on either: after a GPU error, queued results may be garbage.
    """
    text = f"{type(error).__name__}: {error}"
    if is_gpu_error(text) or is_out_of_memory(text):
        raise error
