"""One short name for all variants of a kernel."""

import re

from fp4audit.kernels.names import function_name

# These only loop; what they do is among their template arguments.
_LOOPS = re.compile(r"(?:elementwise|^reduce|multi_tensor_apply)_kernel")
_OPERATION = re.compile(
    r"\w*Functor\w*|\w+_kernel_cuda|\w+_kernel_impl\b(?<!gpu_kernel_impl)|\w+Ops\b"
)
_ADAPTORS = re.compile(r"(?:[AB]?Unary|Binary)Functor")


def kernel_family(name: str) -> str:
    """Names a kernel without namespaces, types, and the serial number that Inductor gives."""
    function = function_name(name).rpartition("::")[2]
    if function.startswith("triton_"):
        return re.sub(r"_\d+$", "", function)
    if _LOOPS.search(function) and not name.startswith("_Z"):
        operations = (word for word in _OPERATION.findall(name) if not _ADAPTORS.fullmatch(word))
        return next(operations, function)
    return function
