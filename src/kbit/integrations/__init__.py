"""kbit within other tools."""

# Importing them lists their wrappers.
from kbit.integrations import checkpointing, huggingface, peft  # noqa: F401
