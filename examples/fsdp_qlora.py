"""QLoRA under FSDP2: the NF4 weights, their scales, the adapters and 8-bit state are all sharded.

    torchrun --standalone --nproc-per-node N examples/fsdp_qlora.py [--steps N] [--checkpoint DIR]

A small random Llama learns the bytes of this file, on NCCL if there is a GPU and otherwise on gloo.
Run it again with the same folder, and any number of processes, to train on. It needs transformers
and peft.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import kbit

WINDOW, BATCH = 32, 8


def build(mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)  # each rank keeps its shard of the same model
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    llama = transformers.LlamaForCausalLM(config)
    kbit.quantize(llama, kbit.Format("nf4", nested=True))
    model = peft.get_peft_model(llama, peft.LoraConfig(r=32, target_modules="all-linear"))

    kbit.make_shardable(model)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*llama.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, object]:
    names = "model_state_dict", "optim_state_dict"
    return dict(zip(names, get_state_dict(model, optimizer), strict=True))


def batch_for(step: int, windows: Tensor) -> Tensor:
    """This rank's share of a batch that the step decides, rounded up to equal shares."""
    size, generator = dist.get_world_size(), torch.Generator().manual_seed(step)
    starts = torch.randint(len(windows), (size * -(-BATCH // size),), generator=generator)
    return windows[starts[dist.get_rank() :: size]]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save in")
    parser.add_argument("--cpu", action="store_true", help="use gloo even if there is a GPU")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.cpu:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model = build(init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = kbit.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    shards = [t for t in model.state_dict().values() if hasattr(t, "to_local")]
    held, total = sum(t.to_local().nbytes for t in shards), sum(t.nbytes for t in shards)
    say(f"{dist.get_backend()}: rank 0 of {dist.get_world_size()} holds {held} of {total} bytes")

    # A checkpoint's metadata is written last, so one that was cut short is passed over.
    saved = options.checkpoint.glob("*/.metadata") if options.checkpoint else ()
    if done := max((int(path.parent.name) for path in saved), default=0):
        dcp.load(state := state_of(model, optimizer), checkpoint_id=options.checkpoint / str(done))
        set_state_dict(model, optimizer, **state)
        say(f"resumed after step {done}")

    windows = torch.tensor([*Path(__file__).read_bytes()], device=device).unfold(0, WINDOW, 1)
    last = done + options.steps
    for step in range(done + 1, last + 1):
        batch = batch_for(step, windows)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (done + 1, last) or step % 5 == 0:
            dist.all_reduce(mean := loss.detach() / dist.get_world_size())
            say(f"step {step}: loss {mean:.3f}")

    if options.checkpoint:
        dcp.save(state_of(model, optimizer), checkpoint_id=options.checkpoint / str(last))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
