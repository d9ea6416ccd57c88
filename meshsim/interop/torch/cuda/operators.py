"""What happens to every operator of a rank: it is checked, computed on the CPU, and logged."""

import enum
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshsim.compute import MemoryBound
from meshsim.interop.torch.cuda import costs, kernels, shapes
from meshsim.interop.torch.cuda.fusion import Fusion, count_write
from meshsim.interop.torch.cuda.gpus import HOST, Gpu, resize, storage_behind, tag_of_tensor, tagged
from meshsim.interop.torch.cuda.placement import COPIES, Operand, common_place
from meshsim.interop.torch.cuda.unavailable import NeedsGpu, needs_gpu
from meshsim.interop.torch.internals import dispatch
from meshsim.interop.torch.internals.dispatch import Operator, Schema, schema_of
from meshsim.runtime.ranks import LocalAction
from meshsim.workloads.steps import HOST_STREAM, NO_MODEL

__tracebackhide__ = True

_CPU = torch.device("cpu")
_HISTOGRAM = dispatch.operator("histc")
_PLAIN = {Tensor, torch.nn.Parameter}
_NO_KERNEL = """
    _unsafe_view unsafe_split unsafe_split_with_sizes set_ is_same_size is_set_to is_pinned
    _has_same_storage_numel _coalesced_ _nnz is_coalesced sparse_dim dense_dim _assert_async
    _assert_tensor_metadata record_stream
""".split()
_COMMUNICATES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp")


class Treatment(enum.Enum):
    AS_IT_IS = enum.auto()  # no kernel runs, as for a view
    BY_PARTS = enum.auto()  # it is composed of other operators
    OPENED = enum.auto()  # its kernel calls other operators, and those are what is logged
    KERNEL = enum.auto()


@functools.cache
def _treatment(op: Operator) -> Treatment:
    namespace, name, *_ = schema_of(op)
    has = functools.partial(dispatch.has_kernel, op)
    if has("CompositeImplicitAutograd") and not (has("CompositeExplicitAutograd") or has("CPU")):
        return Treatment.BY_PARTS
    if namespace in ("prim", "profiler") or name in _NO_KERNEL or op.is_view:
        return Treatment.AS_IT_IS
    if torch.Tag.inplace_view in op.tags and not name.startswith("resize"):
        return Treatment.AS_IT_IS
    is_opaque = namespace not in _COMMUNICATES and dispatch.has_shape_rule(op)
    return Treatment.KERNEL if namespace in ("aten", "prims") or is_opaque else Treatment.OPENED


@dataclass
class OperatorFacts:
    """What is known of one operator on one set of shapes. All the ranks of a run share it."""

    outlined: list[Any] = field(default_factory=list)  # its result, once that has been predicted
    work: list[LocalAction | None] = field(default_factory=list)


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.layout != torch.strided or value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1, 1.0 and True are equal, but give results of different dtypes.
    return None if isinstance(value, dispatch.Generator) else (type(value), value)


def _operands(named: dict[str, Any]) -> list[Operand]:
    return [
        Operand(name, each, tag_of_tensor(each))
        for name, value in named.items()
        for each in (value if isinstance(value, list | tuple) else (value,))
        if isinstance(each, Tensor)
    ]


