stages: 2  # one worker each, balanced by estimated compute
