"""Addresses, sockets and secure streams, which both the cluster and the transport stand on. Imports no torch."""
