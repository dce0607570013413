"""A block under gradient checkpointing as one autograd node, which keeps only its input.

Its backward pass is written out, so it repeats no more than it needs, decodes few weights twice,
and takes the MLP in slices. Attention stays the model's own code, with its masks and its kernels.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit._torch import quick_apply
from kbit.formats.blocks import ceil_div
from kbit.fused import rows
from kbit.fused.merged import Piece, Product
from kbit.fused.projection import Adapters, Projection
from kbit.fused.rotary import attend
from kbit.fused.structure import Unfusable
from kbit.kernels.dispatch import run_step
from kbit.kernels.steps import AddNorm, GateGradient, Norm
from kbit.ops.modes import cast, readable

_SLICE_VALUES, _MOST_SLICES, _SLICE_STEP = 2**24, 4, 256
_QKV = "q_proj", "k_proj", "v_proj", "qkv_proj"


class Parts(NamedTuple):
    layer: nn.Module
    norms: Sequence[Any]
    """Before attention, after it, before the MLP and after it. Some may be None."""
    linears: Sequence[Sequence[Projection]]
    curve: rows.Curve
    residual_factor: float
    dtype: torch.dtype
    """That of the matmuls."""


def replayed(parts: Parts, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Raises `Unfusable` if attention does more to its input or its result than project them."""
    block = _Block(parts, x, keywords)
    try:
        return _replay(block, x, *block.trained)
    except Unfusable:
        block.modes.rewind()
        raise


def _stand_in(module: nn.Module, **children: Callable[..., Any]) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **children)
    return twin


class _Reached(Exception):
    """With the arguments of a call."""


