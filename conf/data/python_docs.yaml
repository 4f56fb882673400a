# Python's own reference manual, as bytes. It comes with Python, so nothing is downloaded.
length: 64  # bytes in a sample
train: {_target_: stagewise.data.python_docs.python_docs, split: train, length: "${data.length}"}  # 19 parts in 20
val: {_target_: stagewise.data.python_docs.python_docs, split: val, length: "${data.length}"}  # the held-out part
batch_size: 16  # samples in one optimizer step
