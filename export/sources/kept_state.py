"""Handles a module that keeps a state in its attributes from one call to the next.

A graph keeps nothing. So either every call starts from the attributes that the module had at
export, or those attributes become inputs, and their next values become outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from rnnx.export.parity.probes import Feed
from rnnx.export.sources.arguments import InputSlot, graph_dtype

_Place = tuple[str, str]  # A layer's name, and the name of one of its attributes or buffers.
Attributes = dict[_Place, Any]

_OF_EVERY_MODULE = set(vars(nn.Module()))


def attributes(module: nn.Module) -> Attributes:
    """Returns a copy of what the module's layers hold, other than their parameters."""
    return {
        (path, name): _copied(value)
        for path, layer in module.named_modules()
        if not isinstance(layer, nn.RNNBase)  # It has lists of its weights.
        for name, value in {**vars(layer), **vars(layer)["_buffers"]}.items()
        if name not in _OF_EVERY_MODULE
    }


def differing(one: Attributes, other: Attributes) -> list[_Place]:
    return [place for place in other if not _equal(one.get(place), other[place])]


class KeptState:
    def __init__(self, fresh: Attributes, first: Attributes, second: Attributes) -> None:
        """Takes the attributes at export, and after each of two calls on the example."""
        places = dict.fromkeys(differing(fresh, first) + differing(first, second))
        self._fresh = {place: fresh[place] for place in places if place in fresh}
        self._later = {place: first.get(place) for place in places}
        self._settles = all(_equal(first.get(p), second[p], values=False) for p in places)
        self._slots: dict[_Place, list[InputSlot]] = {}
        self._sizes: dict[_Place, tuple[str, int]] = {}  # Numbers that hold an input axis's size.
        self.names = ", ".join(".".join(filter(None, place)) for place in places)

    def lift(self, example: Feed) -> Feed:
        """Makes an input of each tensor in the state, if all else in it settles after one call.

        Returns those inputs as they are after the first call.
        """
        states: Feed = {}
        first, shape = next((name, values.shape) for name, values in example.items())
        for place, value in self._later.items() if self._settles else ():
            if type(value) is int and value in shape:
                self._sizes[place] = first, shape.index(value)
            for index, tensor in enumerate(tensors := _tensors(value)):
                name = place[1].strip("_") + (f"_{index}" if len(tensors) > 1 else "")
                while name in example or name in states:
                    name = f"{place[0].replace('.', '_') or 'kept'}_{name}"
                self._slots.setdefault(place, []).append(InputSlot(name, Tensor, tensor.dtype))
                states[name] = tensor.to(graph_dtype(tensor.dtype)).numpy()
        return states

    @property
    def pairs(self) -> dict[str, str]:
        """Each input of the state, and the output that gives its next value."""
        return {slot.name: f"next_{slot.name}" for slots in self._slots.values() for slot in slots}

    @contextlib.contextmanager
    def given(
        self, module: nn.Module, tensors: Mapping[str, Any], value_of: Callable[[InputSlot], Any]
    ) -> Iterator[None]:
        """Sets the state for one call: from the inputs if they hold it, and else as at export."""
        with contextlib.ExitStack() as undo:
            for place, later in self._later.items():
                holder, name = _holder(module, place), place[1]
                undo.callback(holder.update, {name: holder[name]} if name in holder else {})
                undo.callback(holder.pop, name, None)
                if place in self._sizes and self.pairs.keys() <= tensors.keys():
                    holder[name] = tensors[self._sizes[place][0]].shape[self._sizes[place][1]]
                elif self._slots and self.pairs.keys() <= tensors.keys():
                    leaves, form = tree_flatten(later)
                    slots = iter(self._slots.get(place, ()))
                    leaves = [value_of(next(slots)) if isinstance(v, Tensor) else v for v in leaves]
                    holder[name] = tree_unflatten(leaves, form)
                elif place in self._fresh:
                    holder[name] = _copied(self._fresh[place])
                else:
                    holder.pop(name, None)
            yield

    def following(self, module: nn.Module) -> dict[str, Tensor]:
        """Returns the outputs that hold the state after a call."""
        return {
            self.pairs[slot.name]: tensor
            for place, slots in self._slots.items()
            for slot, tensor in zip(slots, _tensors(_holder(module, place)[place[1]]), strict=True)
        }


def _holder(module: nn.Module, place: _Place) -> dict[str, Any]:
    own = vars(module.get_submodule(place[0]))
    buffers: dict[str, Any] = own["_buffers"]
    return buffers if place[1] in buffers else own


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def _equal(one: Any, other: Any, values: bool = True) -> bool:
    """Compares two attributes. Without `values`, tensors need only have the same shapes."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a.shape == b.shape and (not values or torch.equal(a, b))
        return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)

    (leaves, form), (others, other_form) = tree_flatten(one), tree_flatten(other)
    return form == other_form and all(map(same, leaves, others))
