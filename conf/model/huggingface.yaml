# A pretrained language model, or classifier of texts, images or sounds. Needs the extra: pip install -e '.[hf]'
name: ???  # on the hub, as distilbert/distilgpt2, or a folder that save_pretrained wrote
revision: null  # a branch, tag or commit on the hub. Default: the newest, which the run records and then keeps to
new_tokens: []  # tokens to add to the tokenizer, as '["<tool>"]'; their rows are trained, under LoRA too
task: null  # what it is trained for. Default: by the model and the data
config: {}  # changes to the model's config.json, as +model.config.attn_pdrop=0.0 or +model.config.text_config.attention_dropout=0.1
output: logits  # the part of the model's output that the loss gets
adamw_lr: 5.0e-5  # the usual default would undo the pretraining in one step
loss: {_target_: stagewise.models.loss.SupervisedLoss}  # cross-entropy for tokens and classes, squared error for numbers
