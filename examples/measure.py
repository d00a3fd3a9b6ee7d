"""How far is the door from the desk?  python measure.py CAPTURE"""

import math
import os
import sys

from merge3d_client import Client

scene = Client(os.environ.get("MERGE3D_URL", "http://127.0.0.1:8000")).scene(sys.argv[1])
door, desk = scene.find("door"), scene.find("desk")
print(f"{math.dist(door.point, desk.point):.2f} m")
