"""Takes a tiny random model of each causal-LM and image-text family in transformers through LoRA on chats in two
stages, merging and generating, against transformers with PEFT. It prints the table of docs/families.md.

FOLDER keeps the models and each family's verdict, so a second call goes on, and tries the failures again.
"""

import argparse
import contextlib
import functools
import io
import json
import multiprocessing
import os
import re
import shutil
import sys
import time
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import stagewise
from stagewise.common.threads import in_a_thread

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import warm_zygote
from support.family_trial import job, sees_later_tokens, try_family
from support.tiny_models import ALL_FAMILIES, save_tiny_model

PACKED, PADDED, REFUSED = "Works, packed", "Works, padded", "Refused"
NOT_RUN, WRONG, CRASHED = "transformers cannot run it on text alone", "Wrong", "Crashed"


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def prepare(family, home):
    """Build the model, and ask transformers about it, once for all sweeps."""
    if not (file := home / "transformers.json").exists():
        shutil.rmtree(home / "model", ignore_errors=True)
        try:
            found = {"sees_later_tokens": sees_later_tokens(save_tiny_model(home / "model", family), family)}
        except Exception as error:
            found = {"error": first_line(error)}
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def refusal(family, home):
    """Return why stagewise refuses the model, where it can tell without the weights."""
    folder = shutil.copytree(home / "model", home / "trial" / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    try:
        with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
            stagewise.train(stagewise.compose(job(folder, home / "trial")), home / "trial" / "refused")
    except stagewise.StagewiseError as error:
        found = re.search(rf"is an? {family} model, which (.*?)\. ", str(error))
        return found and found[1]


def verdict_on(family, home, generates_apart):
    known = prepare(family, home)
    shutil.rmtree(home / "trial", ignore_errors=True)
    (home / "trial").mkdir()
    if "error" in known:
        return NOT_RUN, ((home / "model").exists() and refusal(family, home)) or known["error"]
    try:
        shown = try_family(home / "model", family, home / "trial", generates_apart=generates_apart)
    except AssertionError as error:
        return WRONG, first_line(error)
    except Exception as error:
        (home / "trial" / "error.txt").write_text(traceback.format_exc())
        cause = refusal(family, home)
        return (REFUSED, cause) if cause else (CRASHED, first_line(error))
    if known["sees_later_tokens"]:
        return WRONG, "It was trained, although it sees the tokens that it should predict."
    shutil.rmtree(home / "trial")
    padded = re.search(r"Chats are padded, [^:]*: (.*?)\.", " ".join(shown.split()))
    return (PADDED, padded[1]) if padded else (PACKED, "")


def print_table(verdicts):
    groups = defaultdict(list)
    for family, (verdict, cause) in verdicts.items():
        groups[verdict, "" if verdict == PADDED else cause].append(f"`{family}`")
    order = [PACKED, PADDED, REFUSED, NOT_RUN, WRONG, CRASHED]
    print("| Result | Count | Families |\n|---|--:|---|")
    for (verdict, cause), families in sorted(groups.items(), key=lambda group: order.index(group[0][0])):
        print(f"| {': '.join(filter(None, (verdict, cause)))} | {len(families)} | {', '.join(families)} |")
    runnable = [verdict for verdict, _ in verdicts.values() if verdict != NOT_RUN]
    works = sum(verdict in (PACKED, PADDED) for verdict in runnable)
    print(
        f"\ntransformers {transformers.__version__} has {len(ALL_FAMILIES)} families, and {len(verdicts)} were tried."
    )
    print(f"It runs {len(runnable)} of those, of which {works} work.")


def end_with_the_sweep():
    multiprocessing.parent_process().join()
    os._exit(1)


def set_up_process():
    in_a_thread(end_with_the_sweep)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    warm_zygote.use(patch := pytest.MonkeyPatch())
    patch.setattr("stagewise.report.page.RunPage.write", lambda *_, **__: None)  # its charts take a tenth of the time


def record(family, folder, generates_apart, deadline):
    if (began := time.monotonic()) < deadline:
        (home := folder / family).mkdir(parents=True, exist_ok=True)
        verdict = verdict_on(family, home, generates_apart)
        (home / "verdict.json").write_text(json.dumps(verdict))
        print(f"{family} ({time.monotonic() - began:.0f} s): {' '.join(verdict)}", file=sys.stderr)


def recorded(families, folder):
    files = {family: folder / family / "verdict.json" for family in families}
    return {family: json.loads(file.read_text()) for family, file in files.items() if file.exists()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda given: Path(given).absolute())
    parser.add_argument("families", nargs="*", help="try just these, even if they have passed")
    parser.add_argument("--jobs", type=int, default=2, help="families at once")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no family after this time")
    parser.add_argument("--apart", action="store_true", help="also run action=generate, which takes twice as long")
    given = parser.parse_intermixed_args()
    verdicts = recorded(ALL_FAMILIES, given.folder)
    failed = [family for family, (verdict, _) in verdicts.items() if verdict in (WRONG, CRASHED)]
    to_try = given.families or [*(family for family in ALL_FAMILIES if family not in verdicts), *failed]
    options = {"folder": given.folder, "generates_apart": given.apart, "deadline": time.monotonic() + given.seconds}
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("fork"), set_up_process) as pool:
        list(pool.map(functools.partial(record, **options), to_try))
    print_table(verdicts := recorded(given.families or ALL_FAMILIES, given.folder))
    sys.exit(any(verdict in (WRONG, CRASHED) for verdict, _ in verdicts.values()))


if __name__ == "__main__":
    main()
