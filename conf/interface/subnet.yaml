kind: subnet  # set interface.subnet
