"""The commands that a run prints for going on work, and take up only what that run began."""

import json
import shlex
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import stagewise
from stagewise import StagewiseError

from support.chats import generated
from support.data_files import write
from support.needs import long
from support.runs import TRAIN, arguments, compose, dataset, gated, losses, small_data, weights


def printed_command(text, after):
    return shlex.split(text.split(after)[-1].strip().splitlines()[0])[2:]


def dying(folder, name="SIGKILL"):
    return [f"+model.layers.dying={{_target_: support.changing.Dying, folder: {folder}, name: {name}}}"]


@pytest.mark.long
@pytest.mark.parametrize("resumed", [False, True])
def test_after_a_kill_before_the_first_checkpoint(tmp_path, start, reference, resumed):
    model, given = gated(tmp_path, step=3), ["partition=single", "trainer.checkpoint_every=50"]
    if resumed:
        given.append(f"trainer.resume={reference('trainer.steps=5')}")
    killed = start(*TRAIN, *arguments(tmp_path, *given, model=model))
    killed.await_steps(tmp_path / "run", 2)
    killed.process.send_signal(signal.SIGKILL)
    killed.finish(None)
    assert not list(tmp_path.glob("run/checkpoints/*"))
    (tmp_path / "open").touch()
    command = printed_command((tmp_path / "run/logs/run.log").read_text(), "if this host dies, go on with:")
    place = "run" if resumed else "again"
    assert "has no checkpoint" in start(*TRAIN, *command, f"hydra.run.dir={place}").finish().out
    assert losses(tmp_path / place) == pytest.approx(losses(reference())[5 * resumed :], abs=1e-6)
    assert not (tmp_path / place / "unfinished.json").exists()


