"""AutoRound's checkpoints, whose tensors are those of GPTQ or AWQ."""

from kbit.layouts.awq import Awq
from kbit.layouts.foreign import Reader, Settings
from kbit.layouts.gptq import Gptq, Variants

_GPTQ_VERSIONS = {"auto_round:auto_gptq": 1, "auto_round:gptqmodel": 2, "auto_round": 2}
_AWQ = "auto_round:auto_awq"


def reader_of(settings: Settings) -> Reader:
    settings.forbid("rotation_config", "hadamard_config")
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    packing = settings.choice("packing_format", (*_GPTQ_VERSIONS, _AWQ))
    variants = Variants.of(settings, "extra_config", settings.choice("sym", (True, False), True))
    return Awq(variants) if packing == _AWQ else Gptq(variants, _GPTQ_VERSIONS[packing])
