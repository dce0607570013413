"""An optimized model under DDP and FSDP2, against an ordinary one in one process."""

import pytest
import torch
from distributed_support import own_rows, whole
from fused_support import decoder
from support import assert_close
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training_support import adapted, examples, gradients, nodes, pair

import kbit


@pytest.mark.parametrize("head", ["float", "nf4", "trained"])
@pytest.mark.parametrize("engine", ["fsdp", "ddp", "ddp, finding unused"])
def test_gradients_and_logits(mesh, device, engine, head):
    model = decoder(format=None, device=device)
    kbit.quantize(model, method="rtn", head="nf4" if head == "nf4" else None)
    model.gradient_checkpointing_enable()
    fast, plain = pair(adapted(model, modules_to_save=["lm_head"] * (head == "trained")))
    wrapped = fast
    if engine == "fsdp":
        kbit.make_shardable(fast)
        for module in (*fast.get_base_model().model.layers, fast):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    else:
        wrapped = DistributedDataParallel(fast, find_unused_parameters=engine != "ddp")
    ids = examples(device, rows=12)["input_ids"]
    for share in 0, 0.1:  # of a loss of the caller's own
        outputs = []
        for each, rows in (wrapped, own_rows(ids)), (plain, ids):
            outputs.append(output := each(input_ids=rows, labels=rows, use_cache=False))
            (output.loss + (share and share * output.logits.square().mean())).backward()
        is_whole = device.type == "cuda" and engine != "fsdp"
        assert {"_Replay" if is_whole else "_Project", "_Summed"} <= {*nodes(outputs[0].loss)}
        with torch.no_grad():
            assert_close(outputs[0].logits.clone(), own_rows(outputs[1].logits), 1e-4)
        got, want = whole(gradients(fast)), gradients(plain)
        assert got.keys() == want.keys()
        for name, grad in want.items():
            assert_close(got[name], grad, 1e-4)
