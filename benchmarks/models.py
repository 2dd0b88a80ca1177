"""Validates three pretrained models, which it downloads, and gives each one's cost in forward passes.

    python benchmarks/models.py resnet-50 | distilgpt2 | minilm [--save PAGE.html]

Times are CPU times on one thread. ResNet-50's targets are 1,000 forward passes and 4 GB.
"""

import argparse
import resource
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import notebook_harness as nh

SENTENCES = ["Which layer goes wrong when the model is compiled, or exported?", "The deepest one that fails."]


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def torch_model(name: str) -> tuple[Any, dict[str, Any], Callable[[], object]]:
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name == "resnet-50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
        inputs = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    return model, inputs, torch.no_grad()(lambda: model(**inputs))


def onnx_model() -> str:
    import onnx  # noqa: F401  (as with torch, its import is not timed)
    import onnxruntime  # noqa: F401
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("resnet-50", "distilgpt2", "minilm"))
    parser.add_argument("--save", help="where to save the report")
    options = parser.parse_args()
    model, inputs, forward = (onnx_model(), None, None) if options.model == "minilm" else torch_model(options.model)
    passes = [cpu_seconds(forward) for _ in range(6)][1:] if forward else []
    start = time.process_time()
    report = nh.validate_model(model, inputs)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(report)
    print(dict(Counter(str(result.status) for part in report.summary.parts for result in part.results)))
    print(f"{len(report.summary.parts) - 1} layers, {seconds:.1f} s, peak memory {peak:.2f} GB")
    if forward:
        one = statistics.median(passes + [cpu_seconds(forward) for _ in range(5)])
        print(f"one forward pass takes {one * 1e3:.0f} ms, so that is {seconds / one:.0f} passes")
    if options.save:
        report.save(options.save)


if __name__ == "__main__":
    main()
