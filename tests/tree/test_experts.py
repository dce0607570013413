import copy

import pytest
import torch
from support import assert_close, assert_equal, logits, tiny_model
from torch import nn

import kbit
from kbit.kernels import dispatch
from kbit.nn import QuantExperts

KINDS = ["mixtral", "qwen3_moe", "gpt_oss"]


def twins(kind, format, device="cpu"):
    """A quantized model, and the float one with weights that went through the format."""
    model = tiny_model(kind).to(device)
    for parameter in model.parameters():  # so that the experts matter to the output
        parameter.data.normal_(std=0.2) if parameter.dim() == 3 else None
    twin = copy.deepcopy(model)
    for layer in kbit.quantize(model, format, method="rtn").quantized:
        weight = twin.get_parameter(layer.name + ".weight" * ("experts" not in layer.name)).data
        weight = weight.mT if weight.dim() == 3 and kind == "gpt_oss" else weight
        weight.copy_(kbit.quantize_tensor(weight, format).dequantize())
    return model, twin


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "format",
    [kbit.Format("nf4", nested=True), "int8", "affine3", "mxfp4", kbit.Format("int4", 1000)],
    ids=str,
)
def test_all_experts_are_packed_and_match_their_twin(device, kind, format):
    model, twin = twins(kind, format, device)
    assert not [name for name, parameter in model.named_parameters() if parameter.dim() == 3]
    assert_close(logits(model), logits(twin), 1e-4)
    kbit.dequantize(model)
    assert_equal(dict(model.state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("kind", KINDS)
def test_only_experts_in_use_are_multiplied_and_none_is_decoded(kind, monkeypatch):
    model, shapes, plan = twins(kind, "nf4")[0], [], dispatch.plan_linear

    def counting(x, weight, *rest):
        planned = plan(x, weight, *rest)
        return planned._replace(kernel=lambda *a: shapes.append(weight.shape) or planned.kernel(*a))

    with kbit.use_backend("cpu"):
        monkeypatch.setattr(dispatch, "plan_linear", counting)
        monkeypatch.setattr(dispatch, "plan_dequantize", None)
        model.generate(torch.tensor([[5]]), max_new_tokens=1, do_sample=False)
    assert len(shapes) == 2 * (4 + 2 * 2)  # layers, attention, experts in use, matrices in each


def test_gradients_reach_the_embedding(device):
    ids = torch.arange(12, device=device)[None]
    models = twins("mixtral", "nf4", device)
    for model in models:
        model(ids, labels=ids).loss.backward()
    assert_close(*(model.model.embed_tokens.weight.grad for model in models), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_saving_and_loading(tmp_path, kind, format):
    model = twins(kind, format)[0]
    kbit.save(model, tmp_path)
    read = type(model).from_pretrained
    for loaded in kbit.load(tmp_path), kbit.load(tmp_path, tiny_model(kind)), read(tmp_path):
        assert_equal(logits(loaded), logits(model))
    with pytest.raises(kbit.CheckpointError, match="shape"):
        kbit.load(tmp_path, tiny_model(kind, intermediate_size=32, moe_intermediate_size=32))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 32, 64))

    def forward(self, x):
        chosen = self.up[torch.tensor([0, 2, 2])]
        whole = torch.bmm(x, self.up) + x @ self.up + torch.einsum("erk,ekn->ern", x, chosen)
        return whole + x[0] @ self.up[-1] + self.up.transpose(1, 2).sum() / self.up.shape[0]


def test_any_other_use_of_a_stack_is_right():
    model, x = Experts(), torch.randn(3, 5, 32)
    twin = copy.deepcopy(model)
    assert [layer.name for layer in kbit.quantize(model, method="rtn").quantized] == ["up"]
    twin.up.data = kbit.quantize_tensor(twin.up, "nf4").dequantize()
    assert isinstance(model.up, QuantExperts)
    assert_close(copy.deepcopy(model)(x), twin(x))
    with pytest.raises(IndexError):
        model.up[3]


def test_skip_leaves_experts_float():
    report = kbit.quantize(tiny_model("mixtral"), skip="experts")
    assert "model.layers.0.mlp.experts" in [layer.name for layer in report.skipped]