def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(tmp_path, reference):
    shutil.copytree(reference("trainer.steps=4"), tmp_path / "old", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(StagewiseError, match="holds no checkpoint"):
        stagewise.train(compose(tmp_path, f"trainer.resume={tmp_path}/old"), tmp_path / "run")


def test_a_resume_on_other_data_is_refused_with_a_way_that_works(tmp_path, reference):
    old, data = reference("trainer.steps=4"), small_data(train=dataset("vectors", seed=1))
    with pytest.raises(StagewiseError, match="is not the data that the run was trained on") as refusal:
        stagewise.train(compose(tmp_path, f"trainer.resume={old}", data=data), tmp_path / "refused")
    config = compose(tmp_path, str(refusal.value).split()[-1].removesuffix("."), data=data)
    torch.testing.assert_close(dict(stagewise.build_model(config).state_dict()), weights(old))


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    write(folder / "a.csv", "id,x,y\n" + "".join(f"r{n},{n % 7},{'ab'[n % 7 > 3]}\n" for n in range(120)))
    given = ["model=mlp", "model.width=8", "model.depth=1", "data=csv", f"data.path={folder}/a.csv", "data.target=y"]
    given += ["data.ignore=[id]", "data.batch_size=4", "trainer.threads=1", "partition=single"]
    stagewise.train(stagewise.compose([*given, "trainer.steps=2", "seed=3"]), folder / "run")
    return folder / "run", given


def test_a_resume_holds_out_by_the_checkpoints_seed(tmp_path, table_run):
    run, given = table_run
    stagewise.train(stagewise.compose([*given, "trainer.steps=3", f"trainer.resume={run}"]), tmp_path)
    first, second = (json.loads((each / "weights/stagewise.json").read_text()) for each in (run, tmp_path))
    assert first["fitted"] == second["fitted"] and second["reusable"]["seed"] == 3


def predictions(run_dir):
    outputs = torch.cat([load_file(file)["output"] for file in sorted(run_dir.glob("predictions/*"))])
    return (run_dir / "predictions.csv").read_text(), outputs.tolist()


@pytest.mark.parametrize("partition", ["single", long("2way")])
def test_predictions_outlive_a_worker(tmp_path, table_run, capsys, partition):
    given = ["action=predict", f"from_run={table_run[0]}", "trainer.threads=1", "trainer.microbatches=1"]
    given += [f"partition={partition}", *dying(tmp_path)]
    expected = predictions(stagewise.train(stagewise.compose(given), tmp_path / "whole").run_dir)
    write(tmp_path / "calls", "20")
    assert stagewise.train(stagewise.compose(given), tmp_path / "run").restarts == 1
    assert predictions(tmp_path / "run") == expected
    assert int(capsys.readouterr().out.split("Going on after ")[1].split(" of 120 predictions")[0]) >= 40


@pytest.mark.long
def test_predicting_goes_on_after_ctrl_c(tmp_path, table_run, start):
    given = ["action=predict", f"from_run={table_run[0]}", "trainer.threads=1", "trainer.microbatches=1"]
    given += ["partition=single", "data.batch_size=1", *dying(tmp_path, "SIGINT")]
    many = write(tmp_path / "many.csv", "id,x\n" + "".join(f"r{n},{n % 11}\n" for n in range(1500)))
    given.append(f"data.path={many}")
    expected = predictions(stagewise.train(stagewise.compose(given), tmp_path / "whole").run_dir)
    write(tmp_path / "calls", "20")
    out = start(*TRAIN, *given, "hydra.run.dir=run").finish(130).out
    done = (tmp_path / "run/predictions.csv").read_text().count("\n") - 1
    assert 0 < done < 1500 and f"after {done:,} of 1,500 predictions" in out
    start(*TRAIN, *printed_command(out, "To go on from there:")).finish()
    assert predictions(tmp_path / "run") == expected


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """The overrides that have a small model answer 60 prompts, and its answers."""
    folder = tmp_path_factory.mktemp("writer")
    small = ["model.depth=1", "model.width=16", "data.val=null", "trainer.steps=2", "trainer.checkpoint_every=1"]
    stagewise.train(stagewise.compose([*small, "trainer.threads=1", "partition=single"]), folder / "run")
    prompts = write(folder / "prompts.txt", "".join(f"prompt {n}\n" for n in range(60)))
    given = ["action=generate", f"from_run={folder}/run", "data=chat", f"data.path={prompts}", "trainer.threads=1"]
    given += ["generate.max_new_tokens=10", "generate.temperature=1"]
    answers = generated(stagewise.train(stagewise.compose([*given, "partition=single"]), folder / "whole").run_dir)
    assert len({answer["text"] for answer in answers}) == 60
    return given, answers, folder / "run"


def test_answers_outlive_a_worker(tmp_path, writer, capsys):
    given, expected, _ = writer
    write(tmp_path / "calls", "300")
    assert stagewise.train(stagewise.compose([*given, *dying(tmp_path)]), tmp_path / "run").restarts == 1
    assert generated(tmp_path / "run") == expected
    assert int(capsys.readouterr().out.split("Going on after ")[1].split(" of 60 answers")[0]) >= 26


@pytest.mark.long
def test_generating_goes_on_after_ctrl_c_with_the_same_prompts_and_weights_only(tmp_path, writer, start, monkeypatch):
    given, expected, trained = writer
    write(tmp_path / "calls", "100")
    out = start(*TRAIN, *given, *dying(tmp_path, "SIGINT"), "hydra.run.dir=run").finish(130).out
    done = generated(tmp_path / "run")
    assert 0 < len(done) < 60 and f"after {len(done)} of 60 answers" in out
    command = printed_command(out, "To go on from there:")
    monkeypatch.chdir(tmp_path)
    others = write(tmp_path / "others.txt", "".join(f"prompt {n + (n == 50)}\n" for n in range(60)))
    for other, why in [
        (f"data.path={others}", "is not what the run began with"),
        (f"model.weights={trained}/checkpoints/step-00000001", "The weights are not those"),
        ("generate.temperature=0.5", r"generate.temperature=0.5, but .* were made with 1"),
        ("seed=1", "seed=1, but"),
    ]:
        with pytest.raises(StagewiseError, match=why):
            stagewise.train(stagewise.compose([*command, other]), "run")
        assert generated(tmp_path / "run") == done
    with (tmp_path / "run/generations.jsonl").open("a") as file:
        file.write('{"prompt": "half a li')
    assert generated(stagewise.train(stagewise.compose([*command, "partition=single"]), "copy").run_dir) == expected
    assert f"for {60 - len(done)} prompts" in start(*TRAIN, *command).finish().out
    assert generated(tmp_path / "run") == expected
    with pytest.raises(StagewiseError, match="has finished"):
        stagewise.train(stagewise.compose(command), "run")
