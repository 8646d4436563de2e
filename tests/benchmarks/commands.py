"""Whole commands as a user types them, start-up included, on a small input and a large one."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from host_memory import get_peak_host_bytes

MODEL = "cifar10-nu-0.50-beta3"
FEW_SAMPLES = "-n 20 --n0 5 --classes 10"
LARGE_IMAGE_OPTIONS = "--gaussian 0.25 -n 1 --n0 1 --classes 10 --images 2000 --data large.npz"
COMMANDS = {
    "--help": "--help",
    "report, a log of 10,000 rows": "report 10000.tsv",
    "report, 1,000,000 rows": "report 1000000.tsv",
    "report, with a plot": "report 10000.tsv --plot curves.pdf",
    "certify 10 of 100 image files": f"certify {MODEL} --data few --images 10 {FEW_SAMPLES}",
    "certify 10 of 20,000 image files": f"certify {MODEL} --data many --images 10 {FEW_SAMPLES}",
    "the same again, from the store": f"certify {MODEL} --data many --images 10 {FEW_SAMPLES}",
    "certify 10 of 20,000 in parquet": f"certify {MODEL} --data many.parquet --images 10 {FEW_SAMPLES}",
    "certify 2,000 images of 224 × 224, one sample each": f"certify pooled:net {LARGE_IMAGE_OPTIONS}",
    "certify in two shards": f"certify {MODEL} --data few --shards 2 {FEW_SAMPLES}",
    "predict 100 images": f"predict {MODEL} --data few -n 20",
    "train, quick": "train --profile quick",
    "train one step on 20,000 in parquet": "train --profile quick --data hub --steps 1",
    "another seed, from the decoded images": "train --profile quick --data hub --steps 1 --seed 1",
    "abstain, own encoder on the digits": "abstain --encoder torch.nn:Flatten --data digits",
    "rerun Table 1 at two σ, quick, two jobs": "rerun smoothing/table_1 profile=quick sigma_n=0.25,0.4 --jobs 2",
    "reproduce --dry-run": "reproduce --dry-run",
}


def write_logs(directory, rng):
    for row_count in (10_000, 1_000_000):
        radii = rng.random(row_count).tolist()
        lines = (f"{index}\t{index % 10}\t{index % 7}\t{radius:.3}\t1\t15.2\n" for index, radius in enumerate(radii))
        (directory / f"{row_count}.tsv").write_text("idx\tlabel\tpredict\tradius\tcorrect\ttime\n" + "".join(lines))


def write_inputs(directory):
    """Write the logs, data sets and model file that `COMMANDS` read."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    rng = np.random.default_rng(0)
    write_logs(directory, rng)
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(buffer, "png")
    png_bytes = buffer.getvalue()
    for name, image_count in (("few", 100), ("many", 20_000)):
        for index in range(image_count):
            path = directory / f"{name}/{index % 10}/{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png_bytes)
    table = pa.table({"image": [{"bytes": png_bytes}] * 20_000, "label": np.arange(20_000) % 10})
    pq.write_table(table, directory / "many.parquet", use_dictionary=False)
    (directory / "hub").mkdir()
    pq.write_table(table, directory / "hub/train.parquet", use_dictionary=False)
    np.savez(directory / "large.npz", x=np.broadcast_to(np.uint8(7), (2000, 224, 224, 3)), y=np.arange(2000) % 10)
    model_source = "nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))"
    (directory / "pooled.py").write_text(f"from torch import nn\ndef net():\n    return {model_source}\n")


def time_command(command, directory):
    """Run `paperlib command` in `directory`, and return its time and peak memory."""
    arguments = [Path(sys.executable).with_name("paperlib"), *command.split()]
    environment = os.environ | {"PAPERLIB_HOME": str(directory / "home")}
    log_path = directory / "log"
    with log_path.open("w") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, cwd=directory, env=environment)
        _, exit_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if exit_status:
        sys.exit(log_path.read_text())
    return {"seconds": seconds, "peak_gb": get_peak_host_bytes(usage) / 1e9}


def time_commands():
    """Return the result of each of `COMMANDS`, by title."""
    with tempfile.TemporaryDirectory() as directory:
        # A child's peak memory includes its parent's, so another process writes the inputs.
        subprocess.run([sys.executable, __file__, directory], check=True)
        return {title: time_command(command, Path(directory)) for title, command in COMMANDS.items()}


if __name__ == "__main__":
    if sys.argv[1:]:
        write_inputs(Path(sys.argv[1]))
    else:
        print(json.dumps(time_commands()))
