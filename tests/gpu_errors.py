"""The errors of MLX's Metal back end, as a Mac words them.

The frames are from MLX 0.32.2's source, and what macOS fills in is from public bug reports.
"""


def _failed(description):
    return f"[METAL] Command buffer execution failed: {description}."


def _driver(description, code, name):
    return _failed(f"{description} ({code:08x}:kIOGPUCommandBufferCallbackError{name})")


INTERACTIVITY = _driver("Impacting Interactivity", 14, "ImpactingInteractivity")
VICTIM = _driver("Discarded (victim of GPU error/recovery)", 5, "InnocentVictim")
TIMEOUT = _driver("Caused GPU Timeout Error", 2, "Timeout")
HANG = _driver("Caused GPU Hang Error", 3, "Hang")
PAGE_FAULT = _driver("Caused GPU Address Fault Error", 11, "PageFault")
NO_MEMORY = _driver("Insufficient Memory", 8, "OutOfMemory")
UNKNOWN = _failed("Something that a later macOS says (00000063:New)")
_NO_COMPILER = (
    "Unable to reach MTLCompilerService. The process is unavailable because the compiler is no "
    "longer active. Latest invalidation reason: Connection init failed at lookup with error 32 - "
    "Broken pipe\n"
)

# Work held the GPU too long.
WATCHDOG = [
    INTERACTIVITY,
    VICTIM,
    _failed("Internal Error (0000000e:Internal Error)"),
    TIMEOUT,
    HANG,
]
# A wrong kernel could cause these.
KERNEL = [
    PAGE_FAULT,
    TIMEOUT,
    HANG,
    _driver("Invalid Resource", 9, "InvalidResource"),
    "[metal::Device] Unable to build metal library from source\n"
    + "program_source:41:7: error: use of undeclared identifier 'lane'\n  if (lane) {\n      ^\n"
    * 8,
    "[metal::Device] Unable to load function custom_kernel_paged_attend\n",
    "[metal::Device] Unable to load kernel custom_kernel_paged_attend\n"
    "Compiler encountered an internal error\n",
    "Thread group size (1024) is greater than  the maximum allowed threads per threadgroup (896).",
]
# These say nothing of the work.
OTHER = [
    _driver("Ignored (for causing prior/excessive GPU errors)", 4, "SubmissionsIgnored"),
    _failed("Internal Error (00000206:Internal Error)"),
    UNKNOWN,
    NO_MEMORY,
    f"[metal::Device] Unable to build metal library from source\n{_NO_COMPILER}",
    f"[metal::Device] Unable to load kernel custom_kernel_paged_attend\n{_NO_COMPILER}",
    "[metal::Device] Unable to load kernel carg_block_sort_uint32_uint32_bn128_tn4\n"
    "Compiler failed with XPC_ERROR_CONNECTION_INTERRUPTED\n",
    "[metal::Device] Unable to construct residency set.\n",
    "[metal::CommandEncoder] Failed to make new command queue.",
    "[Event::Event] Failed to create Metal shared event.",
    "Maximum threads per threadgroup is 896 but requested 1024 for kernel sdpa_vector_float_64_64.",
]
GPU = list(dict.fromkeys(WATCHDOG + KERNEL + OTHER))

ALLOCATOR = [
    "[metal::malloc] Attempting to allocate 17179869184 bytes which is greater than the maximum "
    "allowed buffer size of 8589934592 bytes.",
    "[metal::malloc] Resource limit (499000) exceeded.",
    "[malloc] Unable to allocate 1073741824 bytes.",
]
PASSING = GPU + ALLOCATOR

# The installation or the session is at fault, and waiting does not help.
LASTING = [
    "[metal::load_device] No Metal device available. This typically occurs in headless, "
    "sandboxed, or virtualized macOS sessions where the GPU is not accessible.",
    "Failed to load the default metallib. library not found",
    "[metal::Device] Invalid math mode.",
    "[metal::set_wired_limit] Setting a wired limit larger than the maximum working set size is "
    "not allowed.",
    "[Metal::binary] Must use 1024 sized block",
    "There is no Stream(gpu, 0) in current thread.",
]


def aborted(message):
    """What a process writes last when the error is thrown where Python cannot catch it."""
    preamble = "libc++abi: terminating due to uncaught exception of type std::runtime_error"
    return f"{preamble}: {message}\n"
