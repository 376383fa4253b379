"""Records the Python state that a piece of the user's code can reach, to compare and restore it.

That state is the variables that the code names, and every list, dict, attribute and tensor that
they lead to. Each place that can change is a `Slot`.
"""

import copy
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rnnx.export.sources.tracebacks import is_library
from rnnx.export.tracing.control_flow.sequences import End

UNBOUND: Any = type("Unbound", (), {})()  # The value of a variable or a key that does not exist.
_LARGEST = 10_000  # A larger container is a table, such as a vocabulary, and holds no state.


@dataclass(frozen=True, eq=False)
class Slot:
    """A variable's cell, a key of a dict, or all the content of a list or a tensor."""

    holder: Any
    key: Any = None

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.holder is other.holder and self.key == other.key

    def set(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, Tensor):
            holder.copy_(value)
        elif isinstance(holder, list | deque):
            holder.clear()
            holder.extend(value)
        elif isinstance(holder, dict):
            holder[self.key] = value
            if value is UNBOUND:
                del holder[self.key]
        else:
            holder.cell_contents = value
            if value is UNBOUND:
                del holder.cell_contents


def _content(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | deque):
        return list(holder)
    try:
        return holder.cell_contents
    except ValueError:
        return UNBOUND


def _has_state(value: Any) -> bool:
    """Returns whether this is an object whose attributes the user's code may set."""
    kind = type(value)
    own = not is_library(kind.__module__) and not isinstance(value, type)
    return (own or issubclass(kind, nn.Module | types.SimpleNamespace)) and hasattr(
        value, "__dict__"
    )


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Returns what a tuple, list, dict or plain object holds, and None for anything else."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    is_plain = not isinstance(value, Tensor | nn.Module) and _has_state(value)
    return dict(vars(value)) if is_plain else None


def with_parts(like: Any, parts: dict[Any, Any]) -> Any:
    """Returns a new container of the same kind."""
    if isinstance(like, tuple):
        kind: Any = type(like)
        return kind._make(parts.values()) if hasattr(like, "_make") else kind([*parts.values()])
    if isinstance(like, list):
        return list(parts.values())
    result = copy.copy(like)
    (result if isinstance(result, dict) else vars(result)).update(parts)
    return result


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._holders: dict[int, tuple[Any, Any]] = {}  # Each holder, with its content.
        self._tensors: dict[int, Tensor] = {}
        self._originals: dict[Slot, Tensor] = {}  # A copy of each tensor from before any write.
        self._written: dict[Slot, None] = {}
        pending, self._seen = list(roots), dict[int, Any]()
        while pending:
            if id(value := pending.pop()) not in self._seen:
                self._seen[id(value)] = value
                pending += self._visit(value)

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            self._tensors[id(_base(value))] = _base(value)
        elif isinstance(value, types.CellType):
            self._holders[id(value)] = value, _content(value)
            return [_content(value)]
        elif isinstance(value, list | deque | dict | tuple) and len(value) <= _LARGEST:
            if not isinstance(value, tuple):
                self._holders[id(value)] = value, _content(value)
            return list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, types.FunctionType) and not is_library(value.__module__):
            return value.__closure__ or ()
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            return [value.__self__]
        elif type(value) is not End and _has_state(value):
            return [vars(value)]
        return ()

    def before_write(self, tensor: Tensor) -> None:
        if id(base := _base(tensor)) in self._tensors:
            if (slot := Slot(base)) not in self._originals:
                self._originals[slot] = base.clone()
            self._written[slot] = None

    def original(self, slot: Slot) -> Any:
        if isinstance(slot.holder, Tensor):
            return self._originals[slot]
        content = self._holders[id(slot.holder)][1]
        return content.get(slot.key, UNBOUND) if isinstance(slot.holder, dict) else content

    def changes(self) -> dict[Slot, Any]:
        """Returns the present value of each slot that has changed."""
        found = {slot: slot.holder.clone() for slot in self._written}
        for holder, before in self._holders.values():
            now = _content(holder)
            if isinstance(holder, dict):
                for key in before | now:
                    if before.get(key, UNBOUND) is not now.get(key, UNBOUND):
                        found[Slot(holder, key)] = now.get(key, UNBOUND)
            elif isinstance(holder, list | deque):
                if list(map(id, before)) != list(map(id, now)):
                    found[Slot(holder)] = now
            elif before is not now:
                found[Slot(holder)] = now
        return found

    def restore(self) -> dict[Slot, Any]:
        """Undoes all changes, and returns them."""
        found = self.changes()
        for slot in found:
            slot.set(self.original(slot))
        self._written.clear()
        return found


def _base(tensor: Tensor) -> Tensor:
    base = tensor._base  # noqa: SLF001  It has no public name.
    return tensor if base is None else base
