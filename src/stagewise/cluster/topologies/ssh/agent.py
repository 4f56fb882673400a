"""The agent on a host that was reached over ssh. It lives as long as that one connection."""

import os
import socket

from stagewise.cluster.agent.agent import Agent
from stagewise.cluster.agent.capacity import describe_this_host
from stagewise.cluster.agent.zygote import ZYGOTE
from stagewise.cluster.connection import Arrival, Connection, OwnSignal
from stagewise.cluster.rendezvous.handshake import first_arrival
from stagewise.cluster.topologies.ssh.bootstrap import write_framed
from stagewise.cluster.topologies.ssh.sharing import count_gpus
from stagewise.common.signals import on_stop_signal
from stagewise.messages import protocol
from stagewise.net import addresses
from stagewise.net.channel import SocketChannel
from stagewise.net.multiplexer import Entrances, Multiplexer
from stagewise.net.tcp import CONNECT_SECONDS

_FIRST_ORDER_SECONDS = 60.0


def main(reading: int, writing: int) -> None:
    for descriptor in (reading, writing):
        os.set_inheritable(descriptor, False)
    ZYGOTE.warm_up()
    endpoints: dict[str, tuple[str, int]] = {}

    def dial(rank: int) -> socket.socket:
        """Connect to a worker of this host. Nothing else can be reached through the tunnel."""
        if (name := addresses.worker_name(rank)) not in endpoints:
            raise ConnectionRefusedError
        return socket.create_connection(endpoints[name], CONNECT_SECONDS)

    tunnel = Multiplexer(reading, writing, dial, write_framed)
    uplink = Connection(SocketChannel(tunnel.control, _FIRST_ORDER_SECONDS))
    try:
        if isinstance(order := first_arrival(uplink, _FIRST_ORDER_SECONDS), protocol.Serve):
            uplink.channel.patience = order.heartbeat
            uplink.send(_describe(order.wants_gpus))
            with on_stop_signal(lambda name: uplink.inbox.put((None, OwnSignal(name)))):
                _TunnellingAgent(uplink, order, Entrances(tunnel.carry), endpoints).serve()
    finally:
        ZYGOTE.stop()
    os._exit(0)  # a thread is still reading from ssh


def _describe(wants_gpus: bool) -> protocol.Serving:
    client, _, server, *_ = [*os.environ.get("SSH_CONNECTION", "").replace("::ffff:", "").split(), "", "", ""]
    interface = next((name for name, assigned in addresses.local_interfaces().items() if server in assigned), "")
    return protocol.Serving(describe_this_host(), count_gpus() if wants_gpus else 0, server, interface, client)


class _TunnellingAgent(Agent):
    def __init__(
        self, uplink: Connection, order: protocol.Serve, entrances: Entrances, endpoints: dict[str, tuple[str, int]]
    ) -> None:
        super().__init__(uplink, order.interface, order.heartbeat, key=order.blob, endpoints=endpoints)
        self._entrances = entrances

    def _carry_out(self, order: Arrival) -> protocol.ToCoordinator | None:
        if isinstance(order, protocol.OpenTunnels):
            return protocol.TunnelsOpen({peer: self._entrances.port_for(peer) for peer in order.peers})
        return super()._carry_out(order)
