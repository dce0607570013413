from pathlib import Path

import pytest
import torch
from gguf_support import sentencepiece_tokenizer
from support import run_python, tiny_model

import kbit
from kbit.checkpoint import hub
from kbit.ptq import evaluation
from kbit.ptq.text import read_text


def test_measures_agree_with_transformers_and_pytorch():
    before, after, ids = tiny_model(), tiny_model(), torch.randint(300, (1, 40))
    quality = evaluation.compare(before, after, [ids[0]], lambda: None)
    p, q = (model(ids, labels=ids) for model in (before, after))
    log_p, log_q = (output.logits[0, :-1].log_softmax(-1) for output in (p, q))
    kl = torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    wanted = [x.item() for x in (p.loss.exp(), q.loss.exp(), kl)]
    assert quality[:3] == pytest.approx(wanted, rel=1e-4)


def test_each_window_starts_as_the_tokenizer_starts_a_text():
    tokenizer, text = sentencepiece_tokenizer(), "Hello, world! " * 9
    windows = evaluation.make_windows(tokenizer, text, 8)
    assert {window[0].item() for window in windows} == {tokenizer.bos_token_id}
    assert max(map(len, windows)) == 8
    assert torch.cat([window[1:] for window in windows]).tolist() == tokenizer(text).input_ids[1:]


@pytest.mark.hub
@pytest.mark.thorough
def test_smollm2_is_as_good_as_with_bitsandbytes():
    """One test for all cases, so that the float model reads the text once."""
    licence = Path("/usr/share/common-licenses/GPL-3")
    if not licence.exists():
        pytest.skip("needs Debian's copy of the GPL")
    try:
        folder = hub.locate("HuggingFaceTB/SmolLM2-135M")
    except FileNotFoundError as error:
        pytest.skip(str(error))
    cases = ("nf4", "rtn"), ("nf4", "search"), ("int8", "rtn")
    original, *models = (kbit.load(folder, dtype=torch.float32) for _ in range(1 + len(cases)))
    for model, (format, method) in zip(models, cases, strict=True):
        kbit.quantize(model, format, method=method)
    windows = evaluation.make_windows(hub.read_tokenizer(folder), read_text(licence), None)
    totals = torch.zeros(len(cases))
    with torch.inference_mode():
        for window in windows:
            p = evaluation.log_probabilities(original, window)
            for i, model in enumerate(models):
                totals[i] += evaluation.divergence(p, evaluation.log_probabilities(model, window))
    nearest, searched, int8 = (totals / sum(len(window) - 1 for window in windows)).tolist()
    assert 0.2087 < nearest <= 0.2173
    assert 0 < searched <= 0.16
    assert 0 < int8 <= 0.017


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_quantizing_from_disk_never_holds_the_float_model(tmp_path):
    model = tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    model.save_pretrained(tmp_path / "big")  # 270 MB, of which the codes take 38
    tiny_model().save_pretrained(tmp_path / "small")
    code = """
import re, sys, kbit
from pathlib import Path
from kbit.model import streaming
from kbit.ptq.job import Job
from kbit.ptq.recipe import make_recipe
recipe = make_recipe("nf4", None, None, "search", None, None, ())
def peak(name):
    model = kbit.checkpoint.pretrained.open_float_model(Path(sys.argv[1], name))
    streaming.quantize_and_release(model, recipe, None, Job(), lambda *_: None)
    kbit.save(model, Path(sys.argv[1], name + "-nf4"))
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
print(-peak("small") + peak("big"))
"""
    assert int(run_python("-c", code, tmp_path)) * 1024 < 100e6
