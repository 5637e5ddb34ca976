"""Finds the function in a kernel's name, which may be mangled, demangled or cut short.

Template arguments and parameters mislead: an elementwise kernel can have "gemm" among them.
"""

import re

# Templates that only launch, or guard by architecture, the kernel in their first argument.
_WRAPPER = re.compile(
    r"cutlass::(?:device_kernel|Kernel2?)$|(?:^|::)(?:enable_\w+|Sm\w+Only|device_kernel)$"
)
_ANONYMOUS = re.compile(r"(?:\(anonymous namespace\)|<unnamed>|_GLOBAL__N_\w*)::")
_RETURN_TYPE = re.compile(r"^(?:void |(?:typename )?std::enable_if<.*?>::type )")
_QUALIFIED = re.compile(r"[^<(>,]*")
# The CuTe DSL appends a description of the arguments to the function's name.
_DSL_ARGUMENTS = re.compile(r"_(?:object_at_|tensorptr).*")
# Itanium ABI: nesting and linkage marks or a back-reference, then an identifier's length.
_MANGLED_PART = re.compile(r"(?:[NLK]|St|S[0-9A-Z]*_)*([0-9]{1,4})")


def is_cut(name: str) -> bool:
    """Whether a table has put dots in place of the name's end."""
    return name.endswith(("...", "…"))


def function_name(name: str) -> str:
    """The qualified function, without return type, wrappers, template arguments or parameters."""
    name = name.strip()
    function = _from_mangled(name) if name.startswith("_Z") else _from_demangled(name)
    return _DSL_ARGUMENTS.sub("", function) or name


def _from_demangled(name: str) -> str:
    name = _ANONYMOUS.sub("", _RETURN_TYPE.sub("", name))
    function, position = "", 0
    while (match := _QUALIFIED.match(name, position)) and match[0]:
        function, position = match[0].strip(), match.end() + 1
        if not (name.startswith("<", match.end()) and _WRAPPER.search(function)):
            break
    return function


def _from_mangled(name: str) -> str:
    function, position = "", len("_Z")
    while True:
        parts = []
        while match := _MANGLED_PART.match(name, position):
            position = match.end() + int(match[1])
            parts.append(name[match.end() : position])
        function = _ANONYMOUS.sub("", "::".join(parts)) or function
        if not (name.startswith("I", position) and _WRAPPER.search(function)):
            return function
        position += 1
