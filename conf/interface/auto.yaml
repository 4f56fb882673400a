kind: auto  # on each host, the interface of the route to its peers
