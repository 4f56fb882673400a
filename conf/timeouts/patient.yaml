# For busy clusters, huge steps and poor links.
join: 3600  # seconds for all hosts to arrive and connect
step: 21600  # seconds for one step
heartbeat: 300  # seconds of silence
shutdown: 120  # seconds for workers to exit
