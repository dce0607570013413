"""Timings of kbit beside dense PyTorch and installed peers, for `kbit bench`."""

__all__: list[str] = []