class OperatorObserver(dispatch.Observer):  # type: ignore[no-untyped-call]
    """torch calls it in place of each operator that one thread of a rank runs."""

    def __init__(self, gpu: Gpu, facts: dict[Hashable, OperatorFacts]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpu = gpu
        self.facts = facts
        self.fusion = Fusion(gpu.accelerator)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, dispatch.HigherOrderOperator):
            raise needs_gpu(str(op), "is compiled for one, from the functions that it is given")
        kwargs = kwargs or {}
        treatment = _treatment(op)
        if treatment is Treatment.BY_PARTS:  # it gets here only in inference mode
            with self:
                return kernels.composed(op, args, kwargs)
        if op is _HISTOGRAM and args[0].is_cuda and not args[0].is_floating_point():
            with self:
                return kernels.histogram_of_integers(*args, **kwargs)
        if any(kind not in _PLAIN and kind is not dispatch.FakeTensor for kind in types):
            return NotImplemented  # a DTensor comes back with its local tensors
        with dispatch.plain_calls():
            place = self.gpu.destination
            if (device := kwargs.get("device")) and device.type == "cuda":
                place = self.gpu.place_of(device)
                kwargs = kwargs | {"device": _CPU}
            is_meta = device is not None and device.type == "meta"
            if treatment is Treatment.AS_IT_IS or is_meta or dispatch.is_faking():
                return op(*args, **kwargs)
            return self._run(op, treatment, args, kwargs, place)

    def _run(self, op: Any, treatment: Treatment, args: Any, kwargs: Any, place: int | None) -> Any:
        gpu = self.gpu
        schema = schema_of(op)
        named = dict(zip(schema.arguments, args, strict=False)) | kwargs
        operands = _operands(named)
        if any(each.tensor.is_meta for each in operands):
            if place is None or "device" not in kwargs or schema.name in COPIES:
                return op(*args, **kwargs)
            operands = []  # it takes only a shape from them, as `to_empty` does
        source = common_place(gpu, schema, operands) if operands else gpu.last_place
        is_loose = all(each.tag and each.tag.is_loose for each in operands)
        if place is None and not operands and kwargs.get("pin_memory") is False:
            place = HOST  # only Python passes that, here by a name imported before the run
        if place is None or "device" not in schema.arguments:
            place = source
        else:
            is_loose = False
        gpu.last_place = place
        if treatment is Treatment.OPENED:
            with self:
                return _on_the_cpu(op, args, kwargs, place, opened=True)
        uses_gpu = place != HOST or any(each.place != HOST for each in operands)
        if not (uses_gpu or gpu.shapes_only or is_loose):
            return op(*args, **kwargs)

        key = op, _signature(args), *kwargs, _signature([*kwargs.values()]), costs.uses_tf32()
        known = self.facts.get(key) or self.facts.setdefault(key, OperatorFacts())
        if gpu.shapes_only:
            result = self._without_data(op, args, kwargs, place, known, named, operands)
        else:
            result = self._with_data(op, args, kwargs, place)
        made = self._tag(schema, operands, result, place, is_loose)
        if uses_gpu and gpu.is_recording:
            if not known.work or torch.Tag.dynamic_output_shape in op.tags:
                known.work[:] = [costs.work_of(op, named, result)]
            self._log(op, named, operands, result, made, place, known.work[0])
        return result

    def _with_data(self, op: Operator, args: Any, kwargs: Any, place: int) -> Any:
        if place == HOST or torch.Tag.nondeterministic_seeded not in op.tags:
            return _on_the_cpu(op, args, kwargs, place)
        host = torch.default_generator
        own = self.gpu.generator
        state = host.get_state()
        host.set_state(own.get_state())
        try:
            return _on_the_cpu(op, args, kwargs, place)
        finally:
            own.set_state(host.get_state())
            host.set_state(state)

    def _without_data(
        self,
        op: Operator,
        args: Any,
        kwargs: Any,
        place: int,
        known: OperatorFacts,
        named: dict[str, Any],
        operands: Sequence[Operand],
    ) -> Any:
        gpu = self.gpu
        schema = schema_of(op)
        has_data = not any(each.tag and each.tag.is_dataless for each in operands)
        if torch.Tag.data_dependent_output in op.tags:
            if any(each.tag and each.tag.is_guessed for each in operands):
                gpu.note_guess()
            return op(*args, **kwargs) if has_data else shapes.placeholder(op, args[0].dtype)
        if has_data and place == HOST and operands and "size" not in schema.arguments:
            return op(*args, **kwargs)
        if not known.outlined:
            needs_none = schema.written and not schema.returned  # as an optimizer's kernels
            known.outlined.append(None if needs_none else shapes.predicted(op, args, kwargs))
        outlined = known.outlined[0]
        if outlined is NotImplemented:
            deciding = operands[1:] if schema.name in ("index", "masked_select") else operands
            if any(each.tag and each.tag.is_guessed for each in deciding):
                gpu.note_guess()
            result = shapes.on_placeholders(op, args, kwargs)
            if has_data:
                return result
            outlined = shapes.outlined(result)
        elif has_data and all(each.may_have_values(place) for each in shapes.outlines_in(outlined)):
            try:
                return self._with_data(op, args, kwargs, place)
            except NeedsGpu:
                pass  # its shapes are enough
        if not schema.written:
            return shapes.made_up(op, args, outlined, place)
        return self._in_place(op, args, named, outlined, place)

    def _in_place(
        self, op: Any, args: Any, named: dict[str, Any], outlined: Any, place: int
    ) -> Any:
        schema = schema_of(op)
        results = []
        outlines = outlined if len(schema.returned) > 1 else [outlined]
        for name, outline in zip(schema.returned, outlines, strict=False):
            if name is None:
                results.append(shapes.made_up(op, args, outline, place))
                continue
            results.append(target := named[name])
            if isinstance(target, Tensor) and target.shape != outline.shape:
                tag = tagged(storage := dispatch.storage_of(target))
                if outline.nbytes > storage.nbytes():
                    tag.is_dataless = tag.is_guessed = True
                    resize(storage, outline.nbytes)
                torch.ops.aten.as_strided_(target, outline.shape, outline.strides)
        if schema.name == "copy_" and not tagged(dispatch.storage_of(args[0])).is_dataless:
            args[0].fill_(shapes.placeholder(op, args[0].dtype))
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _tag(
        self, schema: Schema, operands: Sequence[Operand], result: Any, place: int, is_loose: bool
    ) -> list[Tensor]:
        """Put what it made on its device, and return that."""
        is_guessed = any(each.tag and each.tag.is_guessed for each in operands)
        is_guessed &= not schema.name.startswith("new_") and not schema.name.endswith("_like")
        for name, tensor, tag in operands:
            if name in schema.written and (tag or is_guessed):
                tag = tag or tagged(storage_behind(tensor))
                tag.is_guessed |= is_guessed
                tag.resize(storage_behind(tensor).nbytes())
        made = [result] if isinstance(result, Tensor) else costs.tensors_in(result)
        given = {id(storage_behind(each.tensor)) for each in operands} if made else ()
        for tensor in made:
            if id(storage := storage_behind(tensor)) not in given:
                tag = tagged(storage)
                tag.move(self.gpu, place, storage.nbytes(), schema.name)
                tag.is_loose = is_loose
                tag.is_guessed = tag.is_guessed or is_guessed
        return made

    def _log(
        self,
        op: Operator,
        named: dict[str, Any],
        operands: Sequence[Operand],
        result: Any,
        made: list[Tensor],
        place: int,
        work: LocalAction | None,
    ) -> None:
        accelerator = self.gpu.accelerator
        schema = schema_of(op)
        crosses = schema.name in COPIES and any(
            (o.place == HOST) != (place == HOST) for o in operands
        )
        if work and not crosses and costs.is_fusible(op) and self.fusion.is_compiled():
            reads = zip(operands, costs.traffic(op, named, result)[0], strict=True)
            writes = [(tagged(storage_behind(tensor)), costs.nbytes(tensor)) for tensor in made]
            taken = [(each.tag, nbytes) for each, nbytes in reads if each.tag]
            return self.fusion.extend(taken, writes, bool(schema.written))
        self.fusion.is_compiled()  # so that what its backward does besides is fused
        for each in operands:
            if each.tag and each.tag.unwritten:
                count_write(each.tag)
        if work and crosses:
            name = f"copy {'to' if place == HOST else 'from'} the host{NO_MODEL}"
            work = costs.work([MemoryBound(sum(costs.nbytes(o.tensor) for o in operands))], name)
        if work:
            done = accelerator.launch(work)
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            is_indexed = schema.name == "index" and operands[-1].tensor.dtype != torch.bool
            is_blocking_copy = crosses and not named.get("non_blocking")
            needs_values = bool(tags & set(op.tags)) and not is_indexed
            if is_blocking_copy or needs_values:
                accelerator.wait(HOST_STREAM, [done])
        return None


def _on_the_cpu(op: Operator, args: Any, kwargs: Any, place: int, opened: bool = False) -> Any:
    """A custom operator's kernel for CUDA is tried, if it is Python: it may be plain torch code."""
    is_python = place != HOST and dispatch.is_written_in_python(op)
    if is_python and dispatch.has_kernel(op, "CUDA") and not dispatch.has_kernel(op, "CPU"):
        return dispatch.run_kernel(op, "CUDA", args, kwargs)
    try:
        return dispatch.run_kernel(op, "CPU", args, kwargs) if opened else op(*args, **kwargs)
    except NotImplementedError as error:
        if place == HOST or "'CPU' backend" not in str(error):
            raise
    raise needs_gpu(f"the operator {op}", "has a kernel only for GPUs")
