"""Emulate torchtitan, unchanged, on Llama 3.1 8B, and compare it with its published runs.

`python -m benchmarks.emulated_torchtitan` needs the `frameworks` extra, and no network.
"""

import importlib.util
import json
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers

from shardlab.emulator import emulate
from shardlab.formatting import format_table
from shardlab.hardware import Cluster
from shardlab.hardware.software import Fitted
from shardlab.planner.published import limited_h100s
from shardlab.ranks.script_rank import run_main

# The settings of torchtitan's llama3_8b.toml that change a step, with the benchmarks' batch size.
FLAGS = (
    "--model.name llama3 --model.flavor 8B --training.seq_len 8192 --training.local_batch_size 2 "
    "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op"
)


class Published(NamedTuple):
    gpus: int
    tokens_per_second: int  # per GPU
    reserved_gib: float


# torchtitan's docs/performance.md, Tables 1 and 3: the rows without torch.compile.
RUNS = [Published(8, 5762, 82.4), Published(128, 5605, 67.0)]


def write_inputs(folder: Path) -> list[str]:
    """Write a tiny tokenizer and data set, which change no cost. Return the flags for them."""
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (data := folder / "data").mkdir()
    (data / "train.json").write_text(128 * (json.dumps({"text": 1000 * "word "}) + "\n"))
    return ["--model.hf_assets_path", str(folder), "--training.dataset_path", str(data)]


def emulate_torchtitan(cluster: Cluster, flags: str = FLAGS):
    with tempfile.TemporaryDirectory() as folder:
        argv = ["torchtitan.train", *flags.split(), *write_inputs(Path(folder))]
        argv += ["--job.dump_folder", folder]
        return emulate(run_main, argv, True, cluster=cluster, steps=3, uniform=True)


def main():
    """The runs' H100s were limited to 500 W. Emulate with and without the planner's fit of that."""
    if importlib.util.find_spec("torchtitan") is None:
        print("torchtitan is not installed, and is left out: run `make .venv/frameworks`.")
        return
    rows = [["GPUs", "TFLOP/s", "step", "published", "error", "live GiB", "reserved", "error"]]
    for (gpus, speed, reserved), fit in product(RUNS, [Fitted(limited_peak=1), Fitted()]):
        run = emulate_torchtitan(limited_h100s(gpus, fit))
        seconds, live = run.tokens / gpus / speed, run.peak_bytes / 2**30
        times = f"{run.seconds:.2f} s", f"{seconds:.2f} s", f"{run.seconds / seconds - 1:+.0%}"
        memory = f"{live:.1f}", reserved, f"{live / reserved - 1:+.0%}"
        rows.append([gpus, round(run.cluster.tflops), *times, *memory])
    print(format_table(rows))


if __name__ == "__main__":
    main()
