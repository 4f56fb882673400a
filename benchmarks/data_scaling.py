"""Time and memory of each data option, with an empty cache and again: python benchmarks/data_scaling.py

Each case runs in a fresh process, which opens the training and validation splits and draws 100 shuffled batches.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

BATCHES = 100


def make_text(path: Path, scale: int) -> None:
    path.write_text("A line of ordinary prose, with a café in it, yes.\n" * 400_000 * scale, encoding="utf-8")


def make_csv(path: Path, scale: int) -> None:
    numbers = np.random.RandomState(0).randn(1000, 10)
    rows = [",".join(f"{value:.4f}" for value in row) + f",c{n % 7},k{n % 3}\n" for n, row in enumerate(numbers)]
    path.write_text("a,b,c,d,e,f,g,h,i,j,kind,y\n" + "".join(rows) * 100 * scale)


def make_chat(path: Path, scale: int) -> None:
    from support.chats import save_chat_model

    rows = ({"prompt": f"{n} " + "w1 w2 w3 " * 20, "completion": "w4 w5 w6 " * 200} for n in range(1000 * scale))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    save_chat_model(path.with_name("model"))


def make_npz(path: Path, scale: int) -> None:
    with path.open("wb") as out:
        np.savez(out, x=np.ones((50_000 * scale, 200), np.float32), y=np.arange(50_000 * scale) % 10)


def make_images(path: Path, scale: int) -> None:
    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(64, 64, 3), dtype=np.uint8))
    for number in range(4000 * scale):
        (path / str(number % 10)).mkdir(parents=True, exist_ok=True)
        image.save(path / str(number % 10) / f"{number}.jpg")


def make_idx(path: Path, scale: int) -> None:
    path.mkdir()
    for part, count in (("train", 60_000 * scale), ("t10k", 10_000 * scale)):
        for content, shape in (("images", (count, 28, 28)), ("labels", (count,))):
            with (path / f"{part}-{content}-idx{len(shape)}-ubyte").open("wb") as out:
                out.write(bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes())
                np.ones(shape, np.uint8).tofile(out)


CASES: dict[str, Callable[[Path, int], None]] = {
    "text": make_text,
    "csv": make_csv,
    "chat": make_chat,
    "npz": make_npz,
    "image_folder": make_images,
    "mnist": make_idx,
}


def measure(option: str, path: str) -> dict[str, float]:
    """Memory is the peak growth of the process's own pages; those of mapped files the system can take back."""
    import torch

    import stagewise
    from stagewise.config.instantiate import check_imports
    from stagewise.config.spec import make_spec
    from stagewise.huggingface.source import PretrainedSource
    from stagewise.training.datasets import Datasets

    more = {"csv": ["data.target=y"], "chat": ["model=huggingface", f"model.name={Path(path).with_name('model')}"]}
    spec = make_spec(stagewise.compose([f"data={option}", f"data.path={path}", *more.get(option, [])]))
    if option == "chat":
        PretrainedSource(spec.model, spec.data.train, "").template  # noqa: B018  (so that imports are not counted)
    check_imports(spec)
    torch.set_num_threads(1)
    process, seen = psutil.Process(), []

    def note_memory() -> None:
        memory = process.memory_info()
        seen.append(memory.rss - getattr(memory, "shared", 0))

    def watch() -> None:
        while True:
            time.sleep(0.005)
            note_memory()

    note_memory()
    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    batches = Datasets(spec, None).main.batches()
    opened = time.perf_counter()
    for _ in itertools.islice(batches, BATCHES):
        pass
    note_memory()
    return {"open": opened - began, "batches": time.perf_counter() - opened, "memory": max(seen) - seen[0]}


def main() -> None:
    print("| Data | Size (MB) | Opening (s) | Again (s) | 100 batches (s) | Memory (MB) |\n|---|--:|--:|--:|--:|--:|")
    for option, make in CASES.items():
        for scale in (1, 10) if option in ("csv", "chat") else (10,):
            with tempfile.TemporaryDirectory() as folder:
                make(Path(folder, "data"), scale)
                size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
                os.environ["STAGEWISE_CACHE"] = f"{folder}/cache"
                command = [sys.executable, __file__, option, f"{folder}/data"]
                found, again = (json.loads(subprocess.check_output(command)) for _ in range(2))
            times = f"{found['open']:.2f} | {again['open']:.2f} | {found['batches']:.2f}"
            print(f"| `{option}` | {size / 1e6:.0f} | {times} | {found['memory'] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main()
