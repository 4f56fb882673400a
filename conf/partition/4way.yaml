stages: 4  # one worker each, balanced by estimated compute
