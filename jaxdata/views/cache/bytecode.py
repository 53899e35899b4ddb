"""What a user's function does with each value that it names.

Code that reads `args.length` depends on that, and not on `args.learning_rate`. Whatever is not
recognised here counts as a use of the whole value, which is always safe.
"""

import dis
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

# Chains of attributes, such as `("data", "length")`. The empty chain is the whole value.
Uses: TypeAlias = set[tuple[str, ...]]
# Stands in a chain for `value[key]` and `key in value`.
LOOKUP = "[]"

PACKAGE = f"{Path(__file__).parents[2]}/"
_is_installed = re.compile(
    rf"^({re.escape(sysconfig.get_path('stdlib'))}/|{re.escape(PACKAGE)}|<frozen)|/(site|dist)-packages/"
).search
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM", "LOAD_CLASS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def is_library(owner: CodeType | type | ModuleType) -> bool:
    """Whether code, a class or a module was installed, rather than written by the user."""
    if isinstance(owner, CodeType):
        return bool(_is_installed(owner.co_filename))
    if isinstance(owner, ModuleType):
        path = vars(owner).get("__file__") or next(iter(vars(owner).get("__path__", ())), "")
        return owner.__name__ in sys.builtin_module_names or bool(_is_installed(path))
    # Some compiled classes name a module that cannot be imported.
    name = str(owner.__module__)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    has_own_code = any(map(is_users_function, vars(owner).values()))
    return not has_own_code and (module is None or is_library(module))


def is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_library(value.__code__)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(1024)
def _steps(code: CodeType) -> list[dis.Instruction]:
    # Its targets would hide a jump, so it stays where it is one.
    steps = dis.get_instructions(code)
    return [step for step in steps if step.opname != "EXTENDED_ARG" or step.is_jump_target]


def global_names(function: FunctionType) -> list[str]:
    steps = (step for code in _codes(function.__code__) for step in _steps(code))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def imports(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...], int, Uses]]:
    """Each import inside a function: its module, its names, its level, and the module's uses."""
    for steps in map(_steps, _codes(function.__code__)):
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                names, after = steps[at - 1].argval or (), steps[at + 1]
                found: Uses = {(name,) for name in names}
                if not names:
                    is_stored = after.opname in ("STORE_FAST", "STORE_DEREF")
                    found = uses(function, after.argval) if is_stored else {()}
                yield step.argval, names, steps[at - 2].argval, found


def argument_uses(function: Any, argument: int | str, callers: tuple[Any, ...] = ()) -> Uses:
    """The uses of a function's argument, which is given by position or by name."""
    if not is_users_function(function) or function in callers:
        return {()}
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    name = dict(enumerate(names[: code.co_argcount])).get(argument, argument)  # type: ignore[arg-type]
    passed_to_super = argument == 0 and "__class__" in code.co_freevars
    return uses(function, str(name), callers) if name in names and not passed_to_super else {()}


def uses(function: FunctionType, variable: str, callers: tuple[Any, ...] = ()) -> Uses:
    """The uses of a global, an argument or a variable of an enclosing function."""
    found: Uses = set()
    for code in _codes(function.__code__):
        if {"locals", "vars"} & set(code.co_names):
            return {()}
        steps = _steps(code)
        for at, step in enumerate(steps):
            # From Python 3.13, one instruction may handle two variables.
            *first, last = (
                step.argval if isinstance(step.argval, tuple) and step.argval else [step.argval]
            )
            if variable in first and step.opname.startswith("LOAD_FAST"):
                found.add(())
            is_load = step.opname.startswith(_VARIABLE_LOADS) or step.opname.endswith("_LOAD_FAST")
            if is_load and last == variable:
                found |= _uses_after(function, steps, at, (*callers, function))
    return found


def _uses_after(
    function: FunctionType, steps: list[dis.Instruction], at: int, callers: tuple[Any, ...]
) -> Uses:
    """The uses of the value that instruction `at` leaves on the stack."""
    following = steps[at + 1]
    if following.opname == "STORE_ATTR":
        return {(following.argval,)}
    # `value.count += 1` copies the value first.
    skipped = (following.opname, following.arg) == ("COPY", 1)
    if (load := steps[at + 1 + skipped]).opname in _ATTRIBUTE_LOADS:
        rest = _uses_after(function, steps, at + 1 + skipped, callers)
        return {(load.argval, *chain) for chain in rest}
    if following.opname == "CONTAINS_OP":
        return {(LOOKUP,)}
    heights = list(
        accumulate(dis.stack_effect(step.opcode, step.arg, jump=False) for step in steps)
    )
    end = next((n for n in range(at + 1, len(steps)) if heights[n] <= heights[at]), at)
    above, taker = heights[end - 1] - heights[at], steps[end]
    if above == 1 and (taker.opname == "BINARY_SUBSCR" or taker.argrepr == LOOKUP):
        return {(LOOKUP,) if _is_straight(steps[at : end + 1]) else ()}
    if taker.opname in ("PRECALL", "CALL") and (position := (taker.arg or 0) - 1 - above) >= 0:
        start = next((n for n in range(at, 0, -1) if heights[n] < heights[at] - position), 0)
        if steps[start].opname == "LOAD_GLOBAL" and _is_straight(steps[start : end + 1]):
            return argument_uses(function.__globals__.get(steps[start].argval), position, callers)
    return {()}


def _is_straight(steps: list[dis.Instruction]) -> bool:
    """Whether these run one after another, and leave the values on the stack in their order."""
    names = ("JUMP", "FOR_ITER", "KW_NAMES", "SWAP", "COPY")
    turns = any(name in step.opname for step in steps for name in names)
    return not turns and not any(step.is_jump_target for step in steps[1:])
