"""The requests, records and events that cross the broker's sockets, and the clients that send them."""
