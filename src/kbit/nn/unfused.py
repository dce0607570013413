"""PyTorch's attention and recurrent layers, with each matrix in a linear layer of its own.

Those can then be quantized, trained, packed and exported like any others.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

Layer = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]


def _linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(1, 1, device="meta")
    layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
    layer.out_features, layer.in_features = weight.shape
    return layer


def _check_shape(name: str, mask: Tensor, *shape: int) -> None:
    if mask.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}, and not {shape}")


class _Unfused(nn.Module):
    def _moves(self) -> dict[str, list[str]]:
        """For each of the fused layer's parameters, the new ones that it is cut into."""
        raise NotImplementedError

    def _take_over(self) -> None:
        """Rearrange a fused layer, whose class has just become this one."""
        found: dict[str, nn.Parameter] = {}
        for old, names in self._moves().items():
            if (whole := self._parameters.pop(old, None)) is not None:
                pieces = whole.detach().chunk(len(names))
                cut = (nn.Parameter(piece.clone(), whole.requires_grad) for piece in pieces)
                found |= dict(zip(names, cut if len(names) > 1 else [whole], strict=True))
        for layer in [name.removesuffix(".weight") for name in found if name.endswith(".weight")]:
            setattr(self, layer, _linear(found[f"{layer}.weight"], found.get(f"{layer}.bias")))
        self.train(self.training)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """It takes the fused layer's state dict too."""
        for old, names in self._moves().items():
            if isinstance(state_dict.get(prefix + old), Tensor):
                pieces = state_dict.pop(prefix + old).tensor_split(len(names))
                state_dict.update({prefix + n: p for n, p in zip(names, pieces, strict=True)})
        super()._load_from_state_dict(state_dict, prefix, *args)


