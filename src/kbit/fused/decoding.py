"""From a token to the next one's logits, through a stack."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kbit.fused import cache as caches
from kbit.fused.probing import Ends
from kbit.fused.stack import Blueprint, Stack
from kbit.fused.state import borrowed_stack
from kbit.fused.structure import Decoder

_LONG = 2048  # tokens in the cache, from which a GPU's attention is tuned for bandwidth
_LEAST_ROOM = 256  # tokens. The cache grows by this or by an eighth, whichever is more


class Decoding:
    """It continues a prefilled cache by up to `most` tokens, the first of which has `positions`."""

    def __init__(
        self, decoder: Decoder, ends: Ends, cache: Any, mask: Any, positions: Tensor, most: int
    ) -> None:
        self._decoder, self._ends, self._cache, self._mask = decoder, ends, cache, mask
        self._positions, self._most, self._start = positions, most, int(cache.get_seq_length())
        self.kept = 0
        """How many of the tokens that were fed are to stay in the cache."""
        self._fed = self._room_begin = self._room_end = 0

    @contextlib.contextmanager
    def running(self, model: Any, blueprint: Blueprint) -> Iterator[None]:
        self._like, self._windows = (
            blueprint.norm.weight,
            [b.traits.window for b in blueprint.blocks],
        )
        self._repeats = 1 + blueprint.blocks[0].traits.repeats_rotary
        sizes = tuple(each.shape[-1] for each in self._rotaries(1))
        self._model, self._blueprint = model, blueprint._replace(rotary_sizes=sizes)
        with contextlib.ExitStack() as self._loan:
            self._borrow(self._start >= _LONG)
            try:
                yield
            finally:
                caches.give_back(self._cache, self._stack.slots, self._start + self.kept)

    def _borrow(self, is_long: bool) -> None:
        blueprint = self._blueprint._replace(is_long=is_long)
        self._stack: Stack = self._loan.enter_context(borrowed_stack(self._model, blueprint))

    def _rotaries(self, count: int) -> list[Tensor]:
        """The model's own cosines and sines for the next tokens, as (count, rows, 2, size)."""
        positions = self._positions + torch.arange(self._fed, self._fed + count).to(self._positions)
        embed = self._decoder.body.rotary_emb
        pairs = (embed(self._like, positions, *args, **more) for args, more in self._ends.rotaries)
        return [torch.stack(pair, 2).tile(self._repeats).transpose(0, 1) for pair in pairs]

    def _make_room(self) -> None:
        length = self._start + self._fed
        room = max(min(self._most - self._fed, max(_LEAST_ROOM, length // 8)), 1)
        caches.give_back(self._cache, self._stack.slots, length)
        if length >= _LONG and not self._stack.slots.is_long:
            self._borrow(is_long=True)
        caches.lend(self._cache, self._mask, self._windows, room, self._stack.slots)
        self._turns = self._rotaries(room)
        self._room_begin, self._room_end = self._fed, self._fed + room

    def logits(self, tokens: Tensor) -> Tensor:
        """Nothing here waits for a GPU, except when the cache grows."""
        if self._fed == self._room_end:
            self._make_room()
        stack, ends, head = self._stack, self._ends, self._decoder.head
        assert head is not None
        embedded = self._decoder.body.embed_tokens(tokens[:, None].to(self._like.device))
        torch.mul(embedded[:, 0], ends.embedding_factor, out=stack.hidden)
        for rotary, turns in zip(stack.rotaries, self._turns, strict=True):
            rotary.copy_(turns[self._fed - self._room_begin])
        logits: Tensor = head(stack.run()[:, None])[:, 0]
        self._fed += 1
        if ends.logit_cap:
            return (logits / ends.logit_cap).tanh() * ends.logit_cap
        return logits if ends.logit_factor == 1 else logits * ends.logit_factor
