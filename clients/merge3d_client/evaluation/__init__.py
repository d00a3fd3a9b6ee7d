"""`merge3d eval`: what each setting loses and saves, on a running server."""
