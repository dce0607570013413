"""Fine-tune a 4-bit model with LoRA on a text file, and merge the adapters.

    python examples/qlora.py TEXT [--model NAME] [--steps N] [--output DIR]

It takes a few minutes on a CPU, and needs transformers and peft. The text is UTF-8.
"""

import argparse
import copy
from pathlib import Path

import peft
import torch
import transformers
from torch import Tensor, nn

import kbit

WINDOW, BATCH = 128, 2


@torch.no_grad()
def loss_on(model: nn.Module, windows: Tensor) -> float:
    losses = [model.eval()(batch, labels=batch).loss * len(batch) for batch in windows.split(BATCH)]
    return float(sum(losses) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, help="for the merged 4-bit model")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    if len(tokens) < 5 * WINDOW:
        parser.error(f"the text needs at least {5 * WINDOW} tokens")
    split = len(tokens) - min(len(tokens) // 5, 16 * WINDOW)
    seen, held_out = tokens[:split].unfold(0, WINDOW, 1), tokens[split:].unfold(0, WINDOW, WINDOW)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model,
        quantization_config=kbit.KbitConfig("nf4"),
        dtype=torch.float32,
        device_map=device,
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    print(f"Held-out loss before: {loss_on(model, held_out):.3f}")

    optimizer = kbit.optim.AdamW8bit(model.train().parameters(), lr=5e-4)
    for step in range(1, options.steps + 1):
        batch = seen[torch.randint(len(seen), (BATCH,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"  step {step}: {loss.item():.3f}")
    print(f"With adapters: {loss_on(model, held_out):.3f}")

    merges = {
        "in float": {},
        "in NF4, stochastically": {"requantize": True},
        "in NF4, from the original": {"requantize": True, "original": options.model},
    }
    for name, how in merges.items():
        merged, report = kbit.merge_lora(copy.deepcopy(model), **how)
        print(f"Merged {name}: {loss_on(merged, held_out):.3f} ({report.survived:.1%} survived)")
    if options.output:
        kbit.save(merged, options.output, tokenizer=tokenizer)


if __name__ == "__main__":
    main()
