stages: 3  # on two workers
placement: ushape  # the first and the last stage are on worker 0, so targets never leave it
