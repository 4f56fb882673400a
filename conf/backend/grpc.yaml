kind: grpc  # gRPC streams with mutual TLS; crosses NAT and fits a range of ports
