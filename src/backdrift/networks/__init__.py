"""Networks. Each is called as `network(x, time, condition)`."""
