from lidloop.protocol import control
from lidloop.protocol.client import Client


def test_idle_client_accumulates_no_monitor_events_during_a_restart(own_broker, broker):
    """A full monitor queue would block ZeroMQ's only I/O thread, and so every client in the process."""
    with Client() as idle_client:
        original_pid = idle_client.call(control.GetStatus()).pid
        broker.kill()  # the restart outlasts many reconnection attempts, if ZeroMQ made any
        monitor = idle_client._connection.monitor  # the public symptom takes thousands of events
        monitor_events = []
        while monitor.poll(0):
            monitor_events.append(monitor.recv_multipart())
        assert len(monitor_events) == 1
        # With that event consumed, the client behaves as if the broker exited just before the send.
        assert idle_client.call(control.GetStatus()).pid != original_pid
