"""Let accelerate offload a layer, whose parameters are not the entries of its state dict."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from kbit._extras import require
from kbit.formats import Format
from kbit.formats.tensor import as_integers, part_names, parts_of
from kbit.layouts import layout_for, read_tensor


class OffloadedParts(Mapping[str, Tensor]):
    """Answers for a layer's parameters, from the state dict that accelerate has put away."""

    def __init__(self, entries: Mapping[str, Tensor], format: Format) -> None:
        self._entries, self._format, self._names = entries, format, part_names(format)
        self._unclaimed: dict[str, Tensor] = {}

    def _read(self) -> list[Tensor]:
        keys = "weight", *layout_for(self._format).keys("weight")
        found = {key: value for key in keys if (value := self._entries.get(key)) is not None}
        return [*map(as_integers, parts_of(read_tensor(found, "weight")))]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            return self._entries[name]
        if not self._unclaimed and (own := self._entries.get(name)) is not None:
            return own  # a hook that was given no state dict keeps the parameters themselves
        if name not in self._unclaimed:  # accelerate asks for each part in turn
            self._unclaimed = dict(zip(self._names, self._read(), strict=True))
        return self._unclaimed.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def offloading_hook(module: nn.Module) -> Any:
    """accelerate's hook that fetches the module's parameters for each call, or None."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((each for each in hooks if getattr(each, "offload", False)), None)


def take_hook(new: nn.Module, old: nn.Module) -> None:
    """Have accelerate place `new` as it does `old`. If offloaded, its weight waits on the CPU."""
    if hook := offloading_hook(old):
        own = {key: value.cpu() for key, value in new.state_dict().items() if not value.is_meta}
        hook = copy.copy(hook)
        hook.weights_map, hook.tied_params_names = ChainMap(own, hook.weights_map), set()
    if hook := hook or vars(old).get("_hf_hook"):
        require("accelerate.hooks").add_hook_to_module(new, hook)
