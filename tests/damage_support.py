"""Ways to damage saved state. A claimed size is so large that trying to allocate it fails."""

import json

import torch

HUGE = 2**50
ODD_VALUES = [None, True, -1, 0, 3, 0.5, HUGE, 2**70, 10**400, float("nan"), "", "\x1b[2J", [], {}]
ODD_SHAPES = [[HUGE], [HUGE, 0], [HUGE, HUGE, 0], [1] * 100, [-1, -1], [[1]], [8.0, 64]]


def as_bytes(text):
    return torch.tensor([*text.encode()], dtype=torch.uint8)


def storable_tensors(tensor):
    """Stand-ins for `tensor` that a safetensors file can hold."""
    flat = tensor.reshape(-1)
    yield from (flat[:0], flat[1:], flat.repeat(2), flat[None, :, None], flat.new_zeros(()))
    yield flat.new_empty(HUGE, 0)
    for dtype in (torch.bool, torch.int8, torch.int32, torch.float64, torch.float8_e4m3fn):
        yield tensor.to(dtype)
    yield torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 127)
    yield torch.full_like(tensor, -100 if tensor.is_signed() else 0)


def other_values(tensor):
    """Those that only `torch.load` can give."""
    yield from (None, "text", 3, [1], tensor.to("meta"), tensor.to(torch.complex64))
    yield from (tensor.new_zeros(1).expand(HUGE), tensor.reshape(-1).to_sparse())


def headers(tensor):
    header = json.loads(bytes(tensor.tolist()))
    for name in header:
        yield as_bytes(json.dumps({key: header[key] for key in header if key != name}))
        for value in ODD_VALUES + (ODD_SHAPES if name == "shape" else []):
            yield as_bytes(json.dumps(header | {name: value}))
    yield from map(as_bytes, ("[" * 4000, "1" * 4000, " " * 5000 + json.dumps(header), "null"))


def damaged(entries, storable=False):
    """Each of the entries in turn left out or replaced, with a label that says how."""
    for key, value in entries.items():
        yield f"no {key}", {name: entries[name] for name in entries if name != key}
        if not isinstance(value, torch.Tensor):
            others = [*ODD_VALUES, torch.ones(2)]
        else:
            others = [*storable_tensors(value), *(() if storable else other_values(value))]
            others += headers(value) if "quant_state" in key or key == "_layout" else ()
        for index, other in enumerate(others):
            yield f"{key}, stand-in {index}", entries | {key: other}


def flipped(content, rng, span):
    """`content` with a few of its first `span` bytes changed, mostly to what JSON is made of."""
    changed = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        changed[rng.randrange(span)] = rng.choice(b'0123456789-e.,:"[]{}\x00\x1b\xff')
    return bytes(changed)


def snapshot(module):
    """Its classes and the bytes of its state, in a form that `==` compares."""
    return [type(each) for each in module.modules()], {
        key: value.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
        for key, value in module.state_dict().items()
    }
