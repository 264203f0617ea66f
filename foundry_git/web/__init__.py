"""The inbox as a local page. Only `inbox --web` and `demo --web` import this."""
