"""Fine-tune a GGUF file on a text with QLoRA, and write a new one for llama.cpp.

    python examples/tune_for_llama_cpp.py MODEL TEXT OUTPUT.gguf [--steps N]

MODEL is a GGUF file, or one on the Hub such as `org/repo-GGUF:Q4_K_M`. The text is UTF-8. It needs
the extra `peft`.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import kbit

WINDOW = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    if options.output.suffix != ".gguf" or not options.output.parent.is_dir():
        parser.error("the output must be a .gguf file in a folder that exists")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    tokenizer = kbit.load_tokenizer(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 5 * WINDOW:
        parser.error(f"the text needs at least {5 * WINDOW} tokens")
    windows = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, WINDOW, WINDOW)]
    count = min(len(windows) // 5, 16)

    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    model = kbit.load(options.model, device="cuda" if on_gpu else "cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    print(kbit.optimize(model))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_checkpointing=on_gpu,
            label_names=["labels"],
            save_strategy="no",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=windows[:-count],
            eval_dataset=windows[-count:],
            optimizer_cls_and_kwargs=(kbit.optim.AdamW8bit, {"lr": 5e-4}),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        trainer.model, report = kbit.merge_lora(model, requantize=True)
        merged = trainer.evaluate()["eval_loss"]
    print(f"Held-out loss: {before:.3f} before, {after:.3f} with adapters, {merged:.3f} merged")
    print(f"{report.survived:.1%} of the update survived the merge")

    kbit.save(trainer.model, options.output, tokenizer=tokenizer)
    print("Run it with:", shlex.join(["llama-cli", "-m", str(options.output)]))


if __name__ == "__main__":
    main()
