"""The HTTP server and its page. They need the extra `serve`."""
