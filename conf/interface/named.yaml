kind: named  # set interface.name, or interface.per_host
