"""The `merge3d` command. It sits above the library, the server and the client."""
