"""What a run trains with goes on into its results, and into the runs that start from them."""

import pytest

import stagewise
from stagewise.config.spec import make_spec
from stagewise.storage.weights import open_weights
from stagewise.training.datasets import Datasets

from support.chats import TEMPLATE, generated, greedy, open_model, save_chat_model, write_jsonl
from support.data_files import refusal, write
from support.runs import losses


def datasets_of(*overrides):
    spec = make_spec(stagewise.compose(list(overrides)))
    return Datasets(spec, open_weights(spec.model.weights).description["fitted"] if spec.from_run else None)


@pytest.mark.long
def test_columns_weights_and_the_template_carry_over(tmp_path, transformers_imported, monkeypatch):
    model, run = save_chat_model(tmp_path / "model"), tmp_path / "run"
    for name, count in (("a", 6), ("b", 3)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"q": f"w{n}", "a": f"w{count}", "why": "?"} for n in range(count)])
    file = write(tmp_path / "mine.jinja", "{{ opening }} " + TEMPLATE)
    monkeypatch.chdir(tmp_path)
    job = ["model=huggingface", f"model.name={model}", "adapter=lora", "data=chat", "data.path=[a.jsonl,b.jsonl]"]
    job += ["data.weights=[1,1]", "data.columns={prompt: q, completion: a}", "data.ignore_columns=[why]"]
    job += ["data.template=mine.jinja", "+data.template_kwargs.opening=w20", "data.val_fraction=0"]
    stagewise.train(stagewise.compose([*job, "trainer.steps=2", "optimizer.lr=0.02"]), run)
    assert len(losses(run)) == 2 and "val_loss" not in (run / "metrics.jsonl").read_text()
    file.unlink()
    monkeypatch.chdir(run)

    tuned, published = open_model(model, run / "adapter")
    saved = type(published).from_pretrained(run / "adapter")
    assert saved.apply_chat_template([{"role": "user", "content": "w1"}], tokenize=False).startswith("w20 <user>")
    generating = stagewise.compose([f"from_run={run}", "action=generate", "generate.max_new_tokens=4"])
    stagewise.train(generating, tmp_path / "g")
    answers = generated(tmp_path / "g")
    assert len(answers) == 9 and answers[1]["text"] == greedy(tuned, saved, "w1", 4)

    again = datasets_of(f"from_run={run}")
    assert (len(again.main.dataset), again.val) == (12, None)
    other = write_jsonl(tmp_path / "c.jsonl", [{"prompt": "w1", "completion": "w2"}])
    for words in ([f"data.path={other}"], ["data=chat", f"data.path={other}", "action=evaluate"]):
        tokens = datasets_of(f"from_run={run}", *words).main.dataset.prompt(0).tokens
        assert saved.decode(tokens) == "w20 <user> w1 <end> <assistant>"
    typed = ["action=generate", "generate.prompt=w1", "data.template_kwargs.opening=w21"]
    assert saved.decode(next(datasets_of(f"from_run={run}", *typed).main.dataset.all()).tokens).startswith("w21")


@pytest.mark.long
def test_a_run_on_made_up_chats_goes_on_with_a_file(tmp_path, transformers_imported):
    job = ["model=huggingface", f"model.name={save_chat_model(tmp_path / 'model')}", "adapter=lora", "data=lab_chats"]
    job += ["data.val=null", "data.batch_size=2", "trainer.steps=1", "partition=single"]
    stagewise.train(stagewise.compose(job), run := tmp_path / "run")
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "w1", "completion": "w2"}])
    assert datasets_of(f"from_run={run}").main.source.path == "data=lab_chats"
    assert datasets_of(f"from_run={run}", f"data.path={file}", "data.val_fraction=0").main.source.path == str(file)


def test_with_nothing_held_out_there_is_no_validation(tmp_path):
    table = write(tmp_path / "a.csv", "x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    for option in (["data=csv", "data.target=y"], ["data=text", "data.length=4"]):
        job = [*option, f"data.path={table}", "data.val_fraction=0"]
        assert datasets_of(*job).val is None and datasets_of(*job, f"data.val_path={table}").val
        assert "nothing to evaluate on" in refusal(datasets_of, *job, "trainer.eval_every=5")
