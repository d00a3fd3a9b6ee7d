"""From a capture to an answer in metres:  python measure.py CAPTURE"""

import sys

from merge3d_client import Client

scene = Client().scene(sys.argv[1])
print(scene.ask("How far is the sofa from the table?").read())
print(f"{scene.distance('sofa', 'table'):.2f} m;", scene.objects("sofa")[0].size)
