# For debugging a set-up: give up early.
join: 30  # seconds for all hosts to arrive and connect
step: 120  # seconds for one step
heartbeat: 5  # seconds of silence
shutdown: 5  # seconds for workers to exit
