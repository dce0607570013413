"""microsoft/resnet-50 in W8A8 by calibration alone, in ONNX Runtime and in PyTorch.

    python benchmarks/qat_resnet.py [--threads N] [--weights int7] [--no-onnx]

It needs scikit-image, for its photographs: some calibrate, and the others measure the error. The
peer is ONNX Runtime's `quantize_static`, in the QDQ form with uint8 activations and int8 weights.
"""

import argparse
import copy
import functools
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import skimage
import torch
import transformers
from onnxruntime import quantization
from PIL import Image
from torch import Tensor, nn

import kbit
from kbit.bench.timing import eager_us

NAME, CPU = "microsoft/resnet-50", torch.device("cpu")
SEEN = "astronaut.png", "coffee.png", "brick.png", "motorcycle_left.png", "coins.png", "ihc.png"
UNSEEN = "chelsea.png", "rocket.jpg", "camera.png", "grass.png", "retina.jpg", "clock_motion.png"


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(NAME)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def photographs(names: tuple[str, ...]) -> Tensor:
    """Each whole, and four of its corners."""
    views = []
    for name in names:
        image = Image.open(Path(skimage.__file__).with_name("data") / name).convert("RGB")
        w, h = (side // 3 for side in image.size)
        views += [
            image,
            *(image.crop((x, y, x + 2 * w, y + 2 * h)) for x in (0, w) for y in (0, h)),
        ]
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(NAME)
    return processor(views, return_tensors="pt").pixel_values


class Batches(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.left = iter(images.split(1))

    def get_next(self) -> dict | None:
        return next(({"x": x.numpy()} for x in self.left), None)


def runner(path: Path, exact: bool = False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0])


def closeness(run, images: Tensor, want: Tensor) -> str:
    got = torch.cat([run(x) for x in images.split(1)])
    error = (got - want).norm() / (want - want.mean(1, True)).norm()
    agreeing = (got.argmax(1) == want.argmax(1)).sum()
    return f"error of the logits {error:.3f}, same top class {agreeing} of {len(want)}"


def milliseconds(runs: dict, x: Tensor, rounds: int) -> dict[str, float]:
    calls = {name: [functools.partial(run, x)] for name, run in runs.items()}
    return {name: round(us / 1e3, 1) for name, us in eager_us(calls, CPU, rounds).items()}


def in_onnx_runtime(plain: nn.Module, frozen: nn.Module, data: list[Tensor], folder: Path) -> None:
    seen, unseen, want = data
    paths = {name: folder / f"{name}.onnx" for name in ("float", "kbit", "tensor", "channel")}
    kbit.export_onnx(frozen, seen[:2], paths["kbit"], input_names=["x"])
    kbit.export_onnx(plain, seen[:2], paths["float"], input_names=["x"])
    quantization.quant_pre_process(
        paths["float"], ready := folder / "ready.onnx", skip_symbolic_shape=True
    )
    for unit in "tensor", "channel":
        options = {
            "per_channel": unit == "channel",
            "activation_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(ready, paths[unit], Batches(seen), **options)
    runs = {name: runner(path) for name, path in paths.items()}
    for name in "kbit", "channel":
        graph = onnx.load(paths[name].with_suffix(".optimized"), "protobuf").graph
        print(f"{name}, optimized graph:", dict(Counter(node.op_type for node in graph.node)))
    print("ONNX Runtime, ms:", milliseconds(runs, unseen[:1], 41))
    for name in "kbit", "tensor", "channel":
        print(f"{name}: {closeness(runs[name], unseen, want)}")
        print(f"{name}, x64quantprecision: {closeness(runner(paths[name], True), unseen, want)}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--no-onnx", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    plain, seen, unseen = Classifier().eval(), photographs(SEEN), photographs(UNSEEN)
    frozen, want = copy.deepcopy(plain), plain(unseen)
    inputs, head = kbit.qat.Scheme("int8", zero_point=True), {"classifier": options.weights}
    print(kbit.qat.prepare(frozen, options.weights, inputs, overrides=head, example=seen[:1]))
    kbit.qat.calibrate(frozen, seen.split(5))
    kbit.qat.freeze(frozen)

    print(f"PyTorch: {closeness(frozen, unseen, want)}")
    for layout in torch.contiguous_format, torch.channels_last:
        runs = {"float": copy.deepcopy(plain).to(memory_format=layout), "kbit": frozen}
        for batch in 1, 8:
            x = unseen[:batch].contiguous(memory_format=layout)
            print(f"PyTorch, {layout}, batch {batch}, ms:", milliseconds(runs, x, 3 + 8 // batch))
    if not options.no_onnx:
        with tempfile.TemporaryDirectory() as folder:
            in_onnx_runtime(plain, frozen, [seen, unseen, want], Path(folder))


if __name__ == "__main__":
    main()
