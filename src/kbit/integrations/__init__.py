"""kbit within other tools."""

from kbit.integrations import huggingface, peft  # noqa: F401 (importing them lists their wrappers)
