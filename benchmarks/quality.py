"""Measure how close quantizers stay to a float model, and store that in results/quality.json.

    python benchmarks/quality.py distill:q4_0 search:bits=3.5 llama.cpp+imatrix:q4_0 [--model NAME]

A run is one of kbit's methods or of quality_peers.py, and a format. Only the decoder's linear
layers are quantized. The texts come from Debian's base-files and fortunes-de, and from Python.
"""

import argparse
import inspect
import json
import resource
from pathlib import Path

import torch
import transformers
from quality_peers import GROUP_SIZE, PEERS, linear_layers

import kbit
from kbit.model.quantization import follow_recipe
from kbit.ptq import evaluation
from kbit.ptq.data import calibration_batches
from kbit.ptq.job import Job
from kbit.ptq.recipe import make_recipe

RESULTS = Path(__file__).parent / "results" / "quality.json"
TEXTS = {
    "prose": lambda: Path("/usr/share/common-licenses/GPL-3").read_text(),
    "code": lambda: inspect.getsource(argparse),
    "German": lambda: Path("/usr/share/games/fortunes/de/anekdoten").read_text().replace("%", ""),
}


def core_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class Shared:
    """What several runs need is made once. Its time counts for each run that uses it."""

    def __init__(self, model, folder):
        self.model, self.folder, self.saved_seconds = model, folder, 0.0
        folder.mkdir(parents=True, exist_ok=True)

    def cached(self, name, make, *args):
        file, cost = self.folder / name, self.folder / f"{name}.seconds"
        if cost.exists():
            self.saved_seconds += float(cost.read_text())
        else:
            start = core_seconds() + self.saved_seconds
            make(self, file, *args)
            cost.write_text(str(core_seconds() + self.saved_seconds - start))
        return file

    def remember(self, name, work):
        return torch.load(self.cached(name, lambda _, file: torch.save(work(), file)))

    def job(self, method):
        def remember(name, work):
            is_shared = name in ("text", "sensitivity")
            return self.remember(f"{name} for {method}", work) if is_shared else work()

        return Job(self.model.device, remember=remember)

    @property
    def tokens(self):
        """The calibration text of `distill`. Peers are not charged for it."""
        if "_tokens" not in vars(self):
            before, names = self.saved_seconds, linear_layers(self.model)
            given = names, recipe_for("distill", "nf4"), self.job("distill")
            with torch.no_grad():
                self._tokens = torch.cat(calibration_batches(self.model, None, *given))
            self.saved_seconds = before
        return self._tokens


def recipe_for(method, format):
    if format.startswith("bits="):
        return make_recipe(None, None, None, method, float(format[5:]), None, ())
    name, _, nested = format.partition(" ")
    size = GROUP_SIZE if name.endswith("-fp16") else None
    skip = ["lm_head", "embed_tokens"] if name.endswith(("_s", "_m", "_l")) else []  # of a mix
    return make_recipe(name, size, bool(nested) or None, method, None, None, skip)


def store(result):
    def key(each):
        return each["model"], each["maker"], each["format"]

    known = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    kept = sorted([each for each in known if key(each) != key(result)] + [result], key=key)
    RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, kept)) + "\n]\n")


@torch.no_grad()
def divergence(model, name, shared):
    """The float model's side is kept on disk."""
    tokenizer = kbit.load_tokenizer(model.name_or_path)
    windows, total = evaluation.make_windows(tokenizer, " ".join(TEXTS[name]().split()), None), 0
    for index, window in enumerate(windows):
        exact = shared.remember(
            f"{name} {index}", lambda w=window: evaluation.log_probabilities(shared.model, w)
        )
        total += evaluation.divergence(exact, evaluation.log_probabilities(model, window)).item()
    return round(total / sum(len(window) - 1 for window in windows), 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", metavar="MAKER:FORMAT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=[*TEXTS])
    parser.add_argument("--cache", type=Path, default=Path("build/quality"))
    parser.add_argument("--keep", action="store_true", help="Save kbit's models in the cache.")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def load():
        read = transformers.AutoModelForCausalLM.from_pretrained
        return read(options.model, dtype=torch.float32).to(device)

    shared = Shared(load(), options.cache / Path(options.model).name)
    for maker, format in (run.split(":") for run in options.runs):
        model, start = load(), core_seconds() + shared.saved_seconds
        if maker in PEERS:
            bits = PEERS[maker](model, format, shared)
        else:
            report = follow_recipe(model, recipe_for(maker, format), None, shared.job(maker), None)
            bits = report.bits_per_weight
            print(report)
        seconds = core_seconds() + shared.saved_seconds - start
        if options.keep and maker not in PEERS:
            kbit.save(model, shared.folder / f"{maker}-{format}")
        result = {"model": options.model, "maker": maker, "format": format, "device": device}
        result |= {"bits": round(bits, 3), "core_seconds": round(seconds)}
        store(result := result | {name: divergence(model, name, shared) for name in options.texts})
        print(result, flush=True)


if __name__ == "__main__":
    main()
