"""What a model's operators do besides computing: they read values out, draw random numbers and write."""

import collections
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tvm_ops.torch import internals
from tvm_ops.torch.tracer.arguments import leaves
from tvm_ops.torch.tracer.lines import current_line

_ATEN = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key  # not counting those in Python
_RENAMING = (_ATEN.alias.default, _ATEN.detach.default, _ATEN.view.default)
READS_VALUES = "it reads values that depend on its input, which a library would keep as constants"
UNTRACEABLE = "which PyTorch's tracer cannot follow"


class RefusedError(ValueError):
    """The model does what no library can."""


def memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class SideEffectMode(TorchDispatchMode):
    """Refuses those that a library would not repeat. Only memory that the call made may be written."""

    def __init__(self, traced: Container[int] = ()) -> None:
        """`traced` holds the `_cdata` of tensors that depend on the inputs, though their memory may not."""
        super().__init__()
        self._traced = traced
        self.refused: RefusedError | None = None  # kept, since the model may catch it
        self.is_traced = False  # whether the tracer records the current operator
        self.varying: set[StorageWeakRef] = set()  # memory that depends on the inputs
        self.writes: collections.Counter[StorageWeakRef] = collections.Counter()
        self.renamed: list[tuple[Tensor, Tensor]] = []  # each with the alias that C++ made of it, untraced
        self._made: set[StorageWeakRef] = set()

    def refusal(self, reason: str) -> RefusedError:
        self.refused = self.refused or RefusedError(f"at {current_line()}, {reason}")
        return self.refused

    def varies(self, tree: Any) -> bool:
        return any(
            each._cdata in self._traced or memory_of(each) in self.varying for each in leaves(tree, Tensor)
        )

    def outside_modes(self, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """For a function that only makes one new tensor."""
        with _disable_current_modes():
            result = func(*args, **kwargs)
        self._made.add(memory_of(result))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.without_modes():
            if torch.is_inference_mode_enabled() and _has_kernel(func.name(), _COMPOSITE):
                with self:  # in any other mode these arrive in parts
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            self._check(func, args, kwargs)
            for memory in map(memory_of, _written(func, args, kwargs)):
                if memory not in self._made:
                    raise self.refusal("it writes to a tensor that outlives the call")
                self.writes[memory] += 1
            result = func(*args, **kwargs)
            if func is _ATEN.lift_fresh.default or not any(each.alias_info for each in func._schema.returns):
                self._made.update(map(memory_of, leaves(result, Tensor)))
            if not self.is_traced and self.varies((args, kwargs)):
                if func not in _RENAMING or result.shape != args[0].shape:
                    raise self.refusal(f"compiled code runs {func}, {UNTRACEABLE}")
                self.renamed.append((args[0], result))
        return result

    def _check(self, func: Any, args: Any, kwargs: Any) -> None:
        # Attention has the tag for its dropout, which on a CPU is an operator of its own.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            raise self.refusal("it draws random numbers")
        if func is _ATEN.index.Tensor:
            args = [each for each in leaves(args[1], Tensor) if each.dtype in (torch.bool, torch.uint8)]
        if torch.Tag.data_dependent_output in func.tags and self.varies((args, kwargs)):
            refusal = self.refusal(READS_VALUES)
            # The tracer has put the tensor aside for the operator that takes it as a number. If that never
            # ran, the thread's next trace would find it there. The call raises `refused` when it ends.
            if not self.is_traced:
                raise refusal
        if torch.Tag.dynamic_output_shape in func.tags and self.varies((args, kwargs)):
            raise self.refusal("it makes a tensor whose size depends on the values of its input")


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from leaves(args[position] if position < len(args) else kwargs.get(argument.name), Tensor)
