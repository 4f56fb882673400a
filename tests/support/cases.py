"""Models and data that are hard to cut exactly. A case is a model, its data and its overrides."""

from support.runs import dataset, layer, small_data, small_model


def wide_model(*uses, **more):
    middle = {f"use{number}": layer("Awkward", use) for number, use in enumerate(uses)}
    return {"layers": {"first": layer("Linear", 8, 128), **middle, "head": layer("Linear", 128, 4)}, **more}


def tokens_model(loss, classes_first=True, **more):
    layers = {
        "embed": layer("Embedding", 11, 16),
        "mix": layer("Linear", 16, 16, _repeat_=2),
        "act": layer("Tanh"),
        "head": layer("Linear", 16, 11, bias=False),
        **({"turn": layer("ClassesFirst")} if classes_first else {}),
    }
    return {"layers": layers, "loss": loss, **more}


SENTENCES = small_data(train=dataset("sentences"), collate=dataset("pad"))
TIE = [["embed.weight", "head.weight"]]
CLASS_WEIGHTS = {"_target_": "torch.tensor", "data": [0.2, 1.0, 3.0, 0.0]}
NESTED = {
    "layers": {
        "first": layer("Linear", 8, 16),
        "pack": layer("Pack", 16),
        "relay": layer("Identity"),
        "unpack": layer("Unpack", 16),
        "head": layer("Linear", 16, 4),
    }
}
SKIPS = {
    "layers": {
        "first": layer("Linear", 8, 8),
        "relu": layer("ReLU", inplace=True),
        "block": layer("Linear", 8, 8, _repeat_=2),
        "add": layer("Add", _inputs_=["input", "first", "block.0", "block"]),
        "head": layer("Linear", 8, 4),
    }
}
CASES = {
    "ignored targets and changing lengths": (tokens_model(layer("CrossEntropyLoss")), SENTENCES, []),
    "label smoothing": (tokens_model(layer("CrossEntropyLoss", label_smoothing=0.1)), SENTENCES, []),
    "the shipped loss": (tokens_model({"_target_": "stagewise.models.loss.SupervisedLoss"}, False), SENTENCES, []),
    "an own masked loss": (tokens_model(layer("masked_token_loss"), False), SENTENCES, []),
    "a loss that couples samples": ({**small_model(), "loss": layer("batch_coupled_loss")}, None, []),
    "a functional loss": (tokens_model({"_target_": "torch.nn.functional.cross_entropy"}), SENTENCES, []),
    "class weights": ({**small_model(), "loss": layer("CrossEntropyLoss", weight=CLASS_WEIGHTS)}, None, []),
    "a sum": ({**small_model(), "loss": layer("CrossEntropyLoss", reduction="sum")}, None, ["optimizer.lr=0.002"]),
    "regression": ({**small_model(), "loss": layer("MSELoss")}, small_data(train=dataset("regression")), []),
    "a stream": (None, small_data(train=dataset("Stream")), []),
    "nested values": (NESTED, None, ["partition.cuts=[relay,unpack]", "optimizer.weight_decay=0.1"]),
    "skips past an in-place layer": (SKIPS, None, ["partition.cuts=[relu,block.0,block.1,add]"]),
    "a data-dependent layer": (small_model(act=layer("DataDependent", 16)), None, []),
    "frozen first": (None, None, ["partition.cuts=[block.1,block.3]", "model.freeze=[first,block.0]"]),
    "frozen middle": (None, None, ["partition.cuts=[block.1,block.3]", "model.freeze=[block.1,block.2]"]),
    "frozen last": (None, None, ["partition.cuts=[block.1,norm]", "model.freeze=[norm,head]"]),
    "tied and clipped": (tokens_model(layer("CrossEntropyLoss"), tie=TIE), SENTENCES, ["trainer.clip_norm=0.3"]),
    "tied three ways, backwards": (
        {**small_model(), "tie": [["block.4.weight", "block.2.weight"], ["block.2.weight", "block.0.weight"]]},
        None,
        ["partition.cuts=[block.1,block.3]", "trainer.clip_norm=0.3"],
    ),
}
