stages: 8  # one worker each, balanced by estimated compute
