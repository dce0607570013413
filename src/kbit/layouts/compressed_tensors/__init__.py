"""The compressed-tensors layout, which llm-compressor writes and vLLM runs."""