class UnfusedAttention(_Unfused, nn.MultiheadAttention):
    """With the layers `q_proj`, `k_proj`, `v_proj` and `out_proj`."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    in_proj_weight = in_proj_bias = None  # type: ignore[assignment]

    def _moves(self) -> dict[str, list[str]]:
        joined = {f"in_proj_{p}": [f"{x}_proj.{p}" for x in "qkv"] for p in ("weight", "bias")}
        return joined | {f"{x}_proj_weight": [f"{x}_proj.weight"] for x in "qkv"}

    def _take_over(self) -> None:
        output = self._modules.pop("out_proj")
        super()._take_over()
        self.out_proj = _linear(output.weight, output.bias).train(self.training)  # type: ignore[arg-type, assignment, union-attr]
        self._qkv_same_embed_dim = False  # or an encoder layer would look for `in_proj_weight`

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
        is_lone = query.dim() == 2
        inputs = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        q, k, v = (
            x[None] if is_lone else x if self.batch_first else x.transpose(0, 1) for x in inputs
        )
        if not q.shape[0] == k.shape[0] == v.shape[0]:
            raise RuntimeError("the query, key and value must have the same batch size")
        padding = key_padding_mask
        padding = padding[None] if is_lone and padding is not None else padding
        mask = self._mask(attn_mask, padding, q, k.shape[1])
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        extras += [(k.new_zeros(1, 1, self.embed_dim),) * 2] if self.add_zero_attn else []
        for extra in extras:
            pairs = zip((k, v), extra, strict=True)
            k, v = (torch.cat([x, more.expand(x.shape[0], 1, -1)], 1) for x, more in pairs)  # type: ignore[union-attr]
            mask = None if mask is None else F.pad(mask, (0, 1))
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = F.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout, dropout > 0
            )
            y, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        y = torch.cat(y.unbind(1), -1)
        if is_lone:
            return self.out_proj(y[0]), None if weights is None else weights[0]
        return self.out_proj(y if self.batch_first else y.transpose(0, 1)), weights

    def _mask(
        self, pairs: Tensor | None, padding: Tensor | None, q: Tensor, keys: int
    ) -> Tensor | None:
        """What is added to scores of shape (batch, heads, queries, keys)."""
        batch, queries, masks = *q.shape[:2], []
        if pairs is not None:
            heads = [] if pairs.dim() == 2 else [batch * self.num_heads]
            _check_shape("attn_mask", pairs, *heads, queries, keys)
            masks.append(pairs.reshape(batch, self.num_heads, queries, keys) if heads else pairs)
        if padding is not None:
            _check_shape("key_padding_mask", padding, batch, keys)
            masks.append(padding[:, None, None])
        terms = (
            mask.to(q.dtype)
            if mask.is_floating_point()
            else q.new_zeros(()).masked_fill(mask, -math.inf)
            for mask in masks
        )
        return functools.reduce(torch.add, terms) if masks else None


class _UnfusedRecurrent(_Unfused, nn.RNNBase):
    """`weight_ih_l0` and `bias_ih_l0` are in the layer `ih_l0`, and so on. It loops in Python."""

    def _suffixes(self, depth: int) -> list[str]:
        return [f"_l{depth}", f"_l{depth}_reverse"][: 1 + self.bidirectional]

    def _moves(self) -> dict[str, list[str]]:
        suffixes = [suffix for depth in range(self.num_layers) for suffix in self._suffixes(depth)]
        layers = [kind + suffix for suffix in suffixes for kind in ("ih", "hh", "hr")]
        return {f"{p}_{layer}": [f"{layer}.{p}"] for layer in layers for p in ("weight", "bias")}

    def _take_over(self) -> None:
        super()._take_over()
        lists = "_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"
        vars(self).update({name: [] for name in lists})

    def flatten_parameters(self) -> None:
        """cuDNN has no part here."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"_flat_weight_refs": []})  # the next copy needs it

    def _cell(self, gates: Tensor, recurrent: Tensor, state: State) -> State:
        raise NotImplementedError

    def _widths(self) -> list[int]:
        """Of the tensors of the state."""
        raise NotImplementedError

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        is_packed = isinstance(input, PackedSequence)
        if not is_packed and input.dim() not in (2, 3):
            raise ValueError(f"the input must have 2 or 3 dimensions, not {input.dim()}")
        is_lone = not is_packed and input.dim() == 2
        if is_packed:
            x, sizes = input.data, input.batch_sizes.tolist()
        else:
            x = input[:, None] if is_lone else input.transpose(0, 1) if self.batch_first else input
            sizes = None
        batch = sizes[0] if sizes else x.shape[1]
        shapes = [(self.num_layers * (1 + self.bidirectional), batch, n) for n in self._widths()]
        if hx is None:
            start = [x.new_zeros(shape) for shape in shapes]
        else:
            given = hx if isinstance(hx, tuple | list) else [hx]
            start = [part[:, None] if is_lone else part for part in given]
            if (found := [tuple(part.shape) for part in start]) != shapes:
                raise RuntimeError(f"the hidden state has shapes {found}, and not {shapes}")
            if is_packed and input.sorted_indices is not None:
                start = [part[:, input.sorted_indices] for part in start]

        x, end = self._layers(x, sizes, zip(*(part.unbind() for part in start), strict=True))
        if is_packed:
            x, order = PackedSequence(x, *input[1:]), input.unsorted_indices
            end = end if order is None else tuple(part[:, order] for part in end)
        elif is_lone:
            x, end = x[:, 0], tuple(part[:, 0] for part in end)
        elif self.batch_first:
            x = x.transpose(0, 1)
        return x, end if len(end) > 1 else end[0]

    def _layers(
        self, x: Tensor, sizes: list[int] | None, starts: Iterator[State]
    ) -> tuple[Tensor, State]:
        ends: list[State] = []
        for depth in range(self.num_layers):
            x = F.dropout(x, self.dropout) if depth and self.training else x
            runs = [self._run(suffix, x, sizes, next(starts)) for suffix in self._suffixes(depth)]
            x = torch.cat([y for y, _ in runs], -1)
            ends += (end for _, end in runs)
        return x, tuple(map(torch.stack, zip(*ends, strict=True)))

    def _run(
        self, suffix: str, x: Tensor, sizes: list[int] | None, state: State
    ) -> tuple[Tensor, State]:
        """One direction. Packed sequences that are absent from a step keep their state."""
        gates, order = getattr(self, "ih" + suffix)(x), -1 if suffix.endswith("reverse") else 1
        recur, project = (_for_many_calls(self._modules.get(k + suffix)) for k in ("hh", "hr"))
        outputs = []
        for step in (gates.split(sizes) if sizes else gates.unbind())[::order]:
            present = tuple(part[: len(step)] for part in state) if sizes else state
            hidden, *rest = self._cell(step, recur(present[0]), present)
            outputs.append(hidden := project(hidden))
            pairs = zip((hidden, *rest), state, strict=True)
            state = tuple(torch.cat([new, old[len(new) :]]) if sizes else new for new, old in pairs)
        return (torch.cat if sizes else torch.stack)(outputs[::order]), state


def _for_many_calls(layer: Any) -> Layer:
    """A layer that trains through quantization need round its weight only once."""
    if layer is None:
        return lambda x: x
    call: Layer = layer._with_fixed_weight() if hasattr(layer, "_with_fixed_weight") else layer
    return call


class UnfusedLSTM(_UnfusedRecurrent, nn.LSTM):
    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size]

    def _cell(self, gates: Tensor, recurrent: Tensor, state: State) -> State:
        admit, keep, candidate, emit = (gates + recurrent).chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell


class UnfusedGRU(_UnfusedRecurrent, nn.GRU):
    def _widths(self) -> list[int]:
        return [self.hidden_size]

    def _cell(self, gates: Tensor, recurrent: Tensor, state: State) -> State:
        new, old = gates.chunk(3, -1), recurrent.chunk(3, -1)
        reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        candidate = (new[2] + reset * old[2]).tanh()
        return (candidate + keep * (state[0] - candidate),)


UNFUSED: dict[type, type[_Unfused]] = {
    nn.MultiheadAttention: UnfusedAttention,
    nn.LSTM: UnfusedLSTM,
    nn.GRU: UnfusedGRU,
}


def unfuse(layer: Any) -> None:
    """In place. The layer computes what it did, and keeps its hooks."""
    layer.__class__ = UNFUSED[type(layer)]
    layer._take_over()