def _attention_arguments(layer: nn.Module, x: Tensor, keywords: dict[str, Any]) -> Any:
    """What the block's own code would pass on, with None for the input."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(args, kwargs)

    try:
        twin = _stand_in(layer, input_layernorm=lambda _: None, self_attn=stop)
        inspect.unwrap(type(layer).forward)(twin, x, **keywords)
    except _Reached as reached:
        args, kwargs = reached.args
        if args in ((), (None,)) and kwargs.pop("hidden_states", None) is None:
            return kwargs
    raise Unfusable("it calls its attention in another way")


class _Modes:
    """Autocast and the random state, as attention met them in the forward pass."""

    def __init__(self, device: torch.device) -> None:
        kind, is_gpu = device.type, device.type == "cuda"
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._random = (
            torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
        )
        self._state = self._random.get_state()

    def rewind(self) -> None:
        self._random.set_state(self._state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        later = self._random.get_state()
        self.rewind()
        try:
            with torch.autocast(*self._autocast), torch.enable_grad():
                yield
        finally:
            self._random.set_state(later)


def _sliced(gate_up: Sequence[Projection], down: Projection, tokens: int) -> Iterator[Any]:
    """The MLP as a sum of narrower ones, each with its two products."""
    height, inner = down.matrix.shape
    count = min(ceil_div(tokens * inner, _SLICE_VALUES), _MOST_SLICES)
    step, up_from = ceil_div(inner, count * _SLICE_STEP) * _SLICE_STEP, inner * (len(gate_up) == 1)
    for first in range(0, inner, step):
        size = min(step, inner - first)
        gate = Piece(gate_up[0], (first, 0), size, height)
        up = Piece(gate_up[-1], (up_from + first, 0), size, height)
        yield Product([gate, up]), Product([Piece(down, (0, first), height, size)])


class _Block:
    """One call of it. It holds no activation."""

    def __init__(self, parts: Parts, x: Tensor, keywords: dict[str, Any]) -> None:
        qkv, (out,), gate_up, (down,) = parts.linears
        self._parts, self._shape, self.modes = parts, x.shape, _Modes(x.device)
        self._keywords = _attention_arguments(parts.layer, x, keywords)
        self._qkv, self._out = Product([*map(Piece.whole, qkv)]), Product([Piece.whole(out)])
        self._mlp = [*_sliced(gate_up, down, x.numel() // x.shape[-1])]
        self._adapters = Adapters(a for group in parts.linears for p in group for a in p.adapters)
        self.trained = [*dict.fromkeys(self._adapters.matrices)]  # layers may share one

    def _normed(self, x: Tensor, place: int) -> Tensor:
        return cast(rows.normed(x, self._parts.norms[place]), self._parts.dtype)

    def _added(self, x: Tensor, branch: Tensor, place: int) -> Tensor:
        if norm := self._parts.norms[place]:
            branch = rows.normed(cast(branch, x.dtype), norm)
        return torch.add(x, branch, alpha=self._parts.residual_factor)

    def _middle(self, x: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states after attention, and the MLP's input. `branch` may become the first."""
        if self._parts.norms[1] or self._parts.residual_factor != 1 or x.dtype != branch.dtype:
            return (total := self._added(x, branch, 1)), self._normed(total, 2)
        run_step(AddNorm(branch, self._parts.norms[2], normed := torch.empty_like(x), x))
        return branch, normed

    def _branch_gradient(self, grad: Tensor, branch: Tensor | None, place: int) -> Tensor:
        """The inverse of `_added`, which needs the branch only if a norm follows that."""
        if (factor := self._parts.residual_factor) != 1:
            grad = grad * factor
        if branch is not None:
            grad = rows.normed_backward(cast(branch, grad.dtype), self._parts.norms[place], grad)
        return cast(grad, self._parts.dtype)

    def _trunk_gradient(self, grad: Tensor, x: Tensor, normed_grad: Tensor, place: int) -> Tensor:
        norm: Norm = self._parts.norms[place]
        return rows.normed_backward(x, norm, cast(normed_grad, x.dtype)).add_(grad)

    def _attended(self, x: Tensor, qkv: Tensor) -> Tensor:
        """Attention gets `x` for its shape alone, and its projections give what is known."""
        attention: Any = self._parts.layer._modules["self_attn"]
        given, last = x.view(self._shape), list[Tensor]()
        found = qkv.view(*self._shape[:-1], -1).split_with_sizes(self._qkv.heights, -1)

        def giving(result: Tensor) -> Callable[[Tensor], Tensor]:
            def project(x: Tensor) -> Tensor:
                if x is not given:
                    raise Unfusable("its attention changes its input")
                return result

            return project

        def keep(mixed: Tensor) -> Tensor:
            last.append(mixed)
            return mixed

        names = [name for name in _QKV if name in attention._modules]
        twin = _stand_in(
            attention, o_proj=keep, **dict(zip(names, map(giving, found), strict=True))
        )
        if attend(twin, given, **self._keywords)[0] is not last[0]:
            raise Unfusable("its attention changes its result")
        return cast(rows.as_rows(last.pop().contiguous()), self._parts.dtype)

    def _fed(self, normed: Tensor) -> Tensor:
        total: Tensor | None = None
        for first, second in self._mlp:
            gate, up = first.times(normed).chunk(2, 1)
            active = rows.gated(gate, up, self._parts.curve)
            del gate, up
            if total is None:
                total = second.times(active)
            else:
                total.addmm_(active, second.weight(active).t())
        assert total is not None
        return total

    def forward(self, given: Tensor) -> Tensor:
        x = rows.as_rows(given)
        mixed = self._attended(x, self._qkv.times(self._normed(x, 0)))
        x, normed = self._middle(x, self._out.times(mixed))
        del mixed
        return self._added(x, self._fed(normed), 3).view(self._shape).detach()

    def backward(self, x: Tensor, grad: Tensor, needs_input: bool) -> list[Tensor | None]:
        self._adapters.check_unchanged()
        sums, norms = self._zero_gradients(x), self._parts.norms
        qkv = self._qkv.times(self._normed(x, 0)).requires_grad_()
        with self.modes.restored():
            mixed = self._attended(x, qkv)
        branch = self._out.times(mixed)
        grad = self._mlp_gradient(*self._middle(x, branch), grad, sums)
        out_grad = self._branch_gradient(grad, branch if norms[1] else None, 1)
        del branch
        self._out.learn(mixed, out_grad, sums)
        (qkv_grad,) = torch.autograd.grad(mixed, qkv, out_grad @ self._out.weight(out_grad))
        qkv_grad = readable(qkv_grad)
        del mixed, qkv, out_grad
        self._qkv.learn(self._normed(x, 0), qkv_grad, sums)
        if not needs_input:
            return [None, *sums.values()]
        grad = self._trunk_gradient(grad, x, qkv_grad @ self._qkv.weight(qkv_grad), 0)
        return [grad.view(self._shape), *sums.values()]

    def _zero_gradients(self, like: Tensor) -> dict[int, Tensor]:
        sizes = [matrix.numel() for matrix in self.trained]
        flats = like.new_zeros(sum(sizes), dtype=torch.float32).split_with_sizes(sizes)
        return {id(m): flat.view(m.shape) for m, flat in zip(self.trained, flats, strict=True)}

    def _mlp_gradient(
        self, x: Tensor, normed: Tensor, grad: Tensor, sums: dict[int, Tensor]
    ) -> Tensor:
        total = None
        fed = self._fed(normed) if self._parts.norms[3] else None
        fed_grad = self._branch_gradient(grad, fed, 3)
        for first, second in self._mlp:
            active = fed_grad @ second.weight(normed)  # its gradient, until the step below
            both = first.times(normed, weight := first.weight(normed))
            gate, up = both.chunk(2, 1)
            run_step(GateGradient(gate, up, self._parts.curve, active, gate, up, active))
            second.learn(active, fed_grad, sums)
            first.learn(normed, both, sums)
            total = both @ weight if total is None else total.addmm_(both, weight)
            del active, both, gate, up, weight
        assert total is not None
        return self._trunk_gradient(grad, x, total, 2)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, x: Tensor, *_: Tensor) -> Tensor:
        ctx.block = block
        ctx.save_for_backward(x)
        return block.forward(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows.refuse_second_order()
        x, grad = (rows.as_rows(readable(each.detach())) for each in (*ctx.saved_tensors, grad))
        with torch.autocast(x.device.type, enabled=False):
            return None, *ctx.block.backward(x, grad, ctx.needs_input_grad[1])


_replay: Callable[..., Tensor] = quick_apply(_Replay)
