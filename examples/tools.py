"""Let the model call a function about what it sees:  python tools.py IMAGE...

The server needs --enable-auto-tool-choice --tool-call-parser hermes, and one of Qwen's models.
"""

import json
import os
import sys

from merge3d_client import Client

client = Client(os.environ.get("MERGE3D_URL", "http://127.0.0.1:8000"))
scene = client.scene(sys.argv[1:])
scene.upload()

side = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}}
side |= {"required": ["side"], "additionalProperties": False}
turn = {"name": "turn", "description": "Turn the robot.", "parameters": side, "strict": True}
asked = {"model": "", "tools": [{"type": "function", "function": turn}], "max_tokens": 64}
asked |= {"temperature": 0, "extra_body": {"merge3d": {"retention": 0.5}}}

frames = {"type": "image_url", "image_url": {"url": f"scene:{scene.id}"}}
messages = [{"role": "user", "content": [frames, {"type": "text", "text": "Face the door."}]}]
create = client.openai.chat.completions.create
message = create(messages=messages, **asked).choices[0].message
messages.append(message.model_dump(exclude_none=True))
for call in message.tool_calls or ():
    print("turn", json.loads(call.function.arguments)["side"])
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Done."})
print(create(messages=messages, tool_choice="none", **asked).choices[0].message.content)
