mlflow:  # needs the extra [mlflow]
  _target_: stagewise.callbacks.MLflow
  tracking_uri: null  # Default: MLFLOW_TRACKING_URI, else mlflow.db in the working directory
  experiment: null  # Default: MLFLOW_EXPERIMENT_NAME, else stagewise
  name: null  # of the run. Default: that of its directory
  samples: false  # also send the held-out prompts, their references and the model's answers
  wait: 20  # seconds that the run's end waits for the tracker
