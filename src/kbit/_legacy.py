"""Open the pickles of earlier releases, which name modules and attributes that have moved since."""

import sys
from typing import Any

from kbit._alias import Redirect
from kbit.formats.activations import DEFAULT_THRESHOLD, Activations

_BNB = "int8params linear4bit linear8bit params4bit stable_embedding training"
_BREVITAS = "bit_width composable functions restrictions scaling ste wrappers"
_MODULES = {
    **{f"nn.{name}": f"nn.bnb.{name}" for name in _BNB.split()},
    **{f"qat.{name}": f"qat.brevitas.{name}" for name in _BREVITAS.split()},
    "nn.embedding_bits": "nn.bnb.embedding",
    "nn.sharding": "nn.bnb.shardable",
    "model.layers": "tree.layers",
    "model.report": "ptq.report",
    "integrations.transformers": "checkpoint.quantizer",
}
_CLASSES = {
    ("formats.tensor", "Layout"): "TensorSpec",
    ("ops.int8_linear", "Recipe"): "Int8Recipe",
    ("qat.report", "Report"): "QatReport",
}


class _OldNames(Redirect):
    def _target(self, name: str) -> str | None:
        new = name.startswith("kbit.") and _MODULES.get(name.removeprefix("kbit."))
        return f"kbit.{new}" if new else None


def answer_to_old_names() -> None:
    sys.meta_path.append(_OldNames())
    for (module, old), new in _CLASSES.items():
        names = vars(sys.modules[f"kbit.{module}"])
        names[old] = names[new]


def upgraded_layer(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of one of kbit's own layers, as they are now."""
    if "_layout" not in state:
        return state
    state = dict(state)
    threshold = state.pop("threshold", DEFAULT_THRESHOLD)
    spec = state["_spec"] = state.pop("_layout")
    grid, dynamic = state.pop("_input_grid", None), spec.format._parts.activations
    return state | {"_activations": Activations(grid, dynamic, threshold)}
