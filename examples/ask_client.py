"""With merge3d_client: python ask_client.py FRAME... (or a folder, or a video)"""

import os
import sys

from merge3d_client import Client

scene = Client(os.environ.get("MERGE3D_URL", "http://127.0.0.1:8000")).scene(sys.argv[1:])
for piece in scene.ask("What is in this room?", retention=0.3, temperature=0, max_tokens=32):
    print(piece, end="", flush=True)
print()
scene.delete()
