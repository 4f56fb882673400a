"""Finds hosts, and starts and supervises workers. Knows nothing of tensors, and imports no torch.

coordinator --- agent --- worker 0        One coordinator, on worker 0's host, decides and records.
     |                                    An agent on each host starts, watches and kills its workers.
     +--------- agent --- worker 1        Activations and gradients do not take these lines.
                      \\-- worker 2
"""
